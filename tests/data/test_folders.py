"""Which of a folder's files are read."""

import json

import pytest

from shardwise.data import DataOptions, prepare
from tests.data.helpers import texts


@pytest.fixture
def read(tmp_path, tokenizer):
    """Makes files that hold their own names, and prepares some paths."""

    def read(names, *paths, **keywords):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            content = name if name.endswith(".txt") else json.dumps({"text": name})
            (tmp_path / name).write_text(content)
        given = [tmp_path / path for path in paths or ["."]]
        return prepare(given, tokenizer, DataOptions(), **keywords)

    return read


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (["train-00000-of-00001.jsonl"], ["test-00000-of-00001.jsonl", "validation-0.jsonl"]),
        (["data/train_sft-0.jsonl", "extra.jsonl"], ["data/test_sft-0.jsonl"]),
        (["train/a.jsonl"], ["Dev/a.jsonl"]),
        (["chats.jsonl"], ["val.jsonl"]),
        (["train/unit_test.jsonl", "train/web_dev.jsonl"], ["test/train_times.jsonl"]),
        (["dev_tools_train.jsonl"], ["holdout.jsonl", "train_val.jsonl"]),
        (["sft.jsonl"], ["sft_test.jsonl"]),
        (["trainset.jsonl"], ["testset.jsonl"]),
        (["the-turing-test.txt", "wiki.train.txt"], ["wiki.valid.txt"]),
    ],
)
def test_a_held_out_split_is_left_out_and_said(read, trained, held_out):
    dataset = read(trained + held_out)
    assert texts(dataset) == trained
    assert f"of another split: {len(held_out)} (first: " in str(dataset.report)
    assert texts(read([], is_held_out=True)) == held_out
    assert texts(read([], held_out[0])) == held_out[:1]


@pytest.mark.parametrize("names", [["test.jsonl"], ["a.jsonl", "dev-notes.jsonl", "latest.txt"]])
def test_a_name_alone_makes_no_split(read, names):
    assert texts(read(names)) == names


def test_eval_data_inside_the_folder_is_left_out_and_said(read):
    held_out = read(["a.jsonl", "b.jsonl"], "b.jsonl", is_held_out=True)
    dataset = read([], held_out=[held_out])
    assert texts(dataset) == ["a.jsonl"] and "given as --eval-data: 1" in str(dataset.report)
    assert "both trained on and held out" in str(read([], "b.jsonl", held_out=[held_out]).report)


def test_a_file_is_read_once_under_all_its_names(read, tmp_path):
    read(["v2/a.jsonl"])
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v2/up").symlink_to("..")
    (tmp_path / "v2/copy.jsonl").symlink_to("a.jsonl")
    for paths in ([], ["latest", "v2"], ["v2", "v2/a.jsonl"]):
        dataset = read([], *paths)
        assert texts(dataset) == ["v2/a.jsonl"] and "read already" in str(dataset.report)
    assert len(texts(read([], "v2", "v2"))) == 2
