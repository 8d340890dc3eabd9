"""For each group, the sum over its rows of `outer(lhs[row], rhs[row])`: every weight gradient.

A tile costs as much as its group has rows, so dealing tiles in turn would leave programs idle.
Each persistent program takes its next tile from a shared counter instead. One program sums a whole
tile in a fixed order, so results do not depend on who took which.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.ops.triton import cards
from shardwise.ops.triton.arithmetic import add_product
from shardwise.ops.triton.schedule import banded
from shardwise.ops.triton.tile import store_tile


def group_sum(
    lhs: Tensor,
    lhs_gather: Tensor | None,
    rhs: Tensor,
    rhs_gather: Tensor | None,
    bounds: Tensor,
    existing: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """[m, k] and [m, n] -> [g, k, n], plus `existing`. Either side's rows may be gathered."""
    lhs, rhs = cards.row_major(lhs), cards.row_major(rhs)
    groups, k, n = len(bounds) - 1, lhs.shape[1], rhs.shape[1]
    out = lhs.new_empty(groups, k, n, dtype=out_dtype)
    aligned = cards.is_aligned(lhs) and cards.is_aligned(rhs)
    tiles = cards.tiles_for("tgmm", lhs.dtype, lhs.device, aligned)
    tiles = cards.fitted(tiles, height=k, width=n)
    count = groups * cards.ceil_div(k, tiles.height) * cards.ceil_div(n, tiles.width)
    tensors = (out,) if existing is None else (out, existing.contiguous())
    taken = bounds.new_zeros(1, dtype=torch.int32)
    cards.bind(_group_sum_kernel, cards.programs_for(tiles, lhs.device, count), lhs.device)(
        *(lhs, lhs.stride(0), lhs_gather, rhs, rhs.stride(0), rhs_gather),
        *(tensors, bounds, taken, count, k, n),
        PRECISION=cards.precision(lhs.dtype),
        HEIGHT=tiles.height,
        WIDTH=tiles.width,
        DEPTH=tiles.depth,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return out


@triton.jit
def _sources(gather: tl.tensor, start: tl.tensor, term: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The operand's rows for these terms of a group's sum."""
    row = start + term
    if gather is not None:
        row = tl.load(gather + row, mask=term < size, other=0)
    return row


# fmt: off
@triton.jit(do_not_specialize=("count",))
def _group_sum_kernel(
    lhs: tl.tensor, lhs_m: tl.tensor, lhs_gather: tl.tensor,
    rhs: tl.tensor, rhs_m: tl.tensor, rhs_gather: tl.tensor,
    tensors: tl.tuple, bounds: tl.tensor, taken: tl.tensor,
    count: tl.tensor, k: tl.tensor, n: tl.tensor,
    PRECISION: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:
    # fmt: on
    down, across = tl.cdiv(k, HEIGHT), tl.cdiv(n, WIDTH)
    terms = tl.arange(0, DEPTH)
    index = tl.program_id(0)
    while index < count:
        group = index // (down * across)
        y, x = banded(index % (down * across), down, across)
        ys, xs = y * HEIGHT + tl.arange(0, HEIGHT), x * WIDTH + tl.arange(0, WIDTH)
        start = tl.load(bounds + group)
        size = (tl.load(bounds + group + 1) - start).to(tl.int32)

        # Row numbers are fetched a step ahead. Fetched in the same step, they would take up half
        # of the pipeline's stages.
        lhs_rows = _sources(lhs_gather, start, terms, size)
        rhs_rows = _sources(rhs_gather, start, terms, size)
        tile = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for step in range(tl.cdiv(size, DEPTH)):
            term = step * DEPTH + terms
            if lhs_gather is None:
                lhs_rows = start + term
            if rhs_gather is None:
                rhs_rows = start + term
            # Both sides are masked, as zero times another group's NaN is not zero.
            a_inside = (ys[:, None] < k) & (term[None, :] < size)
            b_inside = (term[:, None] < size) & (xs[None, :] < n)
            a = tl.load(lhs + lhs_rows[None, :] * lhs_m + ys[:, None], a_inside, other=0.0)
            b = tl.load(rhs + rhs_rows[:, None] * rhs_m + xs[None, :], b_inside, other=0.0)
            lhs_rows = _sources(lhs_gather, start, term + DEPTH, size)
            rhs_rows = _sources(rhs_gather, start, term + DEPTH, size)
            tile = add_product(tile, a, b, PRECISION)

        row = group.to(tl.int64) * k + ys[:, None]
        store_tile(tile, row, ys[:, None] < k, x * WIDTH, n, tensors, len(tensors) > 1)
        index = tl.num_programs(0) + tl.atomic_add(taken, 1, sem="relaxed")
