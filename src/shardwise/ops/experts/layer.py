"""An experts layer and its gradients as a sequence of steps, with or without LoRA.

Only the pre-activation is kept for the backward pass. The routing weight's gradient is the dot of
`grad @ down` with the recomputed activation, so the experts' outputs need not be.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.ops.experts.routing import Routing
from shardwise.ops.experts.steps import Steps


class Projection(NamedTuple):
    """Each expert's `weight + scale * b @ a`, which is never built."""

    weight: Tensor
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0

    def transposed(self) -> "Projection":
        if self.a is None or self.b is None:
            return Projection(self.weight.mT)
        return Projection(self.weight.mT, self.b.mT, self.a.mT, self.scale)


class _Rows(NamedTuple):
    """One row a slot: `matrix[rows]`, or `matrix` itself."""

    matrix: Tensor
    rows: Tensor | None = None


def forward(
    steps: Steps,
    x: Tensor,
    weights: Tensor,
    gate_up: Projection,
    down: Projection,
    routing: Routing,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """The output [T, H] and the pre-activation [S, 2F]."""
    bounds = routing.bounds
    preactivation = _project(steps, _Rows(x, routing.tokens), gate_up, bounds)
    hidden = steps.gate(preactivation, bounds, activation)
    outputs = _project(steps, _Rows(hidden), down, bounds)
    return steps.combine(outputs, routing.rows, _widened(weights, x)), preactivation


def backward(
    steps: Steps,
    grad: Tensor,
    preactivation: Tensor,
    x: Tensor,
    weights: Tensor,
    gate_up: Projection,
    down: Projection,
    routing: Routing,
    activation: str,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Those that `needs` asks for of the gradients of x, weights, gate_up's three and down's."""
    bounds = routing.bounds
    grad_outputs = _Rows(grad, routing.tokens)
    hidden, grad_preactivation, grad_row_weights = steps.gate_backward(
        _project(steps, grad_outputs, down.transposed(), bounds),
        preactivation,
        _widened(weights, x).view(-1)[routing.slots],
        bounds,
        activation,
    )
    grad_x = grad_weights = None
    if needs[0]:
        grad_rows = _project(steps, _Rows(grad_preactivation), gate_up.transposed(), bounds)
        grad_x = steps.combine(grad_rows, routing.rows, None)
        del grad_rows
    if needs[1]:
        grad_weights = grad_row_weights[routing.rows].where(routing.rows >= 0, 0).to(weights.dtype)
    inputs = _Rows(x, routing.tokens)
    return [
        grad_x,
        grad_weights,
        *_gradients(steps, _Rows(grad_preactivation), inputs, gate_up, bounds, needs[2:5]),
        *_gradients(steps, grad_outputs, _Rows(hidden), down, bounds, needs[5:]),
    ]


def _widened(weights: Tensor, x: Tensor) -> Tensor:
    return weights.to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def _project(steps: Steps, inputs: _Rows, projection: Projection, bounds: Tensor) -> Tensor:
    out = steps.gmm(*inputs, projection.weight.mT, bounds)
    if projection.b is None:
        return out
    low_rank = _low_rank(steps, inputs, projection, bounds)
    return steps.gmm(*low_rank, projection.b.mT, bounds, add_to=out)


def _low_rank(steps: Steps, inputs: _Rows, projection: Projection, bounds: Tensor) -> _Rows:
    assert projection.a is not None
    return _Rows(steps.gmm(*inputs, projection.a.mT, bounds).mul_(projection.scale))


def _gradients(
    steps: Steps,
    grad: _Rows,
    inputs: _Rows,
    projection: Projection,
    bounds: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of the projection's weight, a and b."""
    grad_weight = grad_a = grad_b = None
    if needs[0]:
        grad_weight = steps.tgmm(*grad, *inputs, bounds)
    if needs[1]:
        grad_a = steps.tgmm(
            *_low_rank(steps, grad, projection.transposed(), bounds), *inputs, bounds
        )
    if needs[2]:
        grad_b = steps.tgmm(*grad, *_low_rank(steps, inputs, projection, bounds), bounds)
    return [grad_weight, grad_a, grad_b]
