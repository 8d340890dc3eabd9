"""Tiles of a quantized weight, decoded between their load and the product.

`quantized/encodings.py` defines the arithmetic. Here a tile lies as it is stored, with blocks along
its rows, and each row is cut into runs: aligned stretches of elements that share a scale.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from shardwise.ops.quantized import QuantizedWeight
from shardwise.ops.triton.arithmetic import INTERPRETED, narrow, widen

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@dataclass(frozen=True)
class Format:
    """What a kernel is compiled for. `bits` and `block` are the encoding's."""

    patterns: tuple[int, ...]
    """The bits of its values in fp32. As a float constant, -0.0 would lose its sign."""
    bits: int
    block: int
    dtype: tl.dtype
    run: int
    is_ragged: bool
    """A run may hold padding."""


def format_of(weight: QuantizedWeight, span: int, parts: int) -> Format:
    """For tiles that take `span` elements of a stored row from each of its `parts`."""
    encoding, length = weight.encoding, weight.columns // parts
    run = math.gcd(encoding.block, span, length if parts > 1 else 0)
    patterns = tuple(np.array(encoding.values or (), np.float32).view(np.int32).tolist())
    dtype = _DTYPES[weight.dtype]
    return Format(patterns, encoding.bits, encoding.block, dtype, run, bool(length % run))


def loadable(weight: QuantizedWeight) -> QuantizedWeight:
    """With adjacent scales, and each row's codes in 16-byte vectors. Only views are copied."""
    codes, scales = weight.codes, weight.scales
    *strides, block_stride, byte_stride = codes.stride()
    is_dense = (block_stride, byte_stride) == (codes.shape[-1], 1)
    if not is_dense or any(n % 16 for n in (*strides, codes.data_ptr())):
        weight = replace(weight, codes=codes.clone(memory_format=torch.contiguous_format))
    return weight if scales.stride(-1) == 1 else replace(weight, scales=scales.contiguous())


@triton.constexpr_function
def _has_ptx(major: int = 8, minor: int = 0) -> bool:
    """Whether the target is an NVIDIA card of at least this compute capability."""
    return not INTERPRETED.value and cuda_capability_geq(major, minor)


@triton.constexpr_function
def _pattern(form: Format, code: int) -> int:
    return form.patterns[code]


@triton.jit
def value_table(FORMAT: tl.constexpr) -> tl.tensor:
    """The 16 values. On NVIDIA's cards it is one register, in which lane i holds value i % 16."""
    if _has_ptx():
        code = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1) & 15
    else:
        code = tl.arange(0, 16)
    table = code
    for each in tl.static_range(16 if FORMAT.bits == 4 else 0):
        table = tl.where(code == each, _pattern(FORMAT, each), table)
    return table.to(tl.float32, bitcast=True)


# fmt: off
@triton.jit
def load_tile(
    codes: tl.tensor, scales: tl.tensor, is_row: tl.tensor, index: tl.tensor, length: tl.tensor,
    table: tl.tensor,
    SPAN: tl.constexpr, PARTS: tl.constexpr, DTYPE: tl.constexpr, FORMAT: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """The `index`-th SPAN elements of each part of some stored rows, side by side, in DTYPE.

    `codes` and `scales` point to the rows' starts, and a part has `length` elements. What lies
    outside the weight comes out as zero.
    """
    RUN: tl.constexpr = FORMAT.run
    ROWS: tl.constexpr = codes.shape[0]
    WIDTH: tl.constexpr = SPAN * PARTS
    runs = tl.cdiv(length, RUN)
    run, inside = _places(is_row, index, runs, SPAN // RUN, PARTS)
    factors = _load_scales(scales[:, None] + run // (FORMAT.block // RUN), inside)

    IN_BYTE: tl.constexpr = 8 // FORMAT.bits if RUN > 1 else 1
    place, inside = _places(is_row, index, runs * (RUN // IN_BYTE), SPAN // IN_BYTE, PARTS)
    if FORMAT.bits == 8:
        values = _e4m3(tl.load(codes[:, None] + place, inside, other=0))
    elif IN_BYTE == 2:
        pairs = tl.load(codes[:, None] + place, inside, other=0).to(tl.int32)
        values = _look_up(tl.interleave(pairs, pairs >> 4), table)
    else:  # The second part starts in the middle of a byte.
        pairs = tl.load(codes[:, None] + place // 2, inside, other=0).to(tl.int32)
        values = _look_up(pairs >> place % 2 * 4, table)

    values = (values.reshape(ROWS, WIDTH // RUN, RUN) * factors[:, :, None]).reshape(ROWS, WIDTH)
    if FORMAT.is_ragged:
        values = tl.where(index * SPAN + tl.arange(0, WIDTH)[None, :] % SPAN < length, values, 0.0)
    values = narrow(values, FORMAT.dtype)
    if FORMAT.dtype != DTYPE:
        values = narrow(widen(values), DTYPE)
    return _opaque(values)


@triton.jit
def _places(
    is_row: tl.tensor, index: tl.tensor, size: tl.tensor, SPAN: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """A row of a tile's places in parts of `size`, and the tile's mask, in any one unit."""
    xs = tl.arange(0, SPAN * PARTS)[None, :]
    in_part = index * SPAN + xs % SPAN
    return in_part + xs // SPAN * size, is_row[:, None] & (in_part < size)


@triton.jit
def _load_scales(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In fp32, and zero where `mask` is false."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if tl.float32 == DTYPE:
        scales = tl.load(pointers, mask, other=0.0)
    else:
        # Only loads of 4 bytes or more are pipelined, so this takes the aligned word around each
        # scale. Such a word cannot cross into another page.
        address = pointers.to(tl.int64)
        words = tl.load((address & -4).to(tl.pointer_type(tl.int32)), mask, other=0)
        bits = words >> (address.to(tl.int32) & 3) * 8
        if tl.uint8 == DTYPE:
            bits = tl.maximum((bits & 255) << 23, 1 << 22)  # The smallest is subnormal.
            scales = tl.where(mask, bits.to(tl.float32, bitcast=True), 0.0)
        else:
            scales = widen(bits.to(tl.int16).to(DTYPE, bitcast=True))
    return scales


@triton.jit
def _look_up(codes: tl.tensor, table: tl.tensor) -> tl.tensor:
    """Only the low four bits of each code count."""
    if _has_ptx():
        # A shuffle reads the low five bits, and both halves of the warp hold the table.
        SHUFFLE: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        values = tl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [table, codes], tl.float32, False, 1)
    else:
        values = tl.gather(table, tl.ravel(codes & 15), 0).reshape(codes.shape)
    return values


@triton.jit
def _e4m3(codes: tl.tensor) -> tl.tensor:
    if _has_ptx(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # Moved into an fp32's fields, subnormals stay subnormal, and only the bias differs.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x780FFFFF
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
        values = tl.where(tl.abs(values) == 480, float("nan"), values)
    return values


@triton.jit
def _opaque(tile: tl.tensor) -> tl.tensor:
    """Hides from the compiler that the tile was loaded as bytes.

    It would lay both operands out for bytes, which rules out `ldmatrix`, and have several warps
    decode the same codes.
    """
    if _has_ptx():
        PACK: tl.constexpr = 32 // tile.dtype.primitive_bitwidth
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, PACK)
    return tile
