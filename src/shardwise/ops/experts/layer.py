"""An experts layer and its gradients as a sequence of steps, with or without LoRA.

Only the pre-activation is kept for the backward pass. The routing weight's gradient is the dot of
`grad @ down` with the recomputed activation, so the experts' outputs need not be.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.ops.experts.routing import Routing
from shardwise.ops.experts.steps import Steps
from shardwise.ops.quantized import Weight


class Projection(NamedTuple):
    """Each expert's `weight + scale * b @ a`, which is never built."""

    weight: Weight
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


class _Applied:
    """A projection of some inputs. Their low-rank form is computed once, if it is needed."""

    def __init__(self, steps: Steps, inputs: _Rows, projection: Projection, bounds: Tensor) -> None:
        self.inputs = inputs
        self._steps, self._projection, self._bounds = steps, projection, bounds

    @cached_property
    def low_rank(self) -> _Rows:
        _, a, _, scale = self._projection
        assert a is not None
        return _Rows(self._steps.gmm(*self.inputs, a.mT, self._bounds).mul_(scale))

    def outputs(self) -> Tensor:
        weight, _, b, _ = self._projection
        plus = None if b is None else (self.low_rank.matrix, b.mT)
        return self._steps.gmm(*self.inputs, weight.mT, self._bounds, plus)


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
    preactivation = _Applied(steps, _Rows(x, routing.tokens), gate_up, bounds).outputs()
    hidden = steps.gate(preactivation, bounds, activation)
    outputs = _Applied(steps, _Rows(hidden), down, bounds).outputs()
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
    down_back = _Applied(steps, _Rows(grad, routing.tokens), down.transposed(), bounds)
    hidden, grad_preactivation, grad_row_weights = steps.gate_backward(
        down_back.outputs(),
        preactivation,
        _widened(weights, x).view(-1)[routing.slots],
        bounds,
        activation,
    )
    gate_up_back = _Applied(steps, _Rows(grad_preactivation), gate_up.transposed(), bounds)
    grad_x = grad_weights = None
    if needs[0]:
        grad_x = steps.combine(gate_up_back.outputs(), routing.rows, None)
    if needs[1]:
        grad_weights = grad_row_weights[routing.rows].where(routing.rows >= 0, 0).to(weights.dtype)
    gate_up_forth = _Applied(steps, _Rows(x, routing.tokens), gate_up, bounds)
    down_forth = _Applied(steps, _Rows(hidden), down, bounds)
    return [
        grad_x,
        grad_weights,
        *_gradients(steps, gate_up_back, gate_up_forth, bounds, needs[2:5]),
        *_gradients(steps, down_back, down_forth, bounds, needs[5:]),
    ]


def _widened(weights: Tensor, x: Tensor) -> Tensor:
    return weights.to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def _gradients(
    steps: Steps, back: _Applied, forth: _Applied, bounds: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of a projection's weight, a and b. `back` is its transpose on the gradient."""
    return [
        steps.tgmm(*back.inputs, *forth.inputs, bounds) if needs[0] else None,
        steps.tgmm(*back.low_rank, *forth.inputs, bounds) if needs[1] else None,
        steps.tgmm(*back.inputs, *forth.low_rank, bounds) if needs[2] else None,
    ]
