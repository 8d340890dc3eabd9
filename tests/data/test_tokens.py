"""Rows that are tokenized already, and the columns that an objective gets."""

import json

import pytest

from shardwise import UsageError
from tests.data.helpers import chat, documents

IDS, LABELS = [5, 6, 7, 8], [-100, -100, 7, 8]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": IDS, "labels": LABELS},
        {"input_ids": IDS, "labels": LABELS, "text": "other words"},
        {"input_ids": IDS, "completion_mask": [0, 0, 1, 1]},
        {"input_ids": IDS, "labels": IDS, "assistant_masks": [False, False, True, True]},
        {"input_ids": [0, *IDS], "labels": [0, *LABELS], "attention_mask": [0, 1, 1, 1, 1]},
        {"input_ids": str(IDS), "labels": [float(x) for x in LABELS], "position_ids": [0, 1, 2, 3]},
    ],
)
def test_ids_are_trained_as_they_are(load, row):
    assert documents(load([row])) == [(IDS, LABELS)]


def test_with_no_labels_all_is_trained_and_a_long_row_is_split(load):
    expected = [([1, 2, 3], [-100, 2, 3]), ([4, 999], [-100, 999])]
    assert documents(load([{"input_ids": [1, 2, 3, 4, 999]}], seq_len=3)) == expected


def test_what_the_data_command_prints_reads_back_as_the_same_rows(load):
    first = load([chat("a", "bc"), {"text": "some words"}])
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in documents(first)]
    assert load(rows, "again.jsonl").fingerprint == first.fingerprint


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"labels": [6, 7, 8, -100]}, "unshifted"),
        ({"labels": [-100, 6]}, "has 2 values"),
        ({"input_ids": [1, -3]}, "holds -3"),
        ({"input_ids": [1, 2.5]}, "list of integers"),
        ({"input_ids": [IDS]}, "list of integers"),
        ({"input_ids": [10**30]}, "too large"),
        ({"attention_mask": [1, 1, 2, 2]}, "0 and 1"),
        ({"position_ids": [0, 1, 0, 1]}, "packs several"),
        ({"seq_lengths": [2, 2]}, "packs several"),
    ],
)
def test_ids_that_would_be_trained_wrongly_are_refused(load, row, message):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        load([{"input_ids": IDS} | row])


def test_an_objective_gets_the_other_columns_as_they_are_and_they_are_part_of_the_data(load):
    others = {"Weight": 0.5, "label": False, "tags": ["é", None]}
    dataset = load([chat("a", "b", note="x", **others)], objective="own", ignore_column=("note",))
    ((text,),) = dataset.samples(0)
    assert json.loads(text.columns) == others
    changed = load([chat("a", "b", **others | {"Weight": 0.6})], objective="own")
    assert changed.fingerprint != dataset.fingerprint
