"""Dense layers on the CPU kernels, for where torch's own matmul is slower.

A step makes a thousand of these calls with cold caches, so they go straight to the library. Both
products of a backward pass go in one call, so that threads can take one each and cut neither.
"""

import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function

from shardwise import compat
from shardwise.ops import backends, memory, native
from shardwise.ops.gmm import gmm
from shardwise.ops.gmm.cpu import Matrix
from shardwise.ops.quantized import Encoding
from shardwise.ops.quantized.weight import (
    QuantizedWeight,
    Weight,
    flattened,
    for_inputs,
    unflattened,
)

_PRODUCT = struct.Struct("46q")  # In step with Product in csrc/gmm/product.h.
_NO_MATRIX = (0,) * 7
_CPU = torch.device("cpu")


class Product(NamedTuple):
    """`out = a @ b + addend + left @ right`, rounded once.

    Dtypes may differ, and `addend` may be `out`.
    """

    out: Tensor
    a: Tensor
    b: Weight
    addend: Tensor | None = None
    left: Tensor | None = None
    right: Tensor | None = None


def multiply(*products: Product) -> None:
    """Shapes are the caller's to check. Each `out` has adjacent columns, and is in no other."""
    packed, copies = b"", list[Any]()
    for out, a, b, addend, left, right in products:
        operands = (n for x in (a, b, addend, out) for n in _matrix(x, copies))
        term = *_matrix(left, copies), *_matrix(right, copies), 0 if left is None else left.shape[1]
        packed += _PRODUCT.pack(*operands, *out.shape, a.shape[1], *term)
    native.call("multiply", packed, len(products))


def _matrix(x: Weight | None, copies: list[Any]) -> tuple[int, ...]:
    if x is None:
        return _NO_MATRIX
    if isinstance(x, QuantizedWeight):
        copies.append(Matrix.of(x))
        return struct.unpack("7q", copies[-1])
    (down, across), size = x.stride(), x.itemsize
    if across == 1 or x.shape[1] == 1:
        return x.data_ptr(), native.DTYPES[x.dtype], False, down * size, 0, 0, 0
    if down == 1:
        return x.data_ptr(), native.DTYPES[x.dtype], True, across * size, 0, 0, 0
    copies.append(x.contiguous())
    return _matrix(copies[-1], copies)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, which also serves whatever the kernels do not take."""
    if has_torch_function((x, weight, bias)):
        return handle_torch_function(linear, (x, weight, bias), x, weight, bias)
    if not _takes(x, weight, bias):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias)


def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, encoding: Encoding) -> Tensor:
    """`linear` on any device, of a weight in parts, so that a sharding rule can see them."""
    if has_torch_function(tensors := (x, codes, scales)):
        return handle_torch_function(quantized_linear, tensors, *tensors, encoding)
    scales = scales.view(encoding.scale_dtype)
    weight = QuantizedWeight(codes, scales, encoding, x.shape[-1], encoding.precision)
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    sizes = torch.full((1,), len(rows), device=x.device)
    out = gmm(rows, weight[None], sizes, transpose_rhs=True)
    return out.view(*x.shape[:-1], out.shape[1])


def _takes(x: Tensor, weight: Weight, bias: Tensor | None) -> bool:
    return (
        x.is_cpu
        and weight.device == _CPU
        and (x.dtype == weight.dtype or isinstance(weight, QuantizedWeight))
        and weight.ndim == 2
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or (bias.is_cpu and (bias.dtype, *bias.shape) == (x.dtype, len(weight))))
        and x.numel() * weight.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and _runs(x.dtype)
    )


def _runs(dtype: torch.dtype) -> bool:
    return backends.obstacle("gmm", "cpu", _CPU, dtype) is None


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.shapes = x.shape, weight.shape
        out = memory.empty((*x.shape[:-1], weight.shape[0]), x.dtype)
        rows = _rows(out)
        multiply(Product(rows, _rows(x), weight.T, None if bias is None else bias.expand_as(rows)))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, _rows(grad)
        grad_x = grad_weight = None
        products = []
        if weight is not None:
            grad_x = memory.empty(ctx.shapes[0], grad.dtype)
            products.append(Product(_rows(grad_x), grad, weight))
        if x is not None:
            grad_weight = memory.empty(ctx.shapes[1], grad.dtype)
            products.append(Product(grad_weight, grad.T, _rows(x)))
        multiply(*products)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None


def adapts(x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor) -> bool:
    """Whether `lora_linear` takes these."""
    data, scales, _ = flattened(weight)
    return (
        (scales is not None or is_faster(x.device, x.dtype))
        and not has_torch_function((x, data, bias, a, b))
        and not (data.requires_grad or (bias is not None and bias.requires_grad))
        and _takes(x, weight, bias)
    )


def lora_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    """`linear(x, weight + scale * b @ a, bias)`, for a frozen weight and bias."""
    return _LoraLinear.apply(x, for_inputs("weight", weight, x=x), bias, a, b, scale)


class _LoraLinear(torch.autograd.Function):
    """The low-rank term rides in the large product, both ways."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Any, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        inputs, out = _rows(x), memory.empty((*x.shape[:-1], len(weight)), x.dtype)
        rows, low_rank = _rows(out), x.new_empty(len(inputs), len(a))
        multiply(Product(low_rank, inputs, a.T))
        added = None if bias is None else bias.expand_as(rows)
        multiply(Product(rows, inputs, weight.mT, added, low_rank.mul_(scale), b.T))
        data, scales, ctx.form = flattened(weight)
        ctx.save_for_backward(x, data, scales, a, b, low_rank)
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, data, scales, a, b, low_rank), grad = ctx.saved_tensors, _rows(grad)
        weight = unflattened(data, scales, ctx.form)
        back, grad_a, grad_bt = (each.new_empty(each.shape) for each in (low_rank, a, b.T))
        # A result of few columns is made fastest by dots, and one of few rows by tiles.
        multiply(Product(back, grad, b.T.contiguous().T), Product(grad_bt, low_rank.T, grad))
        grad_x, products = None, [Product(grad_a, back.mul_(ctx.scale).T, _rows(x))]
        if ctx.needs_input_grad[0]:
            grad_x = memory.empty(x.shape, x.dtype)
            products.append(Product(_rows(grad_x), grad, weight, None, back, a))
        multiply(*products)
        return grad_x, None, None, grad_a, grad_bt.T, None


def is_faster(device: torch.device | str, dtype: torch.dtype) -> bool:
    """Whether `linear` beats torch's, forward plus backward.

    This is a rule, not a measurement, so that every run on a machine gives the same bits.
    """
    if torch.device(device).type != "cpu" or not _runs(dtype):
        return False
    # MKL and oneDNN are tuned for Intel's CPUs.
    is_amd = native.cpu_supports("amd") and native.cpu_supports("avx2")
    if dtype == torch.float32:
        return is_amd and torch.backends.mkl.is_available()
    # oneDNN takes bf16 on any CPU with AVX-512, and emulates the instructions that it lacks.
    is_emulated = native.cpu_supports("avx512") and not native.cpu_supports("avx512_bf16")
    return is_amd or is_emulated or not compat.onednn_multiplies(dtype)
