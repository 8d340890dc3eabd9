"""Taking a validation set out of the data, and mixing sources by weight."""

import collections
from fractions import Fraction

import pytest

from shardwise import UsageError
from shardwise.data import Mixture, split_off
from tests.data.helpers import shown, texts
from tests.train.common import pairs


def numbered(word, count):
    return [{"text": f"{word} {number}"} for number in range(count)]


@pytest.mark.parametrize(("amount", "count"), [(0.1, 3), (0.01, 1), (7, 7)])
def test_a_split_has_its_size_and_loses_nothing(load, amount, count):
    (rest,), (held_out,) = split_off([whole := load(numbered("a", 30))], amount)
    assert held_out.report.documents == count
    assert sorted(texts(rest) + texts(held_out)) == sorted(texts(whole))


def test_a_split_is_the_same_in_any_order_and_keeps_copies_together(load):
    rows = numbered("a", 30)
    _, (held_out,) = split_off([load(rows)], 3)
    assert texts(held_out) == ["a 1", "a 5", "a 8"]  # Stored runs depend on it.
    (rest,), (again,) = split_off([load(rows[::-1] + rows, "twice.jsonl", seq_len=50)], 3)
    assert sorted(texts(again)) == sorted(texts(held_out) * 2)
    assert not {*texts(rest)} & {*texts(again)}


def test_a_split_parts_no_pair_and_takes_pieces_of_one_long_text(load):
    whole = shown(dataset := load(pairs(20), objective="dpo"))
    held_out = shown(*split_off([dataset], 5)[1])
    assert len(held_out) == 10
    assert {*zip(held_out[::2], held_out[1::2], strict=True)} < {
        *zip(whole[::2], whole[1::2], strict=True)
    }
    assert len(*split_off([load("word " * 200, "book.txt", seq_len=50)], 4)[1]) == 4


def test_a_split_that_leaves_nothing_is_refused(load):
    with pytest.raises(UsageError, match="would hold out 3 of the 3"):
        split_off([load(numbered("a", 3))], 3)


def test_no_source_trains_on_what_another_holds_out(load):
    sources = [load(numbered("a", count), f"{count}.jsonl") for count in (10, 40)]
    rests, held_out = split_off(sources, 0.5)
    assert [each.report.documents for each in held_out] == [5, 20]
    trained, held = ({text for each in side for text in texts(each)} for side in (rests, held_out))
    assert not trained & held and len(trained | held) == 40


def test_a_mixture_keeps_to_its_shares_and_goes_through_each_part_in_epochs(load):
    sizes, weights = {"a": 3, "b": 50, "c": 7}, [Fraction(x) for x in ("0.5", "0.2", "0.3")]
    parts = [load(numbered(x, n), f"{x}.jsonl", pack=False) for x, n in sizes.items()]
    mixture, seen = Mixture(parts, weights), collections.defaultdict(list)
    for step in range(1, 51):
        batch = mixture.batch(mixture.rows_for_step(seed=1, step=step, batch=7))
        for ids, real in zip(batch.input_ids, batch.real, strict=True):
            word, number = bytes(ids[real][:-1].tolist()).decode().split()
            seen[word].append(int(number))
        for word, weight in zip(sizes, weights, strict=True):
            assert abs(len(seen[word]) - weight * 7 * step) <= 1
    for word, size in sizes.items():
        epochs = [seen[word][at : at + size] for at in range(0, len(seen[word]) - size + 1, size)]
        assert epochs and all(sorted(epoch) == list(range(size)) for epoch in epochs)
    # Stored runs depend on the order.
    assert mixture.rows_for_step(seed=1, step=2, batch=7)[:6] == [26, 0, 59, 2, 56, 0]
    assert not mixture.batch([-1]).real.any()
