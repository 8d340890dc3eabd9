"""The tile schedule's invariants, as the kernels read it."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.ops.gmm.bounds import clamped_bounds
from tests.gpu.device import DEVICE

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from shardwise.ops.triton.schedule import Groups, banded  # noqa: E402

MOST_TILES = 256


@triton.jit(do_not_specialize=("down", "across"))
def band_all(out, down, across, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    y, x = banded(tl.minimum(index, down * across - 1), down, across)
    tl.store(out + 2 * index, y)
    tl.store(out + 2 * index + 1, x)


def tiles_of(bounds, rows, height):
    """(group, first row, number of rows) of each tile."""
    table, count = Groups(bounds, rows).schedule(height)
    assert count <= len(table)
    return table[:count].tolist()


@settings(max_examples=80)
@given(
    sizes=st.lists(
        st.sampled_from([0, 0, 1, 15, 16, 17]) | st.integers(-5, 90), min_size=1, max_size=9
    ),
    rows=st.integers(1, 250),
    height=st.sampled_from([1, 4, 16, 128]),
    offset=st.integers(-2, 4),
    local=st.integers(1, 9),
)
def test_tiles_cover_each_group_exactly_whatever_the_sizes(sizes, rows, height, offset, local):
    """Sizes on a GPU cannot be refused, so negative ones and too large a sum are drawn too."""
    bounds = clamped_bounds(torch.tensor(sizes, device=DEVICE), torch.tensor(offset), local, rows)
    spans = list(itertools.pairwise(bounds.tolist()))
    tiles = tiles_of(bounds, rows, height)

    covered = [(group, start + i) for group, start, count in tiles for i in range(count)]
    assert covered == [(group, row) for group, span in enumerate(spans) for row in range(*span)]
    assert all(0 <= row < rows for _, row in covered)
    for group, start, count in tiles:
        assert 1 <= count <= height
        assert count == height or start + count == spans[group][1]


def test_the_bound_on_tiles_is_reached_when_every_group_spills_one_row():
    bounds = torch.arange(6, device=DEVICE) * 17
    assert len(tiles_of(bounds, 85, 16)) == len(Groups(bounds, 85).schedule(16).table) == 10


def test_row_numbers_do_not_wrap_at_2_to_the_31():
    bounds = torch.tensor([2**32, 2**32 + 5], device=DEVICE)
    assert tiles_of(bounds, 5, 4) == [[0, 2**32, 4], [0, 2**32 + 4, 1]]


def test_more_groups_and_tiles_than_a_program_takes_at_once():
    bounds = torch.tensor([*range(131), 430], device=DEVICE)
    assert tiles_of(bounds, 430, 1) == [[min(row, 130), row, 1] for row in range(430)]


@settings(max_examples=40)
@given(down=st.integers(1, 25), across=st.integers(1, 10))
def test_the_banded_order_visits_every_tile_once(down, across):
    out = torch.empty(MOST_TILES, 2, dtype=torch.int32, device=DEVICE)
    band_all[(1,)](out, down, across, MOST_TILES)
    visited = sorted(map(tuple, out[: down * across].tolist()))
    assert visited == list(itertools.product(range(down), range(across)))
