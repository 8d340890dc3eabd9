"""Outputs and gradients against fp64, over shapes, strides, dtypes and ways of hiding."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.softmax.suite import DTYPES, assert_matches_oracle, differentiate

STRIDES = ["contiguous", "transposed", "padded", "stepped", "expanded"]


def restrided(tensor, strides):
    """A view with other strides. Memory beside it holds NaN, or true."""
    if tensor.numel() == 0 or tensor.ndim == 0 or strides == "contiguous":
        return tensor
    if strides == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if strides == "expanded":
        return tensor[:1].expand(tensor.shape)
    *rows, keys = tensor.shape
    poison = torch.nan if tensor.is_floating_point() else 1
    around = tensor.new_full((*rows, 2 * keys + 3), poison)
    view = around[..., 1 : keys + 1] if strides == "padded" else around[..., 1 : 2 * keys + 1 : 2]
    return view.copy_(tensor)


@st.composite
def masks(draw, shape):
    dtype = draw(st.sampled_from([None, torch.bool, torch.uint8, torch.float64, *DTYPES]))
    if dtype is None:
        return None
    kept = shape[draw(st.sampled_from([0, 0, 0, 1, len(shape) - 1, len(shape)])) :]
    shape = [size if draw(st.integers(0, 2)) < 2 else 1 for size in kept]
    hidden = torch.rand(shape) < draw(st.sampled_from([0.3, 0.0, 0.9, 1.0]))
    if dtype.is_floating_point:
        mask = torch.randn(shape).masked_fill(hidden, -torch.inf).to(dtype)
    else:
        mask = (hidden * torch.randint(1, 256, shape)).to(dtype)
    mask = restrided(mask, draw(st.sampled_from(STRIDES)))
    return mask.requires_grad_(dtype.is_floating_point and draw(st.booleans()))


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    sq, sk = draw(st.integers(1, 20)), draw(st.integers(1, 40) | st.integers(41, 300))
    shape = draw(st.sampled_from([(*batch, sq, sk)] * 9 + [(sk,)]))
    dtype = draw(st.sampled_from(DTYPES))
    x, grad = (
        restrided((spread * torch.randn(shape)).to(dtype), draw(st.sampled_from(STRIDES)))
        for spread in (2, 1)
    )
    side = st.integers(-1, 5) | st.integers(0, 400)
    with_sink = len(shape) > 2 and draw(st.booleans())
    sink_dtype = draw(st.sampled_from([dtype, torch.float32]))
    return {
        "x": x,
        "grad": grad,
        "mask": draw(masks(shape)),
        "scale": draw(st.sampled_from([1.0, 0.125, 1.7, -0.6, 0.0])),
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.tuples(side, side)),
        "sink": (3 * torch.randn(shape[-3])).to(sink_dtype) if with_sink else None,
    }


def test_any_call_matches_fp64(backend):
    @settings(max_examples=backend.examples)
    @given(cases())
    def check(case):
        assert_matches_oracle(backend, **case)

    check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_way_of_hiding_combines(backend, dtype):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 1, 2, 5, 77).to(dtype)
    padding = torch.arange(77) % 5 == 1
    for mask, causal, window, sink in itertools.product(
        [None, padding, torch.randn(5, 77, requires_grad=True)],
        [False, True],
        [None, (35, 2)],
        [None, torch.randn(2)],
    ):
        assert_matches_oracle(backend, grad, x, mask, 0.7, causal=causal, window=window, sink=sink)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_long_rows_match_fp64(backend, dtype):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 1, 2, 40_003).to(dtype)
    mask, sink = torch.rand(40_003) < 0.2, torch.tensor([9.0])
    assert_matches_oracle(backend, grad, x, mask, 1.5, window=(33_333, 0), sink=sink)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_empty_scores_give_zero_gradients(backend, shape):
    x, mask = torch.zeros(shape), torch.zeros(shape[-1], requires_grad=True)
    assert_matches_oracle(backend, x, x, mask, causal=True, sink=torch.ones(shape[1]))


def test_results_repeat_bit_for_bit_and_inputs_are_not_written(backend):
    torch.manual_seed(0)
    x, grad, mask = inputs = torch.randn(3, 2, 3, 9, 131)
    before, sink = inputs.clone(), torch.randn(3)
    first, second = (
        differentiate(backend, grad, x, mask.detach().requires_grad_(), 0.3, causal=True, sink=sink)
        for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(inputs, before)
