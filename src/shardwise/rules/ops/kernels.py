"""Shardwise's own ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.ops import dense, fused
from shardwise.ops.attention import attention
from shardwise.ops.experts import experts
from shardwise.ops.gmm import gmm, gmm_backward, tgmm
from shardwise.ops.quantized import Encoding, QuantizedWeight
from shardwise.ops.softmax import scaled_softmax
from shardwise.ops.softmax.api import window_bounds
from shardwise.rules.declaration import REPLICATED, Declaration, Site
from shardwise.rules.factors import Dims, Factor, broadcast_to, free, whole, whole_along
from shardwise.rules.ops import lookup, products
from shardwise.rules.registry import Op, declares


@declares(dense.linear)
def _linear(
    op: Op, x: Tensor, weight: Tensor, bias: Tensor | None = None, **_: Any
) -> Declaration | None:
    return products.linear(op, x, weight, bias)


@declares(dense.quantized_linear)
def _quantized_linear(
    op: Op, x: Tensor, codes: Tensor, scales: Tensor, encoding: Encoding
) -> Declaration:
    block, rows, n = encoding.block, free(x.shape[:-1]), Factor(len(codes))
    is_ragged = x.shape[-1] != codes.shape[1] * block
    blocks = Factor(codes.shape[1], whole=is_ragged, reduce="sum")
    k = Factor(x.shape[-1], whole=True) if is_ragged else (blocks, Factor(block, whole=True))
    operands: dict[Tensor, Dims] = {
        x: [*rows, k],
        codes: [n, blocks, *whole(codes.shape[2:])],
        scales: [n, blocks],
    }
    return Declaration(operands, [[*rows, n]], linear=[[x]])


class _Groups:
    """The rows and the groups of a grouped product, either of which may be split."""

    def __init__(
        self, rows: int, count: int, sizes: Tensor, offset: Any, *, whole: bool = False
    ) -> None:
        self.rows = Factor(rows, reduce="sum")
        # Where the count is wrong, the op itself must see it and raise.
        wrong = offset is None and sizes.shape != (count,)
        self.groups = Factor(count, whole=whole or wrong, reduce="sum")
        self.sizes, self.offset = sizes, offset

    def local_sizes(self, here: Site) -> Tensor:
        """How many of this rank's rows fall in each group."""
        sizes: Tensor = here(self.sizes)
        if not here.is_split(self.rows):
            return sizes
        bounds = torch.cat([sizes.new_zeros(1), sizes]).cumsum(0)
        # Sizes that add up to too many rows still do, and negative ones stay negative.
        own = (bounds - self.rows.size).clamp(min=0)
        for span in here.spans(self.rows):
            own = own + bounds.clamp(span.start, span.stop)
        return torch.where(sizes < 0, sizes, own.diff())

    def runs(self, here: Site) -> list[tuple[slice, Any]]:
        """Each run of consecutive groups on this rank: its local slice and its `group_offset`."""
        offset = here(self.offset)
        if not here.is_split(self.groups):
            return [(slice(0, self.groups.size), offset)]
        runs, start = [], 0
        for span in here.spans(self.groups) or [range(0)]:
            runs.append(
                (slice(start, start + len(span)), span.start + (0 if offset is None else offset))
            )
            start += len(span)
        return runs


def _weights(groups: Factor, k: Factor, n: Factor, transposed: bool) -> Dims:
    return [groups, n, k] if transposed else [groups, k, n]


def _run(x: Tensor | None, run: slice) -> Any:
    """Not sliced if it is all of `x`, because the backward pass of a slice copies."""
    return x if x is None or run == slice(0, len(x)) else x[run]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _is_whole(*weights: object) -> bool:
    """A quantized weight is no operand that could be moved or cut. Every rank has all of it."""
    return any(isinstance(weight, QuantizedWeight) for weight in weights)


