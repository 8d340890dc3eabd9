"""The custom ops and their gradient. They bring every input to the one form that back ends take."""

from typing import Any

import torch
from torch import Tensor

from shardwise.ops import backends
from shardwise.ops.operands import widen
from shardwise.ops.softmax import reference

UNBOUNDED = -1


@torch.library.custom_op("shardwise::scaled_softmax", mutates_args=())
def softmax_op(
    x: Tensor,
    mask: Tensor | None,
    sink: Tensor | None,
    scale: float,
    left: int,
    right: int,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """The weights, and the sink's weight in each row (empty if there is no sink)."""
    kernels = backends.load("softmax", backend, x.device, x.dtype)
    if x.numel() == 0:
        out, sink_weight = _softmax_shapes(x, mask, sink)
        return out, sink_weight.fill_(1)
    x_BHQK = _four_dims(x)
    out, weight_BHQ = kernels.forward(
        x_BHQK,
        None if mask is None else _plain_mask(mask, x).expand(x_BHQK.shape),
        None if sink is None else sink.to(_accumulator(x)).contiguous(),
        scale,
        *_band(x_BHQK, left, right),
    )
    sink_weight = _per_row(x, (0,)) if sink is None else _shaped(weight_BHQ, x.shape[:-1])
    return _shaped(out, x.shape), sink_weight


@torch.library.custom_op("shardwise::scaled_softmax_backward", mutates_args=())
def _backward_op(
    grad: Tensor, out: Tensor, scale: float, left: int, right: int, backend: str | None
) -> tuple[Tensor, Tensor]:
    """The gradient of the scores, and each row's dot product of `grad` and `out`."""
    if out.numel() == 0:
        grad_x, row_dot = _backward_shapes(grad, out)
        return grad_x, row_dot.zero_()
    out_BHQK = _four_dims(out)
    grad_x, row_dot = backends.load("softmax", backend, out.device, out.dtype).backward(
        _four_dims(grad), out_BHQK, scale, *_band(out_BHQK, left, right)
    )
    return _shaped(grad_x, out.shape), _shaped(row_dot, out.shape[:-1])


@softmax_op.register_fake
def _softmax_shapes(
    x: Tensor, mask: Tensor | None, sink: Tensor | None, *_: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _per_row(x, (0,) if sink is None else x.shape[:-1])


@_backward_op.register_fake
def _backward_shapes(grad: Tensor, out: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return out.new_empty(out.shape), _per_row(out, out.shape[:-1])


def _accumulator(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _per_row(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.new_empty(shape, dtype=_accumulator(x))


def _shaped(result: Tensor, shape: torch.Size) -> Tensor:
    # Autograd refuses in-place changes to a custom op's output if it knows it to be a view.
    return (result if result.shape == shape else result.view(shape)).data


def _four_dims(tensor: Tensor) -> Tensor:
    if tensor.ndim == 4:
        return tensor
    return tensor.flatten(0, -4) if tensor.ndim > 4 else tensor[(None,) * (4 - tensor.ndim)]


def _plain_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Four dimensions, and uint8 or a float no wider than the accumulator."""
    if mask.dtype == torch.bool:
        mask = mask.view(torch.uint8)
    elif mask.dtype == torch.float64:
        mask = mask.to(_accumulator(x))
    if x.ndim > 4:
        # Merging the batch dimensions may copy, so the other dimensions stay unexpanded.
        mask = mask.expand(*x.shape[:-3], *(1, 1, 1, *mask.shape)[-3:])
    return _four_dims(mask)


def _band(x: Tensor, left: int, right: int) -> tuple[int, int]:
    """The first and last key that query 0 sees. Either may lie outside the row."""
    queries, keys = x.shape[-2:]
    diagonal = keys - queries
    first = -queries if left == UNBOUNDED else max(diagonal - left, -queries)
    last = keys if right == UNBOUNDED else min(diagonal + right, keys)
    return first, last


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, mask, sink, ctx.scale, *ctx.options = inputs
    out, sink_weight = output
    ctx.mask_shape = None if mask is None else mask.shape
    ctx.save_for_backward(out, None if sink is None else sink_weight)
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, grad: Tensor | None, grad_sink_weight: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Autograd casts each result to its input's dtype."""
    out, sink_weight = ctx.saved_tensors
    _, mask_needs_grad, sink_needs_grad = ctx.needs_input_grad[:3]
    if grad is None:
        grad = torch.zeros_like(out)
    if sink_weight is not None and grad_sink_weight is not None:
        # Only second derivatives come here. A row and its sink sum to 1, so a gradient that all
        # of them share has no effect.
        grad = grad - grad_sink_weight[..., None]

    grad_mask = grad_sink = None
    if mask_needs_grad:
        # The mask's gradient is unscaled, and is summed before it is rounded.
        grad_scores, row_dot = score_gradient(grad, widen(out), 1.0, ctx.options)
        grad_x, grad_mask = grad_scores * ctx.scale, grad_scores.sum_to_size(ctx.mask_shape)
    else:
        grad_x, row_dot = score_gradient(grad, out, ctx.scale, ctx.options)
    if sink_needs_grad:
        grad_sink = -(sink_weight * row_dot).sum_to_size(out.shape[-3], 1).squeeze(-1)
    return grad_x, grad_mask, grad_sink, None, None, None, None


def score_gradient(
    grad: Tensor, out: Tensor, scale: float, options: list[Any]
) -> tuple[Tensor, Tensor]:
    """Also gives each row's dot product. `options` are the op's left, right and backend."""
    if torch.is_grad_enabled():  # create_graph=True: the reference can be differentiated again
        return reference.backward(grad, out, scale, 0, 0)
    return _backward_op(grad.to(out.dtype), out, scale, *options)


softmax_op.register_autograd(_gradients, setup_context=_save)
