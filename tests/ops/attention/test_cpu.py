"""What only the native back end does: chunks that take turns on threads, and skipped blocks."""

import pytest
import torch

from shardwise.ops import native
from tests.ops.attention.suite import Backend, assert_matches_oracle, differentiate, operands

cpu = Backend("cpu")
pytestmark = pytest.mark.skipif(not native.instruction_sets(), reason="the kernels are not built")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("lengths", "heads", "window"),
    [([600, 2, 90], 3, None), ([600], 3, 100), ([9, 20], 300, None), ([3] * 50, 2, None)],
)
def test_results_do_not_depend_on_the_number_of_threads(lengths, heads, window, dtype):
    torch.manual_seed(0)
    tensors = operands(lengths, heads, size=9, dtype=dtype)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            results.append(differentiate(cpu, *tensors, lengths, window=window))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert_matches_oracle(cpu, *tensors, lengths, window=window)


def test_hidden_blocks_are_skipped():
    """A weight of zero times NaN would be NaN."""
    torch.manual_seed(0)
    _, q, k, v = operands([600], heads=1)
    expected = cpu(q, k, v, [600], window=50)
    v[[0, -1]] = torch.nan
    assert torch.equal(cpu(q, k, v, [600], window=50)[130:520], expected[130:520])


@pytest.mark.parametrize("softcap", [1e-300, 1e300])
def test_a_cap_may_be_beyond_the_range_of_fp32(softcap):
    torch.manual_seed(0)
    assert_matches_oracle(cpu, *operands([30]), [30], softcap=softcap)
