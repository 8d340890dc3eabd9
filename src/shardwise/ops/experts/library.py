"""The experts layer and its backward pass as torch.library ops.

Both take `operands`: x, the routing weights, then weight, a and b of gate_up and of down. Last come
the scales and the form of each weight that is quantized: see `flattened`.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from shardwise.ops import backends
from shardwise.ops.experts import reference
from shardwise.ops.experts.layer import Projection
from shardwise.ops.experts.routing import Routing
from shardwise.ops.quantized.weight import unflattened

# In the forward op's inputs: how many operands there are, and where the last two kinds begin.
_OPERANDS, _OPTIONS, _QUANTIZED = 8, 12, 15


def _kernels(backend: str | None, operands: Sequence[Any]) -> ModuleType:
    """Fast kernels never see an empty operand."""
    chosen = backends.load("experts", backend, operands[0].device, operands[0].dtype)
    return chosen if all(t is None or t.numel() for t in operands) else reference


def layer_of(
    operands: Sequence[Any], scale: float, *quantized: Any
) -> tuple[Tensor, Tensor, Projection, Projection]:
    x, weights, gate_up, gate_up_a, gate_up_b, down, down_a, down_b = operands
    return (
        x,
        weights,
        Projection(unflattened(gate_up, *quantized[:2]), gate_up_a, gate_up_b, scale),
        Projection(unflattened(down, *quantized[2:]), down_a, down_b, scale),
    )


@torch.library.custom_op("shardwise::experts", mutates_args=())
def experts_op(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    down: Tensor,
    down_a: Tensor | None,
    down_b: Tensor | None,
    slots: Tensor,
    tokens: Tensor,
    rows: Tensor,
    bounds: Tensor,
    scale: float,
    activation: str,
    backend: str | None,
    gate_up_scales: Tensor | None = None,
    gate_up_form: Sequence[int] | None = None,
    down_scales: Tensor | None = None,
    down_form: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    operands = (x, weights, gate_up, gate_up_a, gate_up_b, down, down_a, down_b)
    layer = layer_of(operands, scale, gate_up_scales, gate_up_form, down_scales, down_form)
    routing = Routing(slots, tokens, rows, bounds)
    return _kernels(backend, operands).forward(*layer, routing, activation)


@torch.library.custom_op("shardwise::experts_backward", mutates_args=())
def _backward_op(
    operands: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad: Tensor,
    preactivation: Tensor,
    routing: Sequence[Tensor],
    scale: float,
    activation: str,
    backend: str | None,
    gate_up_scales: Tensor | None = None,
    gate_up_form: Sequence[int] | None = None,
    down_scales: Tensor | None = None,
    down_form: Sequence[int] | None = None,
) -> list[Tensor]:
    """Only the gradients that are needed, as an op cannot return None."""
    layer = layer_of(operands, scale, gate_up_scales, gate_up_form, down_scales, down_form)
    grads = _kernels(backend, operands).backward(
        grad, preactivation, *layer, Routing(*routing), activation, needs
    )
    return [grad for grad, needed in zip(grads, needs, strict=True) if needed]


@experts_op.register_fake
def _shapes(*inputs: Any) -> tuple[Tensor, Tensor]:
    x, _, gate_up, _ = layer_of(inputs[:_OPERANDS], 1.0, *inputs[_QUANTIZED:])
    slots = inputs[_OPERANDS]
    return x.new_empty(x.shape), x.new_empty(slots.shape[0], gate_up.weight.shape[1])


@_backward_op.register_fake
def _gradient_shapes(operands: Sequence[Any], needs: Sequence[bool], *_: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, needed in zip(operands, needs, strict=True) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options, ctx.forms = inputs[_OPTIONS:_QUANTIZED], inputs[_QUANTIZED + 1 :: 2]
    ctx.save_for_backward(output[1], *inputs[:_OPTIONS], *inputs[_QUANTIZED::2])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    preactivation, *saved, gate_up_scales, down_scales = ctx.saved_tensors
    rest = *ctx.options, gate_up_scales, ctx.forms[0], down_scales, ctx.forms[1]
    operands, routing = saved[:_OPERANDS], saved[_OPERANDS:]
    needs = ctx.needs_input_grad[:_OPERANDS]
    grads = iter(_backward_op(operands, needs, grad, preactivation, routing, *rest))
    return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


experts_op.register_autograd(_backward, setup_context=_save)
