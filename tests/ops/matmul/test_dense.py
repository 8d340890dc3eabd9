"""Dense layers on the native kernels, against torch's in fp64."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from shardwise.ops import dense, native
from tests.ops.matmul.suite import (
    DTYPES,
    assert_layers_match,
    assert_products_match,
    differentiate,
    random,
)

pytestmark = pytest.mark.skipif(not native.instruction_sets(), reason="the kernels are not built")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [(2, 9), (0, 3), (1,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_matches_fp64(dtype, batch, has_bias):
    inputs = [random((*batch, 37), dtype), random((21, 37), dtype)]
    inputs += [torch.randn(21).to(dtype).requires_grad_()] * has_bias
    assert_products_match(dense.linear, F.linear, inputs, torch.randn(*batch, 21).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("tokens", "size", "outputs"), [(70, 700, 90), (1, 1, 1), (40, 1, 50)])
@pytest.mark.parametrize(
    "restrided",
    [
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
        lambda x: x[:1].expand(x.shape),
        lambda x: x[:, :1].expand(x.shape),
    ],
    ids=["transposed", "stepped", "one row", "one column"],
)
def test_linear_takes_any_strides(restrided, tokens, size, outputs, dtype):
    shapes = [(tokens, size), (outputs, size), (tokens, outputs), (2 * outputs,)]
    x, weight, grad, bias = (torch.randint(-4, 5, shape).to(dtype) for shape in shapes)
    inputs = [each.requires_grad_() for each in (restrided(x), restrided(weight), bias[::2])]
    assert_products_match(dense.linear, F.linear, inputs, restrided(grad))


def test_linear_repeats_on_any_number_of_threads(set_threads):
    inputs, grad, results = [random((200, 150)), random((170, 150))], torch.randn(200, 170), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(differentiate(dense.linear, inputs, grad))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "size", "outputs", "rank", "has_bias"),
    [
        (1, 5, 3, 1, True),
        (20, 37, 21, 8, False),
        (530, 40, 1100, 3, True),
        (70, 1100, 70, 70, True),
    ],
)
def test_lora_linear_equals_the_merged_weight(tokens, size, outputs, rank, has_bias, dtype):
    weight, grad = torch.randn(outputs, size).to(dtype), torch.randn(1, tokens, outputs).to(dtype)
    bias = torch.randn(outputs).to(dtype) if has_bias else None

    def ours(x, a, b):
        return dense.lora_linear(x, weight, bias, a, b, 0.3)

    def merged(x, a, b):
        return F.linear(x, weight.to(x.dtype) + 0.3 * b @ a, bias.to(x.dtype) if has_bias else None)

    inputs = [random(shape, dtype) for shape in [(1, tokens, size), (rank, size), (outputs, rank)]]
    assert_layers_match(ours, merged, inputs, grad)


def test_a_low_rank_term_is_exact_on_every_instruction_set(set_threads):
    shapes = [(1040, 9), (9, 1030), (1040, 1030), (1040, 5), (5, 1030)]
    a, b, addend, left, right = (torch.randint(-4, 5, shape).bfloat16() for shape in shapes)
    expected = a.float() @ b.float() + addend + left.float() @ right.float()
    for name, threads in itertools.product(native.instruction_sets(), (1, 3)):
        set_threads(threads)
        out = torch.empty_like(expected)
        with native.forced(name):
            dense.multiply(dense.Product(out, a, b, addend, left, right))
        assert torch.equal(out, expected), name


def test_a_frozen_layer_keeps_no_input():
    x, weight, saved = random((5, 3)), torch.randn(4, 3), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        dense.linear(x, weight)
    assert [each.shape for each in saved] == [weight.shape]


def test_linear_leaves_other_calls_to_torch():
    x, weight = torch.randn(5), torch.randn(3, 5)
    torch.testing.assert_close(dense.linear(x, weight), F.linear(x, weight))
    torch.testing.assert_close(dense.linear(weight, x), F.linear(weight, x))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(dense.linear(x, weight, x[:3]), F.linear(x, weight, x[:3]))
    for wrong in [(x[:4], weight), (x, weight.half()), (weight, weight, x)]:
        with pytest.raises(RuntimeError):
            dense.linear(*wrong)


def test_a_product_of_bf16_adds_to_fp32_in_place():
    a, b, total = (
        torch.randn(700, 50).bfloat16(),
        torch.randn(700, 45).bfloat16(),
        torch.ones(50, 45),
    )
    dense.multiply(dense.Product(total, a.T, b, total))
    torch.testing.assert_close(total.double(), a.T.double() @ b.double() + 1, rtol=0, atol=1e-4)
