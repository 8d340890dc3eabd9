"""What only the native back end does: threads, skipped memory, and streamed results."""

import ctypes
import mmap

import pytest
import torch

from shardwise.ops import memory, native
from tests.ops.softmax.suite import DTYPES, Backend, assert_matches_oracle, differentiate

cpu = Backend("cpu")
pytestmark = pytest.mark.skipif(not native.instruction_sets(), reason="the kernels are not built")


@pytest.fixture(params=native.instruction_sets())
def every_isa(request):
    with native.forced(request.param):
        yield


def test_results_do_not_depend_on_the_number_of_threads():
    torch.manual_seed(0)
    x, grad = torch.randn(2, 2, 3, 101, 259)
    options = {"mask": torch.rand(101, 259) < 0.2, "causal": True}
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(differentiate(cpu, grad, x, **options))
            assert_matches_oracle(cpu, grad, x, sink=torch.randn(3), **options)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sk", [112, 104, 101, 2064])
def test_large_results_are_written_whole(every_isa, every_result_is_large, dtype, sk):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 2, 120, sk).to(dtype)
    starts, stops = torch.randint(sk + 1, (2, 120, 1))
    padding = (torch.arange(sk) < starts) | (torch.arange(sk) >= stops)
    for options in [{}, {"causal": True}, {"window": (40, 3)}, {"mask": padding}]:
        stale = [memory.empty(x.shape, dtype).fill_(torch.nan) for _ in range(2)]
        del stale
        assert_matches_oracle(cpu, grad, x, sink=torch.randn(2), **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_reaches_only_the_visible_keys_of_its_row(every_isa, every_result_is_large, dtype):
    torch.manual_seed(0)
    x, hidden = torch.randn(6, 160).to(dtype), torch.rand(6, 160) < 0.3
    hidden[:, 0] = False
    expected = cpu(x, hidden)
    spoiled = [1, 2, 5]
    x[spoiled, 0] = torch.nan
    expected[spoiled] = torch.where(hidden[spoiled], 0, torch.nan).to(dtype)
    torch.testing.assert_close(cpu(x, hidden), expected, rtol=0, atol=0, equal_nan=True)


def test_long_rows_keep_an_infinite_gradient_from_hidden_keys(every_isa, every_result_is_large):
    torch.manual_seed(0)
    (x, grad), hidden = torch.randn(2, 6, 2048), torch.rand(6, 2048) < 0.3
    expected = differentiate(cpu, grad, x, mask=hidden)
    grad[[1, 2, 5]] = grad[[1, 2, 5]].masked_fill(hidden[[1, 2, 5]], torch.inf)
    torch.testing.assert_close(differentiate(cpu, grad, x, mask=hidden), expected, rtol=0, atol=0)


def test_hidden_regions_are_not_read(every_isa):
    """The pages on both sides of the visible keys are unreadable, so a read would crash."""
    page, keys = mmap.PAGESIZE, mmap.PAGESIZE // 4
    pages = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=torch.float32).view(3, keys)
    for hidden in (pages[0], pages[2]):
        address = ctypes.c_void_p(hidden.data_ptr())
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0

    padding = torch.arange(3 * keys) // keys != 1
    assert cpu(pages.flatten(), padding)[keys:-keys].eq(1 / keys).all()
    two_pages = pages[:2].flatten()
    got = differentiate(cpu, two_pages, two_pages, window=(keys - 4, 0))
    assert got["out"].count_nonzero() == keys - 3
    assert got["x"].count_nonzero() == 0
