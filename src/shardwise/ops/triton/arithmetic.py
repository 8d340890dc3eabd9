"""Loads, stores and products that mean the same on a GPU and in Triton's interpreter.

The interpreter holds bf16 as raw integers: its sums and products of them are garbage, and its cast
truncates. So kernels touch 16-bit values only through these functions.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32)
        values = (bits << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest, ties to even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Zero where `mask` is false."""
    return widen(tl.load(pointers, mask=mask, other=0.0))


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask=mask)


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`."""
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the closed form cancels, and a soft cap would magnify what is lost."""
    square = x * x
    series = x + x * square * (square * (square * (-17 / 315) + 2 / 15) - 1 / 3)
    return tl.where(square < 0.05, series, 1 - 2 / (tl.exp(2 * x) + 1))
