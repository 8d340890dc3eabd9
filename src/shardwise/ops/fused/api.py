"""The fused passes as differentiable functions. Their callers have checked shapes and dtypes.

They run several times a layer, so they are autograd Functions, which cost the host a fraction of
what custom ops do.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.ops import backends
from shardwise.ops.fused import reference
from shardwise.ops.operands import adjacent


def kernels_for(x: Tensor) -> ModuleType:
    """Fast kernels never see an empty operand, which a rank with no share of a dimension has."""
    return backends.load("fused", None, x.device, x.dtype) if x.numel() else reference


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """`x / rms(x) * (weight + offset)` along the last dimension."""
    if has_torch_function((x, weight)):
        return handle_torch_function(rms_norm, (x, weight), x, weight, eps, offset)
    return _Norm.apply(x, weight, eps, offset)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the halves of the first R elements of [B, A, S, D]. The tables are [B or 1, S, R]."""
    if has_torch_function((x, cos, sin)):
        return handle_torch_function(rotary, (x, cos, sin), x, cos, sin)
    return _Rotary.apply(x, cos, sin)


def gated(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    """`activation(gates) * ups`, for tensors of one shape."""
    if has_torch_function((gates, ups)):
        return handle_torch_function(gated, (gates, ups), gates, ups, activation)
    return _Gate.apply(gates, ups, activation)


def _rows(x: Tensor) -> Tensor:
    return adjacent(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def _own(view: Tensor) -> Tensor:
    """Autograd refuses in-place changes to a Function's output if it knows it to be a view."""
    return view.data


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        out, inverse = kernels_for(x).norm(_rows(x), adjacent(weight), eps, offset)
        ctx.offset = offset
        ctx.save_for_backward(x, weight, inverse)
        return _own(out.view(x.shape))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        grad_x, grad_weight = kernels_for(x).norm_backward(
            _rows(grad), _rows(x), adjacent(weight), inverse, ctx.offset, ctx.needs_input_grad[1]
        )
        return grad_x.view(x.shape), grad_weight, None, None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _own(_rotated(x, cos, sin, transposed=False))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rotated(grad, *ctx.saved_tensors, transposed=True), None, None


def _rotated(x: Tensor, *tables: Tensor, transposed: bool) -> Tensor:
    """In memory the result has a token's heads side by side, as attention takes them."""
    cos, sin = (adjacent(table).expand(len(x), -1, -1) for table in tables)
    return kernels_for(x).rotate(adjacent(x.transpose(1, 2)), cos, sin, transposed).transpose(1, 2)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor, activation: str) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gates, ups)
        return _own(kernels_for(gates).gate(_rows(gates), _rows(ups), activation).view(gates.shape))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        operands = map(_rows, (grad, *ctx.saved_tensors))
        grad_gates, grad_ups = kernels_for(grad).gate_backward(*operands, ctx.activation)
        return grad_gates.view(grad.shape), grad_ups.view(grad.shape), None
