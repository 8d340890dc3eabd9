"""Faults that users met in other softmax kernels, and values at the edge of the number line."""

import pytest
import torch
from torch import inf, nan

from tests.ops.softmax.suite import DTYPES, assert_matches_oracle, differentiate

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_equal(got, want):
    torch.testing.assert_close(got, torch.as_tensor(want).to(got), rtol=0, atol=0, equal_nan=True)


def hiding(hidden, kind):
    hidden = torch.as_tensor(hidden).bool()
    return torch.where(hidden, -inf, 0.0) if kind.is_floating_point else hidden.to(kind)


every_mask = pytest.mark.parametrize("kind", [torch.bool, torch.uint8, torch.float32], ids=str)


@every_mask
@pytest.mark.parametrize("sink", [None, torch.tensor([0.5]), torch.tensor([-inf])])
def test_a_wholly_hidden_row_gives_zeros(backend, kind, sink):
    x = torch.tensor([[[1.0, 2.0]]])
    for result in differentiate(backend, x, x, hiding([1, 1], kind), sink=sink).values():
        assert_equal(result, torch.zeros_like(result))


@every_dtype
def test_backward_leaves_its_input_alone(backend, dtype):
    grad = torch.tensor([1.0, 0.0], dtype=dtype)
    assert_equal(differentiate(backend, grad, torch.zeros(2, dtype=dtype))["x"], [0.25, -0.25])
    assert_equal(grad, [1, 0])


@every_dtype
@every_mask
def test_hidden_means_zero_however_low_the_other_scores(backend, dtype, kind):
    for low in (-60000, torch.finfo(dtype).min):
        assert_equal(backend(torch.tensor([low, 0], dtype=dtype), hiding([0, 1], kind)), [1, 0])


def test_causal_aligns_bottom_right(backend):
    assert_equal(backend(torch.zeros(2, 1), causal=True), [[0], [1]])
    assert_equal(backend(torch.zeros(1, 2), causal=True), [[0.5, 0.5]])


def test_the_window_is_inclusive(backend):
    x = torch.zeros(2, 4)
    assert_equal(backend(x, window=(1, 0)), [[0, 0.5, 0.5, 0], [0, 0, 0.5, 0.5]])
    assert_equal(backend(x, window=(0, -1)), [[0, 0, 0.5, 0.5], [0, 0, 0, 1]])
    assert_equal(backend(x, window=(0, 5), causal=True), [[0, 0, 1, 0], [0, 0, 0, 1]])
    assert_equal(backend(x, window=(2**63 - 1, 2**63 - 1)), torch.full((2, 4), 0.25))


@every_dtype
@pytest.mark.parametrize("sk", [1, 17, 4097, 16385, 131072])
def test_any_length(backend, dtype, sk):
    want = torch.full((1, sk), 1 / sk, dtype=dtype)
    assert_equal(backend(torch.zeros(1, sk, dtype=dtype)), want)


def test_a_transposed_view_equals_its_copy(backend):
    x = torch.randn(2, 19, 37, generator=torch.Generator().manual_seed(0)).mT
    assert_equal(backend(x, causal=True), backend(x.contiguous(), causal=True))


def test_a_gradient_with_zero_strides(backend):
    x = torch.zeros(1, 1, 3, requires_grad=True)
    backend(x, sink=torch.zeros(1)).sum().backward()
    assert_equal(x.grad, [[[1 / 16] * 3]])


def test_offsets_do_not_wrap_at_2_to_the_31(backend):
    # An untouched storage takes no memory, where torch.empty would be filled with NaN.
    storage = torch.UntypedStorage(2 * (2**31 + 2), device=backend.device)
    x = torch.empty(0, dtype=torch.float16, device=backend.device)
    x.set_(storage, 0, (3, 2), (2**30, 1))
    x.copy_(torch.tensor([[0, 0], [0, -inf], [-inf, 0]]))
    assert_equal(backend(x), [[0.5, 0.5], [1, 0], [0, 1]])


@every_dtype
@every_mask
@pytest.mark.parametrize("poison", [nan, inf, -inf])
def test_hidden_scores_and_their_gradients_have_no_effect(backend, dtype, kind, poison):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 3, 41).to(dtype)
    options = {"mask": hiding(torch.arange(41) % 3 == 0, kind), "window": (30, 0), "scale": -2.0}
    want = differentiate(backend, grad, x, **options)
    hidden = want["out"] == 0
    hidden &= backend(torch.zeros_like(x), **options) == 0
    x, grad = x.masked_fill(hidden, poison), grad.masked_fill(hidden, poison)
    torch.testing.assert_close(differentiate(backend, grad, x, **options), want, rtol=0, atol=0)


@every_dtype
@pytest.mark.parametrize("poison", [nan, inf])
@pytest.mark.parametrize("other", [0.0, -inf])
@pytest.mark.parametrize("position", [1, 20, 35])
def test_a_visible_nan_or_infinity_spoils_only_its_row(backend, dtype, poison, other, position):
    x = torch.zeros(2, 37, dtype=dtype)
    x[0], x[0, position] = other, poison
    got = differentiate(backend, torch.ones_like(x), x, torch.arange(37) == 0, causal=True)
    spoilt = (x[0] != -inf) & (torch.arange(37) % 36 != 0)
    for result in got.values():
        assert_equal(result[0], torch.where(spoilt, nan, 0))
        assert result[1].isfinite().all()


def test_a_nan_sink_spoils_only_its_head(backend):
    out = backend(torch.zeros(2, 1, 3), sink=torch.tensor([nan, 0]))
    assert_equal(out, [[[nan] * 3], [[0.25] * 3]])


@every_dtype
def test_scores_of_minus_infinity_get_no_weight(backend, dtype):
    x = torch.tensor([[-inf, 3, 3], [-inf, -inf, -inf]], dtype=dtype)
    got = differentiate(backend, torch.eye(3)[1:], x)
    assert_equal(got["out"], [[0, 0.5, 0.5], [0, 0, 0]])
    assert_equal(got["x"], [[0, 0.25, -0.25], [0, 0, 0]])


@every_dtype
def test_the_largest_scores_do_not_overflow(backend, dtype):
    top = torch.finfo(dtype).max
    x = torch.tensor([[top, top, -top], [-top, -top, -inf]], dtype=dtype)
    assert_equal(backend(x), [[0.5, 0.5, 0]] * 2)


def test_fp16_scores_are_scaled_in_fp32(backend):
    assert_equal(backend(torch.tensor([60000, 50000]).half(), scale=100.0), [1, 0])


@every_dtype
def test_a_mask_of_the_lowest_value_gives_no_weight(backend, dtype):
    mask = torch.tensor([0, torch.finfo(dtype).min, 0], dtype=dtype)
    assert_equal(backend(torch.ones(3, dtype=dtype), mask), [0.5, 0, 0.5])


def test_tiny_weights_keep_their_precision(backend):
    x = torch.linspace(-85, 0, 171)
    torch.testing.assert_close(backend(x), x.double().softmax(-1).float(), rtol=1e-5, atol=0)


@every_dtype
@pytest.mark.parametrize("logit", [-9.0, 12.0])
def test_the_gradient_of_a_faint_or_dominant_sink_is_accurate(backend, dtype, logit):
    torch.manual_seed(0)
    x = torch.randn(2, 1, 4, 50).to(dtype)
    assert_matches_oracle(backend, torch.ones_like(x), x, sink=torch.tensor([logit]))


def test_a_huge_sink_takes_the_whole_row(backend):
    assert_equal(backend(torch.zeros(1, 1, 2), sink=torch.tensor([1e4])), [[[0, 0]]])
