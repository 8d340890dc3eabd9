"""The tile sizes for each GPU architecture. Nothing is tuned at run time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

Role = Literal["gmm", "gate_backward", "tgmm"]


class Tiles(NamedTuple):
    """A program computes `height` x `width` outputs at a time, `depth` terms of the sum a step."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int
    """Steps whose loads are in flight at once."""
    resident: int
    """Programs that a multiprocessor holds at once."""
    flatten: bool = False
    """Start the next tile's loads during this tile's last steps."""
    tma: bool = False
    """Load through the tensor memory accelerator whatever is not gathered."""


class AttentionTiles(NamedTuple):
    """A program owns `height` tokens, and steps through the others `width` at a time."""

    forward: Tiles
    queries: Tiles
    keys: Tiles


def _attention(*shapes: tuple[int, int, int, int]) -> AttentionTiles:
    """From each kernel's height, width, warps and stages."""
    return AttentionTiles(*(Tiles(h, w, 0, warps, n, 8 // warps) for h, w, warps, n in shapes))


# By the bytes of a head's padded row. These fit 99 KiB of shared memory.
_MODEST_ATTENTION = {
    128: _attention((128, 64, 4, 3), (128, 32, 4, 3), (64, 32, 4, 3)),
    256: _attention((64, 32, 4, 3), (64, 32, 4, 3), (64, 16, 4, 3)),
    512: _attention((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
    1024: _attention((32, 16, 8, 2), (16, 16, 4, 2), (16, 16, 8, 1)),
}


class Card(NamedTuple):
    """The first five are for 16-bit operands that `is_aligned`."""

    gmm: Tiles
    gate_backward: Tiles
    """A gmm whose epilogue needs many registers."""
    tgmm: Tiles
    quantized_gmm: Tiles
    """Decoding idles a program's tensor cores, so a second resident one takes them meanwhile."""
    quantized_gate_backward: Tiles
    tf32: Tiles = Tiles(128, 128, 32, warps=8, stages=3, resident=1)
    small: Tiles = Tiles(64, 64, 32, warps=4, stages=2, resident=2)
    """For full fp32, and for operands that must be loaded one element at a time."""
    quantized_fp32: Tiles = Tiles(64, 64, 16, warps=4, stages=2, resident=2)
    """`small` would spill."""
    attention: dict[int, AttentionTiles] = _MODEST_ATTENTION
    """For 16-bit operands."""


HOPPER = Card(
    gmm=Tiles(128, 256, 64, warps=8, stages=4, resident=1, flatten=True, tma=True),
    gate_backward=Tiles(128, 128, 64, warps=8, stages=5, resident=1, flatten=True, tma=True),
    tgmm=Tiles(128, 256, 64, warps=8, stages=4, resident=1),
    quantized_gmm=Tiles(128, 128, 64, warps=4, stages=4, resident=2, tma=True),
    quantized_gate_backward=Tiles(128, 128, 64, warps=8, stages=4, resident=1, tma=True),
    attention={
        128: _attention((128, 64, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3)),
        256: _attention((128, 128, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
        512: _attention((128, 64, 8, 2), (128, 32, 8, 2), (64, 32, 8, 2)),
        1024: _MODEST_ATTENTION[1024],
    },
)
A100 = Card(
    gmm=Tiles(128, 128, 32, warps=4, stages=5, resident=2),
    gate_backward=Tiles(128, 128, 64, warps=8, stages=4, resident=1),
    tgmm=Tiles(128, 256, 32, warps=8, stages=4, resident=1),
    quantized_gmm=Tiles(128, 64, 64, warps=4, stages=4, resident=2),
    quantized_gate_backward=Tiles(128, 64, 64, warps=8, stages=4, resident=1),
)
# Fits the 99 KiB of shared memory of sm_86 and sm_89, the least of any card since sm_80.
OTHER = Card(
    gmm=Tiles(128, 128, 32, warps=4, stages=3, resident=2),
    gate_backward=Tiles(128, 128, 32, warps=8, stages=4, resident=1),
    tgmm=Tiles(128, 128, 32, warps=8, stages=4, resident=1),
    quantized_gmm=Tiles(128, 64, 64, warps=4, stages=3, resident=2),
    quantized_gate_backward=Tiles(128, 64, 64, warps=8, stages=4, resident=1),
)
# Small, so that small inputs cross tile edges and each program takes several tiles.
_TINY = Tiles(64, 64, 32, warps=4, stages=1, resident=1, tma=True)
_TINY_PLAIN = _TINY._replace(tma=False)
INTERPRETER = Card(_TINY, _TINY, _TINY, _TINY, _TINY, _TINY, _TINY_PLAIN, _TINY_PLAIN)

BY_CAPABILITY = {(8, 0): A100, (9, 0): HOPPER}

_THIN, _ANY = 64, 1 << 62
_FEW_PROGRAMS = ContextVar("few_programs", default=False)


@functools.cache
def describe(device: torch.device) -> tuple[Card, int]:
    """The device's row of the table, and its number of multiprocessors."""
    if device.type != "cuda":
        return INTERPRETER, 2
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    card = OTHER if torch.version.hip else BY_CAPABILITY.get(capability, OTHER)
    return card, properties.multi_processor_count


def tiles_for(
    role: Role, dtype: torch.dtype, device: torch.device, aligned: bool, is_quantized: bool = False
) -> Tiles:
    card, _ = describe(device)
    if aligned and dtype != torch.float32:
        return getattr(card, f"quantized_{role}" if is_quantized else role)
    if aligned and precision(dtype) == "tf32":
        return card.tf32
    return card.quantized_fp32 if is_quantized and dtype == torch.float32 else card.small


def fitted(tiles: Tiles, *, height: int = _ANY, width: int = _ANY) -> Tiles:
    """For a result with a thin side, as LoRA's have.

    Memory bounds it, so it gets small tiles, of which several hide each other's waits.
    """
    if min(height, width) > _THIN:
        return tiles
    height = min(tiles.height, 128, max(power_of_two(height), 16))
    width = min(tiles.width, 128, max(power_of_two(width), 16))
    return Tiles(height, width, tiles.depth, warps=4, stages=min(tiles.stages, 3), resident=3)


def attention_tiles(size: int, dtype: torch.dtype, device: torch.device) -> AttentionTiles | None:
    """For heads padded to `size`, or None if they are too large for any tile."""
    if dtype == torch.float32:
        # Without tensor cores both operands pass through registers, so tiles are a size smaller.
        return _MODEST_ATTENTION.get(size * 8 if size <= 128 else size * 4)
    return describe(device)[0].attention.get(size * 2)


def fills(tiles: Tiles, device: torch.device, programs: int) -> bool:
    """Whether so many programs of uneven cost keep the card busy."""
    return programs >= 3 * describe(device)[1] * tiles.resident


def ceil_div(size: int, unit: int) -> int:
    """`triton.cdiv` costs the host a microsecond or more."""
    return -(-size // unit)


def power_of_two(size: int) -> int:
    """The least that is not below `size`."""
    return 1 << max(size - 1, 0).bit_length()


def programs_for(tiles: Tiles, device: torch.device, most_tiles: int) -> int:
    """As many programs as fit on the card at once."""
    _, multiprocessors = describe(device)
    return min(2 if _FEW_PROGRAMS.get() else multiprocessors * tiles.resident, most_tiles)


@contextlib.contextmanager
def few_programs() -> Iterator[None]:
    """Makes each persistent program take several tiles of a small input, as it does of a large."""
    token = _FEW_PROGRAMS.set(True)
    try:
        yield
    finally:
        _FEW_PROGRAMS.reset(token)


def precision(dtype: torch.dtype) -> str:
    # Every way of setting TF32 shows here, and reading `allow_tf32` raises after some of them.
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def is_aligned(tensor: Tensor, unit_dim: int = -1) -> bool:
    """Whether Triton can tell that runs along `unit_dim` are whole 16-byte vectors.

    All that it knows of an argument is whether that is a multiple of 16.
    """
    strides = list(tensor.stride())
    return (
        strides.pop(unit_dim) == 1
        and all(stride > 0 and stride % 16 == 0 for stride in strides)
        and tensor.shape[unit_dim] % 16 == 0
        and tensor.data_ptr() % 16 == 0
    )


def row_major(matrix: Tensor) -> Tensor:
    """The matrix, or a copy if a row's elements are not adjacent: cheaper than strided tiles."""
    adjacent = matrix.stride(-1) == 1 and matrix.stride(-2) > 0
    return matrix if adjacent else matrix.clone(memory_format=torch.contiguous_format)


def bind(kernel: triton.JITFunction, programs: int, device: torch.device) -> Callable[..., None]:
    """A function that launches the kernel."""
    is_cuda = device.type == "cuda"

    def launch(*arguments: object, enable_fp_fusion: bool = True, **options: object) -> None:
        # Triton launches on the current device, wherever the arguments are. The interpreter
        # computes with NumPy, which would warn of NaN in the places that a kernel drops.
        with torch.cuda.device(device.index) if is_cuda else np.errstate(all="ignore"):
            kernel[(programs,)](*arguments, enable_fp_fusion=enable_fp_fusion, **options)

    return launch
