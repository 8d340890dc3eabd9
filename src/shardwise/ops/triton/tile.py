"""Taking a finished fp32 tile apart, and storing it."""

import triton
import triton.language as tl

from shardwise.ops.triton.arithmetic import load_fp32, store_rounded

# A store passes through shared memory, of which the pipeline leaves 35 KiB on Hopper.
_MOST_BYTES = tl.constexpr(32 * 1024)


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """The left and right half. Each thread holds columns of both, so nothing moves."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


# fmt: off
@triton.jit
def store_tile(
    tile: tl.tensor, row: tl.tensor, is_row: tl.tensor, column: tl.tensor, n: tl.tensor,
    tensors: tl.tuple, ADD: tl.constexpr,
) -> None:
    # fmt: on
    """The plain epilogue: writes the first of `tensors`, with ADD after adding the last."""
    out, addend = tensors[0], tensors[len(tensors) - 1]
    BITS: tl.constexpr = 32 if ADD else out.dtype.element_ty.primitive_bitwidth
    if tile.shape[0] * tile.shape[1] * BITS // 8 > _MOST_BYTES:
        left, right = halves(tile)
        store_tile(left, row, is_row, column, n, tensors, ADD)
        store_tile(right, row, is_row, column + left.shape[1], n, tensors, ADD)
    else:
        columns = column + tl.arange(0, tile.shape[1])
        offsets, inside = row * n + columns, is_row & (columns < n)
        if ADD:
            tile += load_fp32(addend + offsets, inside)
        store_rounded(out + offsets, tile, inside)
