"""The experts in Triton. `reference` gives the meanings.

Tokens are gathered as the matmuls load them, the gate and its gradient run in the matmuls'
epilogues, and each token sums its own rows, so there is no float atomic. LoRA's term joins each
matmul's own sum.
"""

import sys
from collections.abc import Sequence
from functools import cached_property
from types import ModuleType

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from shardwise.ops.experts import reference, triton_gate
from shardwise.ops.experts.layer import Projection
from shardwise.ops.experts.routing import Routing, route
from shardwise.ops.quantized import Weight
from shardwise.ops.trial import Inputs
from shardwise.ops.triton import cards, first_use, row_product
from shardwise.ops.triton.arithmetic import load_fp32, store_rounded
from shardwise.ops.triton.group_sum import group_sum
from shardwise.ops.triton.row_product import Epilogue
from shardwise.ops.triton.schedule import Groups
from shardwise.ops.triton.tile import store_tile

_COMBINE_BLOCK = 2048


def forward(
    x: Tensor,
    weights: Tensor,
    gate_up: Projection,
    down: Projection,
    routing: Routing,
    activation: str,
) -> tuple[Tensor, Tensor]:
    groups, width = Groups(routing.bounds, len(routing.slots)), down.weight.shape[2]
    gate_up, down = _ready(gate_up, x.dtype), _ready(down, x.dtype)
    preactivation, hidden = (x.new_empty(groups.rows, n) for n in (2 * width, width))
    row_product.launch(
        _Applied(x, routing.tokens, gate_up, groups).product(parts=2),
        Epilogue(triton_gate.gate_epilogue, (preactivation, hidden), activation),
    )
    outputs = _Applied(hidden, None, down, groups).outputs()
    return _combine(outputs, routing.rows, weights.float().contiguous()), preactivation


