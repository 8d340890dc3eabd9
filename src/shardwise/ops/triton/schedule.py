"""Which rows each tile of a grouped matmul takes. Made on the device, and never read by the host.

For `bounds` that never decrease and lie in 0..rows, and with `locate` to read the schedule:

1. Every row of every group is in exactly one tile, and no other row is in any.
2. A tile has 1 to `height` consecutive rows, all of one group. So an empty group has no tile, and
   no two tiles write the same row.
3. Tiles come in the order of their rows, and only a group's last tile is short.
4. There are `ends[-1]` tiles, at most `len(groups)`, which depends on shapes alone. So a CUDA graph
   captured with one routing is right for every other.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Programs that run together cover this many tiles of rows before they move across, so that they
# share both operands in the L2 cache.
_BAND = tl.constexpr(8)


class Schedule(NamedTuple):
    ends: Tensor
    """For each group, the number of tiles in it and in those before it."""
    groups: Tensor
    """For each tile, its group. Entries from `ends[-1]` on mean nothing."""


def schedule_tiles(bounds: Tensor, rows: int, height: int) -> Schedule:
    ends = ((bounds.diff() + (height - 1)) // height).cumsum(0)
    most = min(rows, (rows + len(ends) * (height - 1)) // height)
    tiles = torch.arange(most, device=bounds.device)
    return Schedule(ends, torch.searchsorted(ends, tiles, right=True, out_int32=True))


@triton.jit
def locate(
    tile: tl.tensor, bounds: tl.tensor, ends: tl.tensor, groups: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tuple:
    """The tile's group, its first row, and its number of rows."""
    group = tl.load(groups + tile)
    start, stop = tl.load(bounds + group), tl.load(bounds + group + 1)
    first_tile = tl.load(ends + group) - tl.cdiv(stop - start, HEIGHT)
    start += (tile - first_tile) * HEIGHT
    return group, start, tl.minimum(stop - start, HEIGHT).to(tl.int32)


@triton.jit
def banded(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """The place of the `index`-th tile in a grid of `down` by `across`."""
    top = index // (across * _BAND) * _BAND
    band = tl.minimum(down - top, _BAND)
    within = index % (across * _BAND)
    return top + within % band, within // band
