import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise.data import NO_LOSS, rows_for_step
from shardwise.data.store import dataset
from shardwise.data.store.packing import pack
from tests.data.helpers import chat, documents
from tests.models import tiny_model


def mixed_rows(count):
    rng = random.Random(0)

    def words(most):
        return "".join(rng.choices("abcdef", k=rng.randint(1, most)))

    return [chat(words(9), words(9)) if n % 3 else {"text": words(60)} for n in range(count)]


def summed_loss(model, ids, labels, **inputs):
    logits = model(ids, use_cache=False, **inputs).logits[:, :-1].flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_packed_and_unpacked_rows_give_the_loss_of_each_document_alone(load, tokenizer, family):
    model = tiny_model(family, vocab_size=len(tokenizer), intermediate_size=24)
    packed, unpacked = (load(mixed_rows(12), seq_len=48, pack=pack) for pack in (True, False))
    assert len(packed) < len(unpacked) == unpacked.report.documents

    alone = sum(summed_loss(model, *torch.tensor(pair)[:, None]) for pair in documents(unpacked))
    expected = torch.autograd.grad(alone, model.parameters())
    for rows in (packed, unpacked):
        batch = rows.batch([*range(len(rows)), -1])
        loss = summed_loss(model, batch.input_ids, batch.labels, position_ids=batch.position_ids)
        torch.testing.assert_close(loss, alone, rtol=1e-6, atol=0)
        gradients = torch.autograd.grad(loss, model.parameters())
        torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)

    # Without the positions, documents do see each other, and this test can tell.
    batch = packed.batch(range(len(packed)))
    assert abs(summed_loss(model, batch.input_ids, batch.labels) / alone - 1) > 1e-4


def test_a_batch_token_by_token(load):
    batch = load([{"text": "\0a"}, {"text": "b"}], seq_len=7).batch([0, -1])
    assert batch.input_ids[0, :5].tolist() == [0, 97, 258, 98, 258]
    assert batch.labels.tolist() == [[-100, 97, 258, -100, 258, -100, -100], [-100] * 7]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0, 1], list(range(7))]
    assert batch.real.tolist() == [[True] * 5 + [False] * 2, [False] * 7]
    assert [tensor.dtype for tensor in batch] == [torch.int64] * 3 + [torch.bool]


def test_rows_hold_every_document_once_across_packing_windows(load, monkeypatch):
    monkeypatch.setattr(dataset, "_WINDOW", 7)
    rows = load(mixed_rows(50), seq_len=64)
    batch = rows.batch(range(len(rows)))
    starts = (batch.position_ids[batch.real] == 0).nonzero()[1:, 0]
    found = [part.tolist() for part in batch.input_ids[batch.real].tensor_split(starts)]
    assert sorted(found) == sorted(ids for ids, _ in documents(rows))
    assert (batch.labels != NO_LOSS).sum() == rows.report.trained_tokens
    assert batch.input_ids.max() == rows.max_token_id
    with pytest.raises(IndexError):
        rows.batch([len(rows)])


@pytest.mark.parametrize("size", [7, 8, 15, 16, 17, 100])
def test_long_text_is_split_and_loses_nothing(load, size):
    text = bytes(33 + n % 20 for n in range(size))
    pieces = [ids for ids, _ in documents(load([{"text": text.decode()}], seq_len=8))]
    assert [id_ for piece in pieces for id_ in piece] == [*text, 258]
    assert len(pieces) == size // 8 + 1


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_overfills_no_row_and_leaves_no_two_that_would_fit_in_one(lengths):
    rows = pack(lengths, 20)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(size <= 20 for size in sizes)
    assert len(sizes) < 2 or sizes[0] + sizes[1] > 20


@pytest.mark.parametrize("rows", [1, 2, 5, 64, 65])
@pytest.mark.parametrize("batch", [1, 3, 70])
def test_each_epoch_is_a_fresh_permutation_whatever_the_batch(rows, batch):
    steps = range(1, 2 * rows // batch + 2)
    order = [row for n in steps for row in rows_for_step(rows, seed=3, step=n, batch=batch)]
    first, second = order[:rows], order[rows : 2 * rows]
    assert sorted(first) == sorted(second) == list(range(rows))
    assert first == rows_for_step(rows, seed=3, step=1, batch=rows)
    if rows > 5:
        assert second != first != rows_for_step(rows, seed=4, step=1, batch=rows)


def test_the_shuffle_favours_no_order():
    counts = Counter(tuple(rows_for_step(3, seed=seed, step=1, batch=3)) for seed in range(600))
    assert len(counts) == 6
    assert all(65 < count < 135 for count in counts.values())


def test_the_order_never_changes_because_stored_runs_resume_by_it():
    assert rows_for_step(5, seed=0, step=1, batch=12) == [0, 1, 4, 3, 2, 4, 3, 1, 0, 2, 4, 3]
