"""Each group's rows times the group's matrix: the kernel behind `gmm` and four expert products.

Persistent programs walk the schedule. Rows may be gathered as they are loaded, and a quantized
matrix is decoded. What becomes of a finished fp32 tile is up to an epilogue, a Triton function of

    (tile, row, is_row, column, n, tensors, OPTION)

`row` is a column of the tile's row numbers, of which only those with `is_row` may be touched, and
`column` is the number of its first column, out of `n`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shardwise.ops.quantized import QuantizedWeight, Weight
from shardwise.ops.triton import cards, decode
from shardwise.ops.triton.arithmetic import add_product
from shardwise.ops.triton.schedule import Groups, banded, locate


class Epilogue(NamedTuple):
    function: triton.JITFunction
    tensors: tuple[Tensor, ...]
    """Contiguous."""
    option: str | bool = False
    covers_rest: bool = False
    """Rows in no group get tiles too, of zeros."""


class LowRank(NamedTuple):
    """A second product, [m, r] times [g, r, n], that starts each tile's sum. 16 divides r."""

    lhs: Tensor
    """Contiguous."""
    rhs: Tensor


class Product(NamedTuple):
    """`lhs[gather]` [m, k], or `lhs` itself, times `rhs` [g, k, n], ready to launch."""

    lhs: Tensor
    gather: Tensor | None
    rhs: Weight
    groups: Groups
    tiles: cards.Tiles
    parts: int
    """With 2, a tile's halves are the same columns of the product's halves, each `n` wide."""
    low_rank: LowRank | None


def prepare(
    lhs: Tensor,
    gather: Tensor | None,
    rhs: Weight,
    groups: Groups,
    role: cards.Role = "gmm",
    parts: int = 1,
    low_rank: LowRank | None = None,
) -> Product:
    lhs = cards.row_major(lhs)
    aligned = cards.is_aligned(lhs) and rhs.shape[2] // parts % 16 == 0
    if isinstance(rhs, QuantizedWeight):
        rhs = decode.loadable(rhs)
    else:
        rhs = rhs if _is_k_major(rhs) else cards.row_major(rhs)
        aligned = aligned and cards.is_aligned(rhs, 1 if _is_k_major(rhs) else 2)
    tiles = cards.tiles_for(role, lhs.dtype, lhs.device, aligned, isinstance(rhs, QuantizedWeight))
    if role == "gmm" and parts == 1:
        tiles = cards.fitted(tiles, width=rhs.shape[2])
    return Product(lhs, gather, rhs, groups, tiles, parts, low_rank)


