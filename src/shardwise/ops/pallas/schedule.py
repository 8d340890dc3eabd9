"""From group sizes to the steps of a kernel's grid, on the device.

Rows are cut into tiles at fixed places, so a tile can hold rows of several groups. A step is one
owner's visit to one tile, and keeps only that owner's rows. The kernels count on three things:

1. Each row of each owner lies in exactly one of that owner's steps.
2. Owners and tiles never decrease, so the steps that share a block of the output are consecutive.
   A TPU writes a block back when it moves to the next one, and never reads it in again.
3. Every entry is a valid index, past the last step too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike


class Schedule(NamedTuple):
    edges: Array
    """Owner i has the rows `edges[i]:edges[i + 1]`."""
    owners: Array
    """Each step's owner."""
    tiles: Array
    """Each step's tile of rows."""
    steps: Array
    """How many steps there are. `owners` and `tiles` have room for the most there can be."""


@functools.partial(jax.jit, static_argnums=(2, 3))
def group_bounds(sizes: Array, offset: ArrayLike, groups: int, rows: int) -> Array:
    """The bounds of `groups` groups from `offset` on. Nothing can be refused, so it is clamped."""
    sizes = jnp.clip(sizes, 0, rows).astype(jnp.int32)
    # This sum stops at `rows`, so it cannot wrap.
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a, rows - b) + b, sizes)
    first = jnp.clip(jnp.reshape(offset, ()), -groups, len(sizes)).astype(jnp.int32)
    local = first + jnp.arange(groups + 1, dtype=jnp.int32)
    return jnp.pad(ends, (1, 0))[jnp.clip(local, 0, len(sizes))]


def row_schedule(bounds: Array, rows: int, height: int) -> Schedule:
    """Covers every row. Owner i + 1 is group i, between the owners of the rows in no group."""
    edges = jnp.pad(bounds, 1, constant_values=(0, rows))
    return _schedule(edges, rows, height, at_least=0)


def group_schedule(bounds: Array, rows: int, height: int) -> Schedule:
    """Covers every group. Owner i is group i, and an empty one gets a step to write its zeros."""
    return _schedule(bounds, rows, height, at_least=1)


def most_steps(owners: int, rows: int, height: int) -> int:
    """Each owner but the first can add one visit to those that the tiles need."""
    return int(pl.cdiv(rows, height)) + owners - 1


def _schedule(edges: Array, rows: int, height: int, at_least: int) -> Schedule:
    starts, stops = edges[:-1], edges[1:]
    first = jnp.minimum(starts, rows - 1) // height
    visits = jnp.where(stops > starts, (stops - 1) // height - first + 1, at_least)
    ends = jnp.cumsum(visits, dtype=jnp.int32)
    step = jnp.arange(most_steps(len(starts), rows, height), dtype=jnp.int32)
    step = jnp.minimum(step, ends[-1] - 1)
    owners = jnp.sum(step[:, None] >= ends[None], axis=1, dtype=jnp.int32)
    return Schedule(edges, owners, step + (first + visits - ends)[owners], ends[-1])
