"""The native back end: calls csrc/fused.cpp. `reference` says what the arguments mean."""

import ctypes

import torch
from torch import Tensor

from shardwise.ops import memory, native
from shardwise.ops.experts.activations import ACTIVATIONS

obstacle = native.obstacle
_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


class _Tokens(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *native.integers("batch_stride token_stride"))


def norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    out, inverse = _like(x), memory.empty(x.shape[:1], torch.float32)
    options = float(eps), float(offset), native.DTYPES[x.dtype]
    native.call("norm", *_rows(x), weight, out, inverse, *options, *x.shape)
    return out, inverse


def norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    grads = _like(x), _like(weight) if needs_weight else None
    operands = *_rows(grad), *_rows(x), weight, inverse.contiguous()
    native.call("norm_backward", *operands, *grads, float(offset), native.DTYPES[x.dtype], *x.shape)
    return grads


def rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    out = _like(x)
    heads, *tables = (_Tokens(each.data_ptr(), *each.stride()[:2]) for each in (x, cos, sin))
    sizes = *x.shape, cos.shape[2]
    native.call(
        "rotate", heads, x.stride(2), *tables, out, transposed, native.DTYPES[x.dtype], *sizes
    )
    return out


def gate(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    out, options = _like(gates), (native.DTYPES[gates.dtype], _CODES[activation])
    native.call("gated", *_rows(gates), *_rows(ups), out, *options, *gates.shape)
    return out


def gate_backward(
    grad: Tensor, gates: Tensor, ups: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    grads, options = (_like(gates), _like(gates)), (native.DTYPES[gates.dtype], _CODES[activation])
    operands = *_rows(grad), *_rows(gates), *_rows(ups)
    native.call("gated_backward", *operands, *grads, *options, *gates.shape)
    return grads


def logit_sums(outputs: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    sums = memory.empty((2, len(outputs)), torch.float32)
    _over_logits("logit_sums", outputs, targets, sums, scale, cap)
    return sums


def logit_gradient_(
    outputs: Tensor, targets: Tensor, lse: Tensor, scale: float, cap: float | None
) -> None:
    _over_logits("logit_gradient", outputs, targets, lse, scale, cap)


def _over_logits(
    kernel: str, outputs: Tensor, targets: Tensor, sums: Tensor, scale: float, cap: float | None
) -> None:
    options = float(scale), float(cap or 0), native.DTYPES[outputs.dtype]
    native.call(kernel, *_rows(outputs), targets, sums, *options, *outputs.shape)


def _rows(x: Tensor) -> tuple[Tensor, int]:
    return x, x.stride(0)


def _like(x: Tensor) -> Tensor:
    return memory.empty(x.shape, x.dtype)
