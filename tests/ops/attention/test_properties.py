"""Outputs and gradients against fp64, over lengths, heads, strides, dtypes and options."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.attention.suite import DTYPES, assert_matches_oracle, operands

STRIDES = ["contiguous", "heads first", "padded", "one head expanded", "stepped"]


def restrided(x, strides):
    """A view with other strides. Memory beside it holds NaN."""
    if strides == "contiguous":
        return x
    if strides == "heads first":
        return x.transpose(0, 1).contiguous().transpose(0, 1)
    if strides == "one head expanded":
        return x[:, :1].expand(x.shape)
    tokens, heads, size = x.shape
    around = x.new_full((tokens + 2, heads + 1, 2 * size + 3), torch.nan)[1:-1, 1:]
    view = around[..., 1 : size + 1] if strides == "padded" else around[..., 1 : 2 * size + 1 : 2]
    return view.copy_(x)


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    lengths = draw(st.lists(st.integers(0, 20) | st.integers(21, 160), min_size=1, max_size=4))
    lengths[draw(st.integers(0, len(lengths) - 1))] += 1
    key_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 7]))
    sizes = st.sampled_from([16, 64]) | st.integers(1, 80)
    size, value_size = draw(sizes), draw(st.none() | sizes)
    dtype = draw(st.sampled_from(DTYPES))
    tensors = operands(lengths, key_heads * group, key_heads, size, value_size, dtype)
    options = {
        "scale": draw(st.sampled_from([None, 2 * size**-0.5, -(size**-0.5), 0.0])),
        "window": draw(st.none() | st.integers(1, 8) | st.integers(9, 170)),
        "softcap": draw(st.sampled_from([None, None, 0.7, 5.0])),
        "sink": 2 * torch.randn(key_heads * group) if draw(st.booleans()) else None,
    }
    return [*(restrided(x, draw(st.sampled_from(STRIDES))) for x in tensors), lengths], options


def test_results_match_the_oracle(backend):
    @settings(max_examples=backend.examples, deadline=None, derandomize=True, database=None)
    @given(cases())
    def check(case):
        arguments, options = case
        # A fault on a GPU spoils the process, and then hypothesis cannot show the case.
        print([(x.dtype, x.shape, x.stride()) for x in arguments[:4]], arguments[4], options)
        assert_matches_oracle(backend, *arguments, **options)

    check()
