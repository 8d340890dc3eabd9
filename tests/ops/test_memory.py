"""Recycled results: when their memory is reused, how much lies idle, and that they are ordinary."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwise as sw
from shardwise.ops import memory, native

pytestmark = [
    pytest.mark.skipif(not native.instruction_sets(), reason="the kernels are not built"),
    pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="results are not recycled"),
    pytest.mark.usefixtures("every_result_is_large"),
]
MIB = 1 << 20
SIZES = torch.tensor([3, 0, 2])
IDS = torch.tensor([[0, 2], [2, -1], [0, 7]])
CALLS = {
    "gmm": (lambda x, w: sw.gmm(x, w, SIZES), [(7, 4), (3, 4, 5)]),
    "tgmm": (lambda x, y: sw.tgmm(x, y, SIZES), [(4, 7), (7, 5)]),
    "experts": (
        lambda x, *rest: sw.experts(x, IDS, *rest),
        [(3, 4), (3, 2), (3, 10, 4), (3, 4, 5)],
    ),
}


def mebibytes(count):
    return memory.empty((count * MIB,), torch.uint8)


def test_memory_is_recycled_only_when_nothing_refers_to_it():
    x = torch.zeros(4, 8, requires_grad=True)
    out = sw.scaled_softmax(x)
    address, view, loss = out.data_ptr(), out.detach()[1], out[0, 0].clone()
    del out
    assert sw.scaled_softmax(x, causal=True).data_ptr() != address
    assert view.eq(1 / 8).all()
    del view
    assert sw.scaled_softmax(x, causal=True).data_ptr() != address  # The graph still holds it.
    del loss
    assert sw.scaled_softmax(x).data_ptr() == address


def test_blocks_of_several_sizes_wait_for_their_turn():
    results = [mebibytes(count).fill_(count) for count in (2, 6, 4)]
    addresses = [each.data_ptr() for each in results]
    del results
    assert memory.idle_bytes() == 12 * MIB
    assert [mebibytes(count).data_ptr() for count in (2, 6, 4)] == addresses


def test_what_every_layer_of_a_model_saved_waits_for_the_next_step():
    saved = [mebibytes(2) for _ in range(24)]
    del saved
    assert memory.idle_bytes() == 48 * MIB


def test_a_new_size_leaves_the_idle_blocks_for_later():
    mebibytes(2).fill_(1)
    other_size = mebibytes(4)
    assert (memory.idle_bytes(), other_size.nbytes) == (2 * MIB, 4 * MIB)


def test_sizes_that_differ_a_little_share_a_block():
    mebibytes(65)
    larger = mebibytes(70)
    assert (memory.idle_bytes(), larger.nbytes) == (0, 70 * MIB)


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MOST_IDLE", 8 * MIB)
    results = [mebibytes(2) for _ in range(9)]
    del results
    assert memory.idle_bytes() == 8 * MIB
    mebibytes(6)
    assert memory.idle_bytes() == 8 * MIB


def test_idle_memory_beyond_a_reserve_is_offered_to_the_system(monkeypatch):
    results, offered = [mebibytes(2) for _ in range(5)], []
    monkeypatch.setattr(memory, "MOST_HELD", 4 * MIB)
    monkeypatch.setattr(memory, "_advise", lambda block, advice: offered.append(advice))
    del results
    assert offered == ["MADV_FREE"] * 3


def test_threads_never_share_a_block():
    def keeps_its_value(value):
        result = mebibytes(2).fill_(value)
        return bool(result.min() == value == result.max())

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(keeps_its_value, range(200)))


@pytest.mark.parametrize("name", CALLS)
def test_results_show_nothing_stale_and_can_be_written_to(name, monkeypatch):
    function, shapes = CALLS[name]

    def differentiate():
        torch.manual_seed(0)
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        for _ in range(2):
            stale = [mebibytes(2).fill_(255) for _ in range(8)]
            del stale
            out = function(*inputs).mul_(2)
            out.square().sum().backward()
        return out, [each.grad for each in inputs]

    recycled = differentiate()
    monkeypatch.undo()
    torch.testing.assert_close(recycled, differentiate(), rtol=0, atol=0)