def backward(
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
    slots, tokens, rows, bounds = routing
    groups, operands = Groups(bounds, len(slots)), (*gate_up[:3], *down[:3])
    gate_up, down = _ready(gate_up, x.dtype), _ready(down, x.dtype)
    down_back = _Applied(cards.row_major(grad), tokens, down.transposed(), groups)
    product = down_back.product("gate_backward")
    tensors = _gate_tensors(preactivation, weights.take(slots).float(), product.tiles.width)
    row_product.launch(product, Epilogue(triton_gate.gate_backward_epilogue, tensors, activation))
    _, _, hidden, grad_preactivation, shares = tensors

    gate_up_back = _Applied(grad_preactivation, None, gate_up.transposed(), groups)
    grad_x = _combine(gate_up_back.outputs(), rows) if needs[0] else None
    grad_weights = None
    if needs[1]:
        grad_weights = shares.sum(1).take(rows).masked_fill_(rows < 0, 0).to(weights.dtype)
    grads = [
        *_gradients(gate_up_back, _Applied(x, tokens, gate_up, groups), needs[2:5]),
        *_gradients(down_back, _Applied(hidden, None, down, groups), needs[5:]),
    ]
    return [grad_x, grad_weights, *map(_unpadded, grads, operands)]


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return first_use.obstacle(_trial, sys.modules[__name__], reference, device, dtype)


def _trial(kernels: ModuleType, inputs: Inputs) -> dict[str, Tensor | None]:
    sizes, hidden, width, rank = inputs.group_sizes, inputs.depth, inputs.width, 16
    first = [expert for expert, size in enumerate(sizes) for _ in range(size)]
    second = [len(sizes) - 1 if token % 3 == 0 else -1 for token in range(len(first))]
    ids = torch.tensor([first, second], device=inputs.device).T
    x, grad = inputs.normal(2, len(ids), hidden)
    weights, routing = inputs.normal(*ids.shape).float(), route(ids, len(sizes))

    def matrices(outputs: int, terms: int) -> Tensor:
        return inputs.normal(len(sizes), outputs, terms, std=terms**-0.5)

    gate_up, down = (
        Projection(inputs.weight(len(sizes), outputs, terms, std=terms**-0.5))
        for outputs, terms in ((2 * width, hidden), (hidden, width))
    )
    adapted = gate_up._replace(a=matrices(rank, hidden), b=matrices(2 * width, rank), scale=0.5)
    results = {}
    for name, projection in (("experts", gate_up), ("experts with LoRA", adapted)):
        operands = (x, weights, projection, down, routing, "silu")
        needs = [isinstance(each, Tensor) for each in (x, weights, *projection[:3], *down[:3])]
        results[name], preactivation = kernels.forward(*operands)
        for place, gradient in enumerate(kernels.backward(grad, preactivation, *operands, needs)):
            results[f"gradient {place} of {name}"] = gradient
    return results


def _ready(projection: Projection, dtype: torch.dtype) -> Projection:
    """With a weight that the kernels may read, and zeros up to a rank that loads as vectors."""
    weight, a, b, scale = projection
    kernels = sys.modules[__name__]
    weight = first_use.readable(_trial, kernels, reference, weight, dtype, is_oriented=True)
    if a is not None and b is not None and (missing := -a.shape[1] % 16):
        a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
    return Projection(weight, a, b, scale)


def _unpadded(grad: Tensor | None, operand: Weight | None) -> Tensor | None:
    if grad is None or operand is None or grad.shape == operand.shape:
        return grad
    return grad[tuple(map(slice, operand.shape))].clone(memory_format=torch.contiguous_format)


def _gate_tensors(preactivation: Tensor, weights: Tensor, tile_width: int) -> tuple[Tensor, ...]:
    """The two inputs and three outputs of `gate_backward_epilogue`."""
    rows, width = len(preactivation), preactivation.shape[1] // 2
    return (
        preactivation.contiguous(),
        weights.contiguous(),
        preactivation.new_empty(rows, width),
        preactivation.new_empty(rows, 2 * width),
        weights.new_empty(rows, cards.ceil_div(width, tile_width)),
    )


class _Applied:
    """A projection of `matrix[rows]`. Their low-rank form is computed once, if it is needed."""

    def __init__(
        self, matrix: Tensor, rows: Tensor | None, projection: Projection, groups: Groups
    ) -> None:
        self.inputs, self.projection, self.groups = (matrix, rows), projection, groups

    @cached_property
    def low_rank(self) -> Tensor:
        _, a, _, scale = self.projection
        assert a is not None
        return _Applied(*self.inputs, Projection(a), self.groups).outputs().mul_(scale)

    def product(self, role: cards.Role = "gmm", parts: int = 1) -> row_product.Product:
        weight, _, b, _ = self.projection
        low_rank = None if b is None else row_product.LowRank(self.low_rank, b.mT)
        return row_product.prepare(*self.inputs, weight.mT, self.groups, role, parts, low_rank)

    def outputs(self) -> Tensor:
        out = self.inputs[0].new_empty(self.groups.rows, self.projection.weight.shape[1])
        row_product.launch(self.product(), Epilogue(store_tile, (out,)))
        return out


def _gradients(back: _Applied, forth: _Applied, needs: Sequence[bool]) -> list[Tensor | None]:
    """Of a projection's weight, a and b. `back` is its transpose on the gradient."""
    bounds = back.groups.bounds
    return [
        group_sum(*back.inputs, *forth.inputs, bounds) if needs[0] else None,
        group_sum(back.low_rank, None, *forth.inputs, bounds) if needs[1] else None,
        group_sum(*back.inputs, forth.low_rank, None, bounds) if needs[2] else None,
    ]


def _combine(values: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    (tokens, top_k), width = rows.shape, values.shape[1]
    out = values.new_empty(tokens, width)
    block = min(max(16, cards.power_of_two(width)), _COMBINE_BLOCK)
    height = _COMBINE_BLOCK // block
    programs = cards.ceil_div(tokens, height) * cards.ceil_div(width, block)
    launch = cards.bind(_combine_kernel, programs, out.device)
    launch(values, rows, weights, out, tokens, width, TOP_K=top_k, HEIGHT=height, WIDTH=block)
    return out


# fmt: off
@triton.jit(do_not_specialize=("tokens",))
def _combine_kernel(
    values: tl.tensor, rows: tl.tensor, weights: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, width: tl.tensor,
    TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:
    # fmt: on
    token, column = triton_gate.own_block(width, HEIGHT, WIDTH)
    columns = column + tl.arange(0, WIDTH)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + choice, mask=token < tokens, other=-1)
        term = load_fp32(values + row * width + columns, (row >= 0) & (columns < width))
        if weights is not None:
            term *= load_fp32(weights + token * TOP_K + choice, row >= 0)
        total += term
    store_rounded(out + token * width + columns, total, (token < tokens) & (columns < width))
