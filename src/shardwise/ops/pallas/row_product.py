"""The kernel of gmm: each group's rows times its own matrix.

The grid is (tiles along n, the schedule's steps, tiles along k). With one tile along k, the steps
of a group share one block of weights, which is read once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from shardwise.ops.pallas.launch import Kernel, Options, Ref, cost, dot, launch, masked, within
from shardwise.ops.pallas.schedule import row_schedule
from shardwise.ops.pallas.tiles import Product


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def row_product(
    lhs: Array,
    rhs: Array,
    existing: Array | None,
    bounds: Array,
    transposed: bool,
    out_dtype: np.dtype[Any],
    options: Options,
) -> Array:
    """[m, k] x [g, k, n] -> [m, n], or with rhs as [g, n, k]. No size is zero."""
    (m, k), groups, n = lhs.shape, len(rhs), rhs.shape[1 if transposed else 2]
    itemsizes = lhs.dtype.itemsize, out_dtype.itemsize
    product = Product(m, k, n, groups, False, *itemsizes, existing is not None)
    tm, tk, tn = tiles = options.tiles(product)

    # A step for rows in no group reads nothing, so it names the same blocks as the one before.
    def lhs_block(_: Array, step: Array, ki: Array, *schedule: Ref) -> tuple[Array, ...]:
        _, owners, row_tiles = schedule
        live = _is_group(owners[step], groups).astype(jnp.int32)
        return row_tiles[step] * live, ki * live

    def rhs_block(ni: Array, step: Array, ki: Array, *schedule: Ref) -> tuple[Array, ...]:
        _, owners, _ = schedule
        group = jnp.minimum(jnp.maximum(owners[step] - 1, 0), groups - 1)
        ki = ki * _is_group(owners[step], groups).astype(jnp.int32)
        return (group, ni, ki) if transposed else (group, ki, ni)

    kernel = Kernel(
        name="shardwise_gmm",
        body=functools.partial(_body, groups=groups, k=k, k_axis=int(transposed)),
        grid=(pl.cdiv(n, tn), None, pl.cdiv(k, tk)),
        # Steps that share a tile of rows share a block of the output, so they must run in order.
        semantics=("parallel", "arbitrary", "arbitrary"),
        lhs=pl.BlockSpec((tm, tk), lhs_block),
        rhs=pl.BlockSpec((None, tn, tk) if transposed else (None, tk, tn), rhs_block),
        out=pl.BlockSpec((tm, tn), lambda ni, step, ki, edges, owners, rows: (rows[step], ni)),
        out_shape=(m, n),
        sum_shape=(tm, tn),
        in_xla=functools.partial(_in_xla, k_axis=int(transposed)),
    )
    schedule = row_schedule(bounds, m, tm)
    return launch(kernel, schedule, (lhs, rhs, existing), out_dtype, cost(product, tiles), options)


def _is_group(owner: Array, groups: int) -> Array:
    return (owner >= 1) & (owner <= groups)


def _body(*refs: Ref, groups: int, k: int, k_axis: int) -> None:
    edges, owners, row_tiles, lhs, rhs, existing, out, total = refs
    step, ki = pl.program_id(1), pl.program_id(2)
    owner, (tm, tk) = owners[step], lhs.shape
    is_group, (whole_tiles, rest) = _is_group(owner, groups), divmod(k, tk)

    @pl.when(ki == 0)
    def _start() -> None:
        total[...] = jnp.zeros_like(total)

    if existing is not None:

        @pl.when((ki == 0) & ~is_group)
        def _keep_existing() -> None:
            total[...] = existing[...].astype(jnp.float32)

    if whole_tiles:

        @pl.when(is_group & (ki < whole_tiles))
        def _add_tile() -> None:
            total[...] += dot(lhs[...], rhs[...], k_axis)

    if rest:

        @pl.when(is_group & (ki == whole_tiles))
        def _add_rest() -> None:
            a, b = masked(lhs[...], 1, 0, rest), masked(rhs[...], k_axis, 0, rest)
            total[...] += dot(a.astype(lhs.dtype), b.astype(rhs.dtype), k_axis)

    @pl.when(ki == pl.cdiv(k, tk) - 1)
    def _store_own_rows() -> None:
        first = row_tiles[step] * tm
        own = within(out.shape, 0, edges[owner] - first, edges[owner + 1] - first)
        out[...] = lax.select(own, total[...], out[...].astype(jnp.float32)).astype(out.dtype)


def _in_xla(lhs: Array, rhs: Array, existing: Array | None, edges: Array, k_axis: int) -> Array:
    out = jnp.zeros((), jnp.float32) if existing is None else existing
    for owner, matrix in enumerate(rhs, start=1):
        own = within((len(lhs), 1), 0, edges[owner], edges[owner + 1])
        out = jnp.where(own, dot(lhs, matrix, k_axis), out)
    return out