def launch(product: Product, epilogue: Epilogue) -> None:
    lhs, gather, rhs, groups, tiles, parts, low_rank = product
    k, n = rhs.shape[1], rhs.shape[2] // parts
    schedule = groups.schedule(tiles.height)
    rhs_source = _rhs_source(product)
    most_tiles = len(schedule.table) * cards.ceil_div(n, tiles.width // parts)
    cards.bind(_row_product_kernel, cards.programs_for(tiles, lhs.device, most_tiles), lhs.device)(
        *(_lhs_source(product), lhs.stride(0), gather),
        *(rhs_source, *_rhs_layout(rhs)),
        *((*low_rank, *low_rank.rhs.stride()) if low_rank else [None] * 5),
        *(groups.bounds, *schedule, len(rhs), groups.rows, k, n, epilogue.tensors),
        EPILOGUE=epilogue.function,
        OPTION=epilogue.option,
        COVERS_REST=epilogue.covers_rest,
        PARTS=parts,
        RANK=low_rank.lhs.shape[1] if low_rank else 0,
        K_MAJOR=_is_k_major(rhs),
        FORMAT=_format(product),
        PRECISION=cards.precision(lhs.dtype),
        HEIGHT=tiles.height,
        WIDTH=tiles.width,
        DEPTH=tiles.depth,
        # In a flattened loop, Triton 3.6 forgets that a row of pointers is contiguous.
        FLATTEN=tiles.flatten and isinstance(rhs_source, TensorDescriptor) and not low_rank,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


def _is_k_major(rhs: Weight) -> bool:
    if isinstance(rhs, QuantizedWeight):
        return rhs.is_transposed
    return rhs.stride(1) == 1 and rhs.stride(2) != 1


def _rhs_layout(rhs: Weight) -> tuple[Tensor | int | None, ...]:
    """The strides along g, k and n; then the scales, with their strides along g and stored rows."""
    if isinstance(rhs, Tensor):
        return *rhs.stride(), None, None, None
    group, row = rhs.codes.stride()[:2]
    strides = (group, 1, row) if rhs.is_transposed else (group, row, 1)
    return *strides, rhs.scales, *rhs.scales.stride()[:2]


def _format(product: Product) -> decode.Format | None:
    rhs, tiles, parts = product.rhs, product.tiles, product.parts
    if isinstance(rhs, Tensor):
        return None
    if rhs.is_transposed:
        return decode.format_of(rhs, tiles.depth, 1)
    return decode.format_of(rhs, tiles.width // parts, parts)


def _lhs_source(product: Product) -> Tensor | TensorDescriptor:
    """A descriptor reads on into the next group's rows, which reach only rows that are dropped."""
    lhs, tiles = product.lhs, product.tiles
    if tiles.tma and product.gather is None and len(lhs) < torch.iinfo(torch.int32).max:
        return TensorDescriptor.from_tensor(lhs, [tiles.height, tiles.depth])
    return lhs


def _rhs_source(product: Product) -> Tensor | TensorDescriptor:
    rhs, tiles, parts = product.rhs, product.tiles, product.parts
    if isinstance(rhs, QuantizedWeight):
        return rhs.codes
    if tiles.tma and _is_k_major(rhs):
        block = [1, parts, tiles.width // parts, tiles.depth]
        return TensorDescriptor.from_tensor(rhs.mT.unflatten(1, (parts, -1)), block)
    if tiles.tma and parts == 1:
        return TensorDescriptor.from_tensor(rhs, [1, tiles.depth, tiles.width])
    return rhs


# fmt: off
@triton.jit(do_not_specialize=("groups", "rows", "scales_g", "scales_row"))
def _row_product_kernel(
    lhs: tl.tensor, lhs_m: tl.tensor, gather: tl.tensor,
    rhs: tl.tensor, rhs_g: tl.tensor, rhs_k: tl.tensor, rhs_n: tl.tensor,
    scales: tl.tensor, scales_g: tl.tensor, scales_row: tl.tensor,
    low: tl.tensor, high: tl.tensor, high_g: tl.tensor, high_r: tl.tensor, high_n: tl.tensor,
    bounds: tl.tensor, table: tl.tensor, tile_count: tl.tensor,
    groups: tl.tensor, rows: tl.tensor, k: tl.tensor, n: tl.tensor, tensors: tl.tuple,
    EPILOGUE: tl.constexpr, OPTION: tl.constexpr, COVERS_REST: tl.constexpr, PARTS: tl.constexpr,
    RANK: tl.constexpr, K_MAJOR: tl.constexpr, FORMAT: tl.constexpr, PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, FLATTEN: tl.constexpr,
) -> None:
    # fmt: on
    SPAN: tl.constexpr = WIDTH // PARTS
    program, programs = tl.program_id(0), tl.num_programs(0)
    down, across = tl.load(tile_count).to(tl.int32), tl.cdiv(n, SPAN)
    ys, xs, terms = tl.arange(0, HEIGHT), tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    if FORMAT is not None:
        values = decode.value_table(FORMAT)

    # What is hoisted out of this loop takes registers that the accumulator needs.
    count = down * across
    for index in tl.range(program, count, programs, flatten=FLATTEN, disable_licm=not FLATTEN):
        y, x = banded(index, down, across)
        group, start, height = locate(y, table)
        column = x * SPAN

        # A short tile repeats its last row, which saves a mask.
        own_rows, in_part = start + tl.minimum(ys, height - 1), column + xs % SPAN
        rhs_columns = (in_part + xs // SPAN * n).to(tl.int64)[None, :]

        tile = tl.zeros((HEIGHT, WIDTH), tl.float32)
        if RANK:
            highs = high + group.to(tl.int64) * high_g + rhs_columns * high_n
            for first in tl.range(0, RANK, 16, num_stages=1):
                ranks = first + tl.arange(0, 16)
                thin = tl.load(low + own_rows[:, None] * RANK + ranks[None, :])
                wide = tl.load(highs + ranks[:, None] * high_r, in_part[None, :] < n, other=0.0)
                tile = add_product(tile, thin, wide, PRECISION)

        if isinstance(lhs, tl.tensor):
            source = own_rows
            if gather is not None:
                source = tl.load(gather + source)
            lhs_rows = lhs + source[:, None] * lhs_m
        if FORMAT is not None:
            codes = rhs + group.to(tl.int64) * rhs_g
            factors = scales + group.to(tl.int64) * scales_g
            stored = (in_part + xs // SPAN * n).to(tl.int64)
        elif isinstance(rhs, tl.tensor):
            rhs_starts = rhs + group.to(tl.int64) * rhs_g + rhs_columns * rhs_n
        for step in range(tl.cdiv(k, DEPTH)):
            term = step * DEPTH + terms
            if isinstance(lhs, tl.tensor):
                a = tl.load(lhs_rows + term[None, :], mask=term[None, :] < k, other=0.0)
            else:
                a = lhs.load([start.to(tl.int32), step * DEPTH])
            if FORMAT is not None and K_MAJOR:
                b = decode.load_tile(
                    codes + stored * rhs_n, factors + stored * scales_row, in_part < n,
                    step, k, values, DEPTH, 1, a.dtype, FORMAT,
                ).T
            elif FORMAT is not None:
                b = decode.load_tile(
                    codes + term.to(tl.int64) * rhs_k, factors + term.to(tl.int64) * scales_row,
                    term < k, x, n, values, SPAN, PARTS, a.dtype, FORMAT,
                )
            elif isinstance(rhs, tl.tensor):
                inside = (term[:, None] < k) & (in_part[None, :] < n)
                b = tl.load(rhs_starts + term.to(tl.int64)[:, None] * rhs_k, inside, other=0.0)
            elif K_MAJOR:
                b = rhs.load([group, 0, column, step * DEPTH]).reshape(WIDTH, DEPTH).T
            else:
                b = rhs.load([group, step * DEPTH, column]).reshape(DEPTH, WIDTH)
            tile = add_product(tile, a, b, PRECISION)
        EPILOGUE(tile, start + ys[:, None], ys[:, None] < height, column, n, tensors, OPTION)

    if COVERS_REST:
        before = tl.load(bounds)
        grouped = tl.load(bounds + groups) - before
        rest = rows - grouped
        for other in range(program, tl.cdiv(rest, HEIGHT) * across, programs):
            place = other // across * HEIGHT + ys.to(tl.int64)[:, None]
            row = tl.where(place < before, place, place + grouped)
            zeros = tl.zeros((HEIGHT, WIDTH), tl.float32)
            EPILOGUE(zeros, row, place < rest, other % across * SPAN, n, tensors, OPTION)