@declares(gmm)
def _gmm(
    op: Op,
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    *,
    transpose_rhs: bool = False,
    group_offset: Any = None,
    existing_out: Tensor | None = None,
    **options: Any,
) -> Declaration:
    if (lhs.ndim, rhs.ndim, group_sizes.ndim) != (2, 3, 1):
        return REPLICATED
    # A rank would take the rows of other ranks' groups from `existing_out`.
    keeps_groups = existing_out is not None or _is_whole(rhs)
    split = _Groups(len(lhs), len(rhs), group_sizes, group_offset, whole=keeps_groups)
    k = Factor(lhs.shape[1], whole=_is_whole(rhs), reduce="sum")
    n = Factor(rhs.shape[1 if transpose_rhs else 2], whole=_is_whole(rhs))

    def multiply(here: Site) -> Tensor:
        sizes = split.local_sizes(here)
        fixed = {"transpose_rhs": transpose_rhs, "existing_out": here(existing_out), **options}
        first, *others = (
            gmm(here(lhs), _run(here(rhs), run), sizes, group_offset=offset, **fixed)
            for run, offset in split.runs(here)
        )
        return sum(others, first)

    operands = {
        lhs: [split.rows, k],
        rhs: _weights(split.groups, k, n, transpose_rhs),
        existing_out: [split.rows, n],
    }
    return Declaration(
        operands, [[split.rows, n]], [[lhs], [rhs]], addends=[existing_out], local=multiply
    )


@declares(tgmm)
def _tgmm(
    op: Op,
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    *,
    group_offset: Any = None,
    num_actual_groups: int | None = None,
    existing_out: Tensor | None = None,
    **options: Any,
) -> Declaration:
    if (lhs.ndim, rhs.ndim, group_sizes.ndim) != (2, 2, 1):
        return REPLICATED
    count = len(group_sizes) if num_actual_groups is None else num_actual_groups
    split = _Groups(len(rhs), count, group_sizes, group_offset)
    k, n = Factor(len(lhs)), Factor(rhs.shape[1])
    output = [split.groups, k, n]

    def multiply(here: Site) -> Tensor:
        sizes = split.local_sizes(here)
        if num_actual_groups is None and group_offset is not None:
            sizes = torch.nn.functional.pad(sizes, (0, count))  # groups past the end are empty
        operands = here(lhs), here(rhs), sizes
        parts = [
            tgmm(
                *operands,
                group_offset=offset,
                num_actual_groups=run.stop - run.start,
                existing_out=_run(here(existing_out), run),
                **options,
            )
            for run, offset in split.runs(here)
        ]
        return _joined(parts)

    operands = {lhs: [k, split.rows], rhs: [split.rows, n], existing_out: output}
    return Declaration(operands, [output], [[lhs], [rhs]], addends=[existing_out], local=multiply)


@declares(gmm_backward)
def _gmm_backward(
    op: Op,
    grad: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    *,
    transpose_rhs: bool = False,
    group_offset: Any = None,
    **options: Any,
) -> Declaration:
    if (grad.ndim, lhs.ndim, rhs.ndim, group_sizes.ndim) != (2, 2, 3, 1):
        return REPLICATED
    split = _Groups(len(lhs), len(rhs), group_sizes, group_offset)
    k, n = Factor(lhs.shape[1]), Factor(grad.shape[1], reduce="sum")
    inputs = {lhs: [split.rows, k], rhs: _weights(split.groups, k, n, transpose_rhs)}

    def multiply(here: Site) -> tuple[Tensor, Tensor]:
        sizes, fixed = split.local_sizes(here), {"transpose_rhs": transpose_rhs, **options}
        results = [
            op(here(grad), here(lhs), _run(here(rhs), run), sizes, group_offset=offset, **fixed)
            for run, offset in split.runs(here)
        ]
        (first, *others), by_group = zip(*results, strict=True)
        return sum(others, first), _joined(by_group)

    operands = {grad: [split.rows, n], **inputs}
    return Declaration(operands, list(inputs.values()), linear=[[grad]], local=multiply)


