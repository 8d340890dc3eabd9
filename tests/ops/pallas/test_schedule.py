"""The schedule's invariants, and megablox's schedule as an oracle."""

import jax
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.megablox.gmm import make_group_metadata

from shardwise.ops.pallas.schedule import group_bounds, group_schedule, row_schedule


@pytest.mark.parametrize("make", [row_schedule, group_schedule])
@pytest.mark.parametrize(("rows", "height", "groups"), [(50, 8, 7), (100_003, 128, 256)])
def test_the_invariants_hold(make, rows, height, groups):
    random, make = np.random.default_rng(0), jax.jit(make, static_argnums=(1, 2))
    for trial in range(100):
        # Every other draw puts each edge on a tile's edge.
        unit = height if trial % 2 else 1
        bounds = np.sort(random.choice([*range(0, rows, unit), rows], groups + 1)).astype(np.int32)
        edges, owners, tiles, steps = map(np.asarray, make(bounds, rows, height))
        assert steps <= len(owners)
        assert 0 <= tiles[0] <= tiles[-1] < rows / height
        assert 0 <= owners[0] <= owners[-1] < len(edges) - 1
        assert (np.diff(owners) >= 0).all() and (np.diff(tiles) >= 0).all()
        starts = np.maximum(edges[owners], tiles * height)[:steps]
        stops = np.minimum(edges[owners + 1], (tiles + 1) * height)[:steps]
        assert [*starts, edges[-1]] == [edges[0], *stops]
        if len(edges) == groups + 1:
            assert set(owners[:steps]) == set(range(groups))
        else:
            assert edges.tolist() == [0, *bounds, rows] and (stops > starts).all()


@pytest.mark.parametrize(
    ("sizes", "height"),
    [
        *((sizes, 8) for sizes in [[8] * 4, [2, 14, 8, 8], [16, 0, 8, 8], [2, 0, 14, 16]]),
        *((sizes, 8) for sizes in [[8, 12, 0, 12], [6, 12, 0, 14]]),
        ([6, 12, 0, 14], 4),
        ([377, 588, 153, 1638, 3261, 5890, 996, 3481], 128),
    ],
)
def test_the_steps_are_megabloxs(sizes, height):
    rows, groups, sizes = sum(sizes), len(sizes), np.int32(sizes)

    @jax.jit
    def both(sizes):
        theirs = make_group_metadata(
            group_sizes=sizes, m=rows, tm=height, start_group=0, num_nonzero_groups=groups
        )
        return group_schedule(group_bounds(sizes, 0, groups, rows), rows, height), theirs

    ours, ((edges, owners, tiles), steps) = jax.device_get(both(sizes))
    assert (ours.steps, ours.edges.tolist()) == (steps, edges.tolist())
    assert ours.owners[:steps].tolist() == owners[:steps].tolist()
    assert ours.tiles[:steps].tolist() == tiles[:steps].tolist()


@pytest.mark.parametrize(
    ("sizes", "offset", "bounds"),
    [
        ([2, 3, 4], 1, [2, 5, 9]),
        ([-1, 2**31 - 1, 2**31 - 1], 0, [0, 0, 10]),
        ([2, 3, 4], 2, [5, 9, 9]),
        ([2, 3, 4], -1, [0, 0, 2]),
        ([2, 3, 4], 2**31 - 1, [9, 9, 9]),
        ([], 0, [0, 0, 0]),
    ],
)
def test_bounds_are_clamped_into_range(sizes, offset, bounds):
    assert group_bounds(np.int32(sizes), np.int32(offset), 2, 10).tolist() == bounds
