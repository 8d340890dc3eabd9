"""The encodings, and their arithmetic in plain PyTorch, which defines what the kernels compute.

A row is cut into blocks, each with one scale. An element is its code's value times that scale, in
fp32. `codes` is uint8 [..., blocks, bytes a block], and `scales` is [..., blocks]. A byte of 4-bit
codes has the earlier one in its low half. A row's last block is padded.

A run encodes its base model again when it resumes, so `encode` must never give other codes.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

EXPONENT = torch.uint8
"""As a scale's dtype: the byte e stands for 2 ** (e - 127)."""
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, EXPONENT)
LEAST_BLOCK = 32
"""The CPU kernels decode up to this many elements with one scale."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E4M3 = torch.float8_e4m3fn
# fmt: off
_NORMAL_QUANTILES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)
# fmt: on


@dataclass(frozen=True)
class Encoding:
    """A checkpoint may bring another block or dtype of scale than `ENCODINGS` has."""

    name: str
    values: tuple[float, ...] | None
    """Of the 16 codes of 4 bits. None if a code is a byte that holds an E4M3 float."""
    block: int
    """In elements."""
    scale_dtype: torch.dtype
    reach: float
    """The value that `encode` scales a block's largest magnitude to.

    If it is negative, scales are signed, so that the largest element takes the lowest code.
    """
    precision: torch.dtype = torch.float32
    """What the library that wrote a checkpoint rounds its decoded weights to."""

    @property
    def bits(self) -> int:
        return 4 if self.values else 8

    @property
    def block_bytes(self) -> int:
        return self.block * self.bits // 8

    @property
    def bytes_per_element(self) -> float:
        return (self.block_bytes + self.scale_dtype.itemsize) / self.block

    @property
    def suits_kernels(self) -> bool:
        is_power = not self.block & (self.block - 1)
        return is_power and self.block >= LEAST_BLOCK and self.scale_dtype in SCALE_DTYPES

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block)


ENCODINGS = {
    each.name: each
    for each in (
        Encoding("nf4", _NORMAL_QUANTILES, 64, torch.float32, reach=1.0),
        Encoding("mxfp4", (*_E2M1, *(-value for value in _E2M1)), 32, EXPONENT, reach=6.0),
        Encoding("int4", tuple(map(float, range(-8, 8))), 32, torch.bfloat16, reach=-8.0),
        Encoding("fp8", None, 128, torch.float32, reach=448.0),
    )
}


def decode(encoding: Encoding, codes: Tensor, scales: Tensor) -> Tensor:
    """[..., blocks * block], in fp32."""
    if encoding.values is None:
        values = codes.view(_E4M3).float()
    else:
        values = F.embedding(codes.int(), _pairs(encoding.values, codes.device)).flatten(-2)
    return values.mul_(scale_values(scales).unsqueeze(-1)).flatten(-2)


def scale_values(scales: Tensor) -> Tensor:
    """In fp32."""
    if scales.dtype != EXPONENT:
        return scales.float()
    # The smallest is subnormal.
    return (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def scales_for(encoding: Encoding, weight: Tensor) -> Tensor:
    blocks = _in_blocks(encoding, weight)
    lows, highs = blocks.amin(-1).float(), blocks.amax(-1).float()
    peaks = highs.where(highs > -lows, lows)
    peaks = peaks if encoding.reach < 0 else peaks.abs()
    # CUDA would multiply by the reciprocal of a plain number, which rounds otherwise.
    scales = peaks / peaks.new_full((), encoding.reach)
    if encoding.scale_dtype != EXPONENT:
        return scales.to(encoding.scale_dtype)
    # Rounded up, so that nothing is clipped.
    return ((scales.view(torch.int32) + (1 << 23) - 1) >> 23).clamp_(max=254).to(EXPONENT)


def encode(encoding: Encoding, weight: Tensor, scales: Tensor) -> Tensor:
    """The nearest codes, of a finite weight."""
    divisors = scale_values(scales).unsqueeze(-1)
    divisors = divisors.abs().clamp_(min=2.0**-127).copysign_(divisors)
    scaled = _in_blocks(encoding, weight).float() * divisors.reciprocal_()
    if encoding.values is None:
        return scaled.clamp_(-encoding.reach, encoding.reach).to(_E4M3).view(torch.uint8)
    # Several times faster than a search.
    lowest = encoding.values.index(min(encoding.values))
    codes = torch.full_like(scaled, lowest, dtype=torch.uint8)
    for border, step in _borders(encoding.values):
        codes.add_((scaled > border).view(torch.uint8), alpha=step % 256)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _in_blocks(encoding: Encoding, weight: Tensor) -> Tensor:
    columns = weight.shape[-1]
    padded = F.pad(weight, (0, padding)) if (padding := -columns % encoding.block) else weight
    return padded.contiguous().unflatten(-1, (encoding.blocks(columns), encoding.block))


@functools.cache
def _pairs(values: tuple[float, ...], device: torch.device) -> Tensor:
    """For each byte, its two values."""
    pairs = [(low, high) for high, low in itertools.product(values, repeat=2)]
    return torch.tensor(pairs, dtype=torch.float32, device=device)


@functools.cache
def _borders(values: tuple[float, ...]) -> list[tuple[float, int]]:
    """Each midpoint between two values, with how the code changes there on the way up.

    With power-of-two scales a weight often lies on a midpoint, so ties go to the even code.
    NF4's go down, as in bitsandbytes.
    """
    borders = []
    for low, high in itertools.pairwise(sorted(set(values))):
        middle, above = (np.float32(low) + np.float32(high)) / 2, values.index(high)
        goes_down = above % 2 or values == _NORMAL_QUANTILES
        border = middle if goes_down else np.nextafter(middle, np.float32(low))
        borders.append((float(border), above - values.index(low)))
    return borders