@declares(experts)
def _experts(
    op: Op,
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    **options: Any,
) -> Declaration:
    if (x.ndim, expert_ids.ndim, down.ndim) != (2, 2, 3):
        return REPLICATED
    tokens, (hidden, halves) = Factor(len(x)), whole([x.shape[1], 2])
    slots = Factor(expert_ids.shape[1], whole=not expert_ids.shape[1], reduce="sum")
    count, width = (
        Factor(size, whole=not size or _is_whole(gate_up, down), reduce="sum")
        for size in (len(down), down.shape[2])
    )

    def run_own_experts(here: Site) -> Tensor:
        ids = here(expert_ids)
        if here.is_split(count):
            ids = lookup.positions(ids, here.spans(count))
        return experts(here(x), ids, here(expert_weights), here(gate_up), here(down), **options)

    operands: dict[Tensor, Dims] = {
        x: [tokens, hidden],
        expert_ids: [tokens, slots],
        expert_weights: [tokens, slots],
        gate_up: [count, (halves, width), hidden],
        down: [count, hidden, width],
    }
    linear = [[expert_weights], [down]]
    return Declaration(operands, [[tokens, hidden]], linear, local=run_own_experts)


@declares(scaled_softmax)
def _scaled_softmax(
    op: Op,
    x: Tensor,
    mask: Tensor | None = None,
    scale: float = 1.0,
    *,
    causal: bool = False,
    window: Sequence[int] | None = None,
    sink: Tensor | None = None,
    **options: Any,
) -> Declaration:
    dims = whole_along(x.shape, [-1])
    operands: dict[Any, Dims] = {x: dims, sink: dims[-3:-2]}
    if mask is not None:
        operands[mask] = broadcast_to(mask.shape, dims)
    left, right = window_bounds(window)
    right = 0 if causal else right

    def softmax_of_own_queries(here: Site) -> Tensor:
        if x.ndim < 2 or max(left, right) < 0 or not here.is_split(dims[-2]):
            return here.call()
        scores, given = here(x), here(mask)
        diagonal = lookup.indices(here.spans(dims[-2]), scores.device) + x.shape[-1] - x.shape[-2]
        ahead = torch.arange(x.shape[-1], device=scores.device) - diagonal[:, None]
        hidden = (ahead > right) & (right >= 0) | (ahead < -left) & (left >= 0)
        if given is not None and given.is_floating_point():
            hidden = torch.where(hidden, -torch.inf, given)
        elif given is not None:
            hidden = hidden | given.bool()
        return scaled_softmax(scores, hidden, scale, sink=here(sink), **options)

    return Declaration(operands, [dims], local=softmax_of_own_queries)


@declares(attention)
def attention_rule(
    op: Op, q: Tensor, k: Tensor, v: Tensor, lengths: Any, *, sink: Tensor | None = None, **_: Any
) -> Declaration:
    if (q.ndim, k.ndim, v.ndim) != (3, 3, 3) or not (q.shape[1] and k.shape[1]):
        return REPLICATED
    tokens, size, value_size = whole([len(q), q.shape[2], v.shape[2]])
    groups = Factor(k.shape[1])
    heads = (groups, Factor(q.shape[1] // groups.size))
    operands: dict[Any, Dims] = {
        q: [tokens, heads, size],
        k: [tokens, groups, size],
        v: [tokens, groups, value_size],
        sink: [heads],
    }
    return Declaration(operands, [[tokens, heads, value_size]])


@declares(fused.rms_norm)
def _rms_norm(op: Op, x: Tensor, weight: Tensor, eps: float, offset: float) -> Declaration:
    dims = whole_along(x.shape, [-1])
    return Declaration({x: dims}, [dims])


@declares(fused.rotary)
def _rotary(op: Op, x: Tensor, cos: Tensor, sin: Tensor) -> Declaration:
    rows, _heads, tokens, _size = dims = whole_along(x.shape, [-1])
    table = broadcast_to(cos.shape, [rows, tokens, *whole(cos.shape[2:])])
    return Declaration({x: dims, cos: table, sin: table}, [dims], linear=[[x]])


@declares(fused.gated)
def _gated(op: Op, gates: Tensor, ups: Tensor, activation: str) -> Declaration:
    dims = free(gates.shape)
    return Declaration({gates: dims, ups: dims}, [dims], linear=[[ups]])
