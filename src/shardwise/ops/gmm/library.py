"""`gmm` and `tgmm` as torch.library ops. Each one's gradients are calls of the two."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.ops import backends
from shardwise.ops.gmm.bounds import group_bounds
from shardwise.ops.quantized.weight import Weight, flattened, unflattened

Choice = tuple[str | None, tuple[int, int, int] | None]
"""The back end and the tiling, which the gradients' products inherit."""


def _kernel(
    name: str,
    backend: str | None,
    tiling: Sequence[int] | None,
    lhs: Tensor,
    rhs: Weight,
    groups: int,
) -> Callable[..., Tensor]:
    """Fast kernels never see an empty operand, and only Pallas's take a tiling."""
    backend = backends.choose("gmm", backend, lhs.device, lhs.dtype)
    if not (lhs.numel() and rhs.numel() and groups):
        backend = "reference"
    kernel = getattr(backends.module("gmm", backend), name)
    return partial(kernel, tiling=tiling) if backend == "pallas" else kernel


@torch.library.custom_op("shardwise::gmm", mutates_args=())
def gmm_op(
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    offset: Tensor | None,
    existing: Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
    tiling: Sequence[int] | None,
    scales: Tensor | None = None,
    form: Sequence[int] | None = None,
) -> Tensor:
    weight, bounds = unflattened(rhs, scales, form), group_bounds(sizes, offset, len(rhs), lhs)
    kernel = _kernel("gmm", backend, tiling, lhs, weight, len(rhs))
    return kernel(lhs, weight, bounds, existing, out_dtype)


def gmm(lhs: Tensor, rhs: Weight, *rest: Any) -> Tensor:
    """`gmm_op`, of a weight that may be quantized."""
    data, *quantized = flattened(rhs)
    return gmm_op(lhs, data, *rest, *quantized)


@torch.library.custom_op("shardwise::tgmm", mutates_args=())
def tgmm_op(
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    offset: Tensor | None,
    existing: Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
    tiling: Sequence[int] | None,
    groups: int,
) -> Tensor:
    bounds = group_bounds(sizes, offset, groups, rhs)
    kernel = _kernel("tgmm", backend, tiling, lhs, rhs, groups)
    return kernel(lhs, rhs, bounds, existing, out_dtype)


@gmm_op.register_fake
def _gmm_shape(lhs: Tensor, rhs: Tensor, *rest: Any) -> Tensor:
    _, _, _, out_dtype, _, _, *quantized = rest
    return lhs.new_empty(lhs.shape[0], unflattened(rhs, *quantized).shape[2], dtype=out_dtype)


@tgmm_op.register_fake
def _tgmm_shape(lhs: Tensor, rhs: Tensor, *rest: Any) -> Tensor:
    _, _, _, out_dtype, _, _, groups = rest
    return lhs.new_empty(groups, lhs.shape[0], rhs.shape[1], dtype=out_dtype)


def lhs_gradient(
    grad: Tensor, rhs: Weight, sizes: Tensor, offset: Tensor | None, choice: Choice
) -> Tensor:
    return gmm(grad, rhs.mT, sizes, offset, None, grad.dtype, *choice)


def rhs_gradient(
    grad: Tensor,
    lhs: Tensor,
    sizes: Tensor,
    offset: Tensor | None,
    choice: Choice,
    groups: int,
    transposed: bool,
) -> Tensor:
    """The gradient comes in the weights' memory order, so that autograd need not copy it."""
    if transposed:
        return tgmm_op(grad.T, lhs, sizes, offset, None, lhs.dtype, *choice, groups).mT
    return tgmm_op(lhs.T, grad, sizes, offset, None, lhs.dtype, *choice, groups)


def is_transposed(rhs: Tensor) -> bool:
    return rhs.stride(1) == 1 and rhs.stride(2) != 1


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor, *more: Tensor | None) -> None:
    lhs, rhs, sizes, offset = inputs[:4]
    ctx.dtype, ctx.choice = lhs.dtype, inputs[6:8]
    # Each operand is needed only for the other's gradient.
    ctx.save_for_backward(
        lhs if rhs.requires_grad else None, rhs if lhs.requires_grad else None, sizes, offset, *more
    )


def _save_gmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rhs, (scales, ctx.form) = inputs[1], inputs[8:]
    ctx.groups, ctx.transposed = rhs.shape[0], is_transposed(rhs)
    _save(ctx, inputs, output, scales)


def _gmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    lhs, rhs, sizes, offset, scales = ctx.saved_tensors
    grad_lhs = grad_rhs = grad_existing = None
    if ctx.needs_input_grad[4]:
        # A product with no terms zeroes the local groups' rows and passes the others on.
        nothing = grad.new_empty(ctx.groups, 0, grad.shape[1])
        grad_existing = gmm_op(grad[:, :0], nothing, sizes, offset, grad, grad.dtype, *ctx.choice)
    grad = grad.to(ctx.dtype)
    if ctx.needs_input_grad[0]:
        grad_lhs = lhs_gradient(grad, unflattened(rhs, scales, ctx.form), sizes, offset, ctx.choice)
    if ctx.needs_input_grad[1]:
        grad_rhs = rhs_gradient(grad, lhs, sizes, offset, ctx.choice, ctx.groups, ctx.transposed)
    return grad_lhs, grad_rhs, None, None, grad_existing, *[None] * len(ctx.needs_input_grad[5:])


def _tgmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    lhs, rhs, sizes, offset = ctx.saved_tensors
    grad_lhs = grad_rhs = None
    grad_existing = grad if ctx.needs_input_grad[4] else None
    grad = grad.to(ctx.dtype)
    if ctx.needs_input_grad[0]:
        grad_lhs = lhs_gradient(rhs, grad, sizes, offset, ctx.choice).T
    if ctx.needs_input_grad[1]:
        grad_rhs = gmm_op(lhs.T, grad, sizes, offset, None, ctx.dtype, *ctx.choice)
    return grad_lhs, grad_rhs, None, None, grad_existing, None, None, None, None


gmm_op.register_autograd(_gmm_backward, setup_context=_save_gmm)
tgmm_op.register_autograd(_tgmm_backward, setup_context=_save)
