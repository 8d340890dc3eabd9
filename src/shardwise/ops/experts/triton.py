"""The experts in Triton. `reference` gives the meanings.

Tokens are gathered as the matmuls load them, the gate and its gradient run in the matmuls'
epilogues, and each token sums its own rows, so there is no float atomic. LoRA adds a term before
the gate, so it takes the same pieces one after another.
"""

import sys
from collections.abc import Sequence
from types import ModuleType

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from shardwise.ops.experts import layer, reference, triton_gate
from shardwise.ops.experts.layer import Projection
from shardwise.ops.experts.routing import Routing, route
from shardwise.ops.experts.steps import Steps
from shardwise.ops.trial import Inputs
from shardwise.ops.triton import cards, first_use, row_product
from shardwise.ops.triton.arithmetic import load_fp32, store_rounded
from shardwise.ops.triton.group_sum import group_sum
from shardwise.ops.triton.row_product import Epilogue
from shardwise.ops.triton.schedule import Groups
from shardwise.ops.triton.tile import store_tile

_GATE_HEIGHT, _GATE_WIDTH = 32, 64
_COMBINE_BLOCK = 2048


def forward(
    x: Tensor,
    weights: Tensor,
    gate_up: Projection,
    down: Projection,
    routing: Routing,
    activation: str,
) -> tuple[Tensor, Tensor]:
    steps = _TritonSteps(routing)
    if gate_up.a is not None or down.a is not None:
        return layer.forward(steps, x, weights, *map(_padded, (gate_up, down)), routing, activation)
    width = down.weight.shape[2]
    preactivation, hidden = (x.new_empty(len(routing.slots), n) for n in (2 * width, width))
    row_product.launch(
        row_product.prepare(x, routing.tokens, gate_up.weight.mT, steps.groups, parts=2),
        Epilogue(triton_gate.gate_epilogue, (preactivation, hidden), activation),
    )
    outputs = steps.gmm(hidden, None, down.weight.mT, routing.bounds)
    return steps.combine(outputs, routing.rows, weights.float().contiguous()), preactivation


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
    steps = _TritonSteps(routing)
    if gate_up.a is not None or down.a is not None:
        layer_inputs = (x, weights, *map(_padded, (gate_up, down)), routing, activation)
        grads = layer.backward(steps, grad, preactivation, *layer_inputs, needs)
        return list(map(_unpadded, grads, (x, weights, *gate_up[:3], *down[:3])))
    slots, tokens, rows, bounds = routing
    grad = cards.row_major(grad)
    product = row_product.prepare(grad, tokens, down.weight, steps.groups, "gate_backward")
    tensors = _gate_tensors(preactivation, weights.reshape(-1)[slots].float(), product.tiles.width)
    row_product.launch(product, Epilogue(triton_gate.gate_backward_epilogue, tensors, activation))
    _, _, hidden, grad_preactivation, shares = tensors

    grad_x = grad_weights = grad_gate_up = grad_down = None
    if needs[0]:
        grad_x = steps.combine(steps.gmm(grad_preactivation, None, gate_up.weight, bounds), rows)
    if needs[1]:
        grad_weights = shares.sum(1)[rows].where(rows >= 0, 0).to(weights.dtype)
    if needs[2]:
        grad_gate_up = group_sum(grad_preactivation, None, x, tokens, bounds)
    if needs[5]:
        grad_down = group_sum(grad, tokens, hidden, None, bounds)
    return [grad_x, grad_weights, grad_gate_up, None, None, grad_down, None, None]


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

    gate_up, down = Projection(matrices(2 * width, hidden)), Projection(matrices(hidden, width))
    adapted = gate_up._replace(a=matrices(rank, hidden), b=matrices(2 * width, rank), scale=0.5)
    results = {}
    for name, projection in (("experts", gate_up), ("experts with LoRA", adapted)):
        operands = (x, weights, projection, down, routing, "silu")
        needs = [tensor is not None for tensor in (x, weights, *projection[:3], *down[:3])]
        results[name], preactivation = kernels.forward(*operands)
        for place, gradient in enumerate(kernels.backward(grad, preactivation, *operands, needs)):
            results[f"gradient {place} of {name}"] = gradient
    return results


def _padded(projection: Projection) -> Projection:
    """With zeros up to a rank whose rows can be loaded as vectors."""
    _, a, b, _ = projection
    if a is None or b is None or not (missing := -a.shape[1] % 16):
        return projection
    return projection._replace(a=F.pad(a, (0, 0, 0, missing)), b=F.pad(b, (0, missing)))


def _unpadded(grad: Tensor | None, operand: Tensor | None) -> Tensor | None:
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


class _TritonSteps(Steps):
    """The steps of one pass, which share its tile schedule."""

    def __init__(self, routing: Routing) -> None:
        self.groups = Groups(routing.bounds, len(routing.slots))

    def gmm(
        self,
        lhs: Tensor,
        lhs_rows: Tensor | None,
        rhs: Tensor,
        bounds: Tensor,
        add_to: Tensor | None = None,
    ) -> Tensor:
        product = row_product.prepare(lhs, lhs_rows, rhs, self.groups)
        out = lhs.new_empty(self.groups.rows, rhs.shape[2]) if add_to is None else add_to
        row_product.launch(product, Epilogue(store_tile, (out,), add_to is not None))
        return out

    def tgmm(
        self,
        lhs: Tensor,
        lhs_rows: Tensor | None,
        rhs: Tensor,
        rhs_rows: Tensor | None,
        bounds: Tensor,
    ) -> Tensor:
        return group_sum(lhs, lhs_rows, rhs, rhs_rows, bounds)

    def gate(self, preactivation: Tensor, bounds: Tensor, activation: str) -> Tensor:
        hidden = preactivation.new_empty(len(preactivation), preactivation.shape[1] // 2)
        _launch_gate(triton_gate.gate_kernel, hidden, preactivation, bounds, activation)
        return hidden

    def gate_backward(
        self, grad: Tensor, preactivation: Tensor, weights: Tensor, bounds: Tensor, activation: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors = _gate_tensors(preactivation, weights, _GATE_WIDTH)
        _launch_gate(triton_gate.gate_backward_kernel, grad, tensors, bounds, activation)
        _, _, hidden, grad_preactivation, shares = tensors
        return hidden, grad_preactivation, shares.sum(1)

    def combine(self, values: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        (tokens, top_k), width = rows.shape, values.shape[1]
        out = values.new_empty(tokens, width)
        block = min(max(16, cards.power_of_two(width)), _COMBINE_BLOCK)
        height = _COMBINE_BLOCK // block
        cards.bind(
            _combine_kernel,
            cards.ceil_div(tokens, height) * cards.ceil_div(width, block),
            out.device,
        )(values, rows, weights, out, tokens, width, TOP_K=top_k, HEIGHT=height, WIDTH=block)
        return out


def _launch_gate(
    kernel: triton.JITFunction,
    matrix: Tensor,
    others: Tensor | tuple[Tensor, ...],
    bounds: Tensor,
    activation: str,
) -> None:
    rows, width = matrix.shape
    cards.bind(
        kernel,
        cards.ceil_div(rows, _GATE_HEIGHT) * cards.ceil_div(width, _GATE_WIDTH),
        matrix.device,
    )(matrix, others, bounds[-1:], width, activation, _GATE_HEIGHT, _GATE_WIDTH)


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
