"""The custom ops and their gradient. They bring every input to the one form that back ends take."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from shardwise.ops import backends
from shardwise.ops.attention import torch as flash
from shardwise.ops.attention.packing import Options, Packing
from shardwise.ops.operands import adjacent, widen


def _kernels(backend: str | None, q: Tensor, v: Tensor, options: Options) -> ModuleType:
    """Flash attention is tuned for every card, so Triton takes only what that cannot."""
    if backend is None and q.is_cuda and flash.applies(q, v, options):
        backend = None if backends.obstacle("attention", "torch", q.device, q.dtype) else "torch"
    return backends.load("attention", backend, q.device, q.dtype)


@torch.library.custom_op("shardwise::attention", mutates_args=())
def attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sink: Tensor | None,
    lengths: Sequence[int],
    scale: float,
    window: int | None,
    softcap: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each row's sum of exponentials."""
    options = Options(scale, window, softcap)
    kernels = _kernels(backend, q, v, options)
    if not (q.numel() and v.numel()):
        out, lse = _shapes(q, k, v)
        return out, lse.fill_(torch.inf)
    sink = None if sink is None else sink.contiguous()
    return kernels.forward(*map(adjacent, (q, k, v)), sink, Packing(tuple(lengths)), options)


@torch.library.custom_op("shardwise::attention_backward", mutates_args=())
def _backward_op(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    lengths: Sequence[int],
    scale: float,
    window: int | None,
    softcap: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if not out.numel():
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    options = Options(scale, window, softcap)
    return _kernels(backend, q, v, options).backward(
        *map(adjacent, (grad, q, k, v)),
        *(out.contiguous(), lse.contiguous()),
        *(Packing(tuple(lengths)), options),
    )


@attention_op.register_fake
def _shapes(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=wide)


@_backward_op.register_fake
def _gradient_shapes(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Any:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[4:]
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    unused = (None,) * len(ctx.options)
    if grad is None:
        return None, None, None, None, *unused
    q, k, v, sink, out, lse = ctx.saved_tensors
    grad_sink = None
    if ctx.needs_input_grad[3]:
        row_dots = (widen(grad) * out).sum(2).T
        grad_sink = -((sink[:, None] - lse).exp() * row_dots).sum(1)
    return *_backward_op(grad, q, k, v, out, lse, *ctx.options), grad_sink, *unused


attention_op.register_autograd(_gradients, setup_context=_save)
