"""Which rows each tile of a grouped matmul takes. Made on the device, and never read by the host.

For `bounds` that never decrease and lie in 0..rows, and with `locate` to read the schedule:

1. Every row of every group is in exactly one tile, and no other row is in any.
2. A tile has 1 to `height` consecutive rows, all of one group. So an empty group has no tile, and
   no two tiles write the same row.
3. Tiles come in the order of their rows, and only a group's last tile is short.
4. There are `count` tiles, at most `len(table)`, which depends on shapes alone. So a CUDA graph
   captured with one routing is right for every other.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardwise.ops.triton import cards

# Programs that run together cover this many tiles of rows before they move across, so that they
# share both operands in the L2 cache.
_BAND = tl.constexpr(8)
_BLOCK = tl.constexpr(128)


class Schedule(NamedTuple):
    table: Tensor
    """Each tile's group, first row and number of rows. Entries from `count` on mean nothing."""
    count: Tensor  # type: ignore[assignment]


class Groups:
    """Groups of rows, with their schedules. All the products of one pass share them."""

    def __init__(self, bounds: Tensor, rows: int) -> None:
        self.bounds, self.rows = bounds, rows
        self._schedules: dict[int, Schedule] = {}

    def schedule(self, height: int) -> Schedule:
        if height not in self._schedules:
            bounds, groups = self.bounds, len(self.bounds) - 1
            most = min(self.rows, (self.rows + groups * (height - 1)) // height)
            self._schedules[height] = Schedule(bounds.new_empty(most, 3), bounds.new_empty(1))
            launch = cards.bind(_schedule_kernel, groups, bounds.device)
            launch(bounds, *self._schedules[height], height)
        return self._schedules[height]


@triton.jit(do_not_specialize_on_alignment=("bounds",))
def _schedule_kernel(
    bounds: tl.tensor, table: tl.tensor, count: tl.tensor, HEIGHT: tl.constexpr
) -> None:
    """A program counts the tiles before its group, and then lists that group's."""
    group, lanes = tl.program_id(0), tl.arange(0, _BLOCK)
    earlier_tiles = tl.zeros((_BLOCK,), tl.int64)
    for first in range(0, group, _BLOCK):
        edges, is_earlier = bounds + first + lanes, first + lanes < group
        sizes = tl.load(edges + 1, is_earlier, other=0) - tl.load(edges, is_earlier, other=0)
        earlier_tiles += tl.cdiv(sizes, HEIGHT)
    before = tl.sum(earlier_tiles)
    start, stop = tl.load(bounds + group), tl.load(bounds + group + 1)
    tiles = tl.cdiv(stop - start, HEIGHT).to(tl.int32)
    for first in range(0, tiles, _BLOCK):
        own = first + lanes
        entries, row = table + 3 * (before + own), start + own.to(tl.int64) * HEIGHT
        tl.store(entries, group, mask=own < tiles)
        tl.store(entries + 1, row, mask=own < tiles)
        tl.store(entries + 2, tl.minimum(stop - row, HEIGHT), mask=own < tiles)
    if group == tl.num_programs(0) - 1:
        tl.store(count, before + tiles)


@triton.jit
def locate(tile: tl.tensor, table: tl.tensor) -> tl.tuple:
    """The tile's group, its first row, and its number of rows."""
    entry = table + 3 * tile
    return tl.load(entry).to(tl.int32), tl.load(entry + 1), tl.load(entry + 2).to(tl.int32)


@triton.jit
def banded(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """The place of the `index`-th tile in a grid of `down` by `across`."""
    top = index // (across * _BAND) * _BAND
    band = tl.minimum(down - top, _BAND)
    within = index % (across * _BAND)
    return top + within % band, within // band
