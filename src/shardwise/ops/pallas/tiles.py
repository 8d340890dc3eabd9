"""Tile sizes, from a model of what a kernel holds in a chip's VMEM and how long it takes.

The chips' figures are JAX's own. The model has never been compared with a TPU.
"""

import functools
import itertools
from typing import NamedTuple

from jax.experimental.pallas import tpu as pltpu

from shardwise.errors import UsageError
from shardwise.ops.pallas.schedule import most_steps

Chip = pltpu.TpuInfo

_LANES = 128
_HEIGHTS = (128, 256, 512)
# The rest is left to the compiler, for what the model does not count.
_VMEM_SHARE, _VMEM_LIMIT_SHARE, _SMEM_SHARE = 0.75, 0.9, 0.5
_SECONDS_A_STEP = 0.35e-6
# The matrix unit multiplies bf16. An exact fp32 product takes it six passes.
_PASSES = {2: 1, 4: 6}
# Among tiles this close to the fastest, the smallest wins: it compiles sooner and spills less.
_CLOSE = 1.05


class Tiles(NamedTuple):
    m: int
    k: int
    n: int


class Product(NamedTuple):
    """The sizes of one kernel's work."""

    m: int
    k: int
    n: int
    groups: int
    sums_rows: bool
    """Whether it is tgmm, whose output is the [k, n] matrices, or gmm, which reads them."""
    itemsize: int
    out_itemsize: int
    has_existing: bool


def current_chip() -> Chip | None:
    """The TPU that JAX is tracing for: that of the abstract mesh, or else the default device."""
    return pltpu.get_tpu_info() if pltpu.is_tpu_device() else None


def named_chip(version: str) -> Chip | None:
    """A chip such as "v5e" or "7x", without starting JAX's own runtime."""
    known = {each.value: each for each in pltpu.ChipVersion}
    return pltpu.get_tpu_info_for_chip(known[version], 1) if version in known else None


def vmem_limit(chip: Chip | None) -> int | None:
    """What a kernel asks the compiler for. Its default holds the tiles for an unknown chip."""
    return None if chip is None else int(chip.vmem_capacity_bytes * _VMEM_LIMIT_SHARE)


@functools.cache
def choose(product: Product, chip: Chip | None, given: tuple[int, int, int] | None) -> Tiles:
    """The given tiles, cut down to the operands, or else the model's."""
    # v4 has the least VMEM, so its tiles fit any chip.
    model = chip or pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V4, 1)
    if model.generation < 4:
        raise UsageError(f"The Pallas kernels need TPU v4 or later, not {model.chip_version}.")
    if given is None:
        tiles = _fastest(product, model)
    else:
        tiles = Tiles(*map(min, given, (_round_up(size, _LANES) for size in product[:3])))
        if chip and (needed := _buffer_bytes(product, tiles)) > chip.vmem_capacity_bytes:
            raise UsageError(
                f"tiling={given} needs {needed >> 20} MiB of VMEM, and TPU {chip.chip_version} has "
                f"{chip.vmem_capacity_bytes >> 20}. Pass smaller tiles, or None for ones that fit."
            )
    if (needed := _smem_bytes(product, tiles)) > (room := model.smem_capacity_bytes * _SMEM_SHARE):
        raise UsageError(
            f"The schedule of {product.m} rows in {product.groups} groups, in tiles of {tiles.m} "
            f"rows, needs {needed >> 10} KiB of SMEM, and may take {int(room) >> 10}. "
            "Split the rows or the groups over several calls."
        )
    return tiles


def hbm_bytes(product: Product, tiles: Tiles) -> int:
    """The bytes that a kernel moves, at most. A block that the next step keeps is read once."""
    m, k, n, groups, sums_rows, itemsize, out_itemsize, has_existing = product
    visits, k_tiles, n_tiles = _grid(product, tiles)
    lhs = visits * tiles.m * k * n_tiles
    if sums_rows:
        rhs, out = visits * tiles.m * n * k_tiles, groups * k * n
    else:
        rhs, out = (min(groups, visits) if k_tiles == 1 else visits) * k * n, m * n
    return (lhs + rhs) * itemsize + out * out_itemsize * (1 + has_existing)


def _fastest(product: Product, chip: Chip) -> Tiles:
    # Fewer rows than the matrix unit is wide would leave it waiting for weights.
    heights = {
        min(height, _round_up(product.m, _LANES))
        for height in _HEIGHTS
        if height >= min(chip.mxu_column_size, _HEIGHTS[-1])
    }
    every = itertools.starmap(
        Tiles, itertools.product(heights, _even_cuts(product.k), _even_cuts(product.n))
    )
    room = chip.vmem_capacity_bytes * _VMEM_SHARE
    seconds = {t: _seconds(product, t, chip) for t in every if _vmem_bytes(product, t) <= room}
    enough = min(seconds.values()) * _CLOSE
    close = (tiles for tiles in seconds if seconds[tiles] <= enough)
    return min(close, key=lambda tiles: (_vmem_bytes(product, tiles), tiles))


def _even_cuts(size: int) -> set[int]:
    """For each number of tiles, the narrowest that cover `size`."""
    lanes = _cdiv(size, _LANES)
    return {_cdiv(lanes, count) * _LANES for count in range(1, lanes + 1)}


def _seconds(product: Product, tiles: Tiles, chip: Chip) -> float:
    """A roofline of the busiest core, after the wait for the first step's blocks."""
    visits, k_tiles, n_tiles = _grid(product, tiles)
    steps, parallel = visits * k_tiles * n_tiles, n_tiles * (k_tiles if product.sums_rows else 1)
    k, n = (_round_up(width, chip.mxu_column_size) for width in tiles[1:])
    compute = steps * 2 * tiles.m * k * n * _PASSES[product.itemsize] / chip.bf16_ops_per_second
    memory = hbm_bytes(product, tiles) / chip.mem_bw_bytes_per_second
    share = _cdiv(parallel, chip.num_cores) / parallel
    first = _blocks(product, tiles)[0] * product.itemsize / chip.mem_bw_bytes_per_second
    return first + share * (max(compute, memory) + steps * _SECONDS_A_STEP)


def _grid(product: Product, tiles: Tiles) -> tuple[int, int, int]:
    visits = most_steps(product.groups, product.m, tiles.m)
    return visits, _cdiv(product.k, tiles.k), _cdiv(product.n, tiles.n)


def _blocks(product: Product, tiles: Tiles) -> tuple[int, int]:
    """The elements in a step's two inputs, and in its output."""
    m, k, n = tiles
    return (m * k + m * n, k * n) if product.sums_rows else (m * k + k * n, m * n)


def _buffer_bytes(product: Product, tiles: Tiles) -> int:
    """Two buffers for each block, one being filled while the other is used, and the fp32 sum."""
    inputs, output = _blocks(product, tiles)
    outputs = output * (1 + product.has_existing)
    return 2 * (inputs * product.itemsize + outputs * product.out_itemsize) + 4 * output


def _vmem_bytes(product: Product, tiles: Tiles) -> int:
    """The buffers, a widened copy of the inputs, and a step's product before it is added."""
    inputs, output = _blocks(product, tiles)
    return _buffer_bytes(product, tiles) + 2 * inputs * product.itemsize + 4 * output


def _smem_bytes(product: Product, tiles: Tiles) -> int:
    owners = product.groups + 2
    return 4 * (owners + 1 + 2 * most_steps(owners, product.m, tiles.m))


def _cdiv(size: int, unit: int) -> int:
    return -(-size // unit)


def _round_up(size: int, unit: int) -> int:
    return _cdiv(size, unit) * unit
