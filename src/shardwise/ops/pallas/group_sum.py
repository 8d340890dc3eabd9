"""The kernel of tgmm: for each group, a product that sums over its rows.

The grid is (tiles along n, tiles along k, the schedule's steps).
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from shardwise.ops.pallas.launch import Kernel, Options, Ref, cost, dot, launch, masked
from shardwise.ops.pallas.schedule import group_schedule
from shardwise.ops.pallas.tiles import Product


@functools.partial(jax.jit, static_argnums=(4, 5))
def group_sum(
    lhs: Array,
    rhs: Array,
    existing: Array | None,
    bounds: Array,
    out_dtype: np.dtype[Any],
    options: Options,
) -> Array:
    """[m, k] and [m, n] -> [g, k, n], plus `existing`. No size is zero.

    Both operands have their rows first, as gmm's input and its output's gradient lie in memory.
    """
    (m, k), n, groups = lhs.shape, rhs.shape[1], len(bounds) - 1
    itemsizes = lhs.dtype.itemsize, out_dtype.itemsize
    product = Product(m, k, n, groups, True, *itemsizes, existing is not None)
    tm, tk, tn = tiles = options.tiles(product)
    kernel = Kernel(
        name="shardwise_tgmm",
        body=_body,
        grid=(pl.cdiv(n, tn), pl.cdiv(k, tk), None),
        semantics=("parallel", "parallel", "arbitrary"),
        lhs=pl.BlockSpec((tm, tk), lambda ni, ki, step, edges, owners, rows: (rows[step], ki)),
        rhs=pl.BlockSpec((tm, tn), lambda ni, ki, step, edges, owners, rows: (rows[step], ni)),
        out=pl.BlockSpec(
            (None, tk, tn), lambda ni, ki, step, edges, owners, rows: (owners[step], ki, ni)
        ),
        out_shape=(groups, k, n),
        sum_shape=(tk, tn),
        in_xla=_in_xla,
    )
    schedule = group_schedule(bounds, m, tm)
    return launch(kernel, schedule, (lhs, rhs, existing), out_dtype, cost(product, tiles), options)


def _body(*refs: Ref) -> None:
    edges, owners, row_tiles, lhs, rhs, existing, out, total = refs
    step, tm = pl.program_id(2), lhs.shape[0]
    group, first = owners[step], row_tiles[step] * tm
    # Counted from this tile's first row.
    start, stop = edges[group] - first, edges[group + 1] - first

    @pl.when(start >= 0)
    def _start() -> None:
        total[...] = jnp.zeros_like(total)

    @pl.when(stop > start)
    def _add_own_rows() -> None:
        a, b = masked(lhs[...], 0, start, stop).T, masked(rhs[...], 0, start, stop)
        total[...] += dot(a.astype(lhs.dtype), b.astype(rhs.dtype), 0)

    @pl.when(stop <= tm)
    def _store() -> None:
        result = total[...] if existing is None else total[...] + existing[...].astype(jnp.float32)
        out[...] = result.astype(out.dtype)


def _in_xla(lhs: Array, rhs: Array, existing: Array | None, edges: Array) -> Array:
    spans = itertools.pairwise(edges)
    out = jnp.stack([dot(masked(lhs, 0, *span).T, masked(rhs, 0, *span), 0) for span in spans])
    return out if existing is None else out + existing
