"""gmm and tgmm on JAX arrays of any size and floating dtype. Each one's gradients call the two."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from shardwise.ops.pallas.group_sum import group_sum
from shardwise.ops.pallas.launch import Options, within
from shardwise.ops.pallas.row_product import row_product

_Saved = tuple[Array, Array, Array | None, Array]
_Gradients = tuple[Array, Array, Array | None, None]


def gmm(
    lhs: Array,
    rhs: Array,
    existing: Array | None,
    bounds: Array,
    transposed: bool,
    out_dtype: DTypeLike,
    options: Options,
) -> Array:
    """[m, k] x [g, k, n] -> [m, n], or with rhs as [g, n, k]. `existing` has the output's dtype."""
    shape = len(lhs), rhs.shape[1 if transposed else 2]
    if not (lhs.size and rhs.size):
        return jnp.zeros(shape, out_dtype) if existing is None else _outside(existing, bounds)
    operands = _for_kernel(lhs, rhs, existing, bounds)
    return _gmm(*operands, transposed, _on_chip(out_dtype), options).astype(out_dtype)


def tgmm(
    lhs: Array,
    rhs: Array,
    existing: Array | None,
    bounds: Array,
    out_dtype: DTypeLike,
    options: Options,
) -> Array:
    """[m, k] and [m, n] -> [g, k, n], plus `existing`, which has the output's dtype."""
    shape = len(bounds) - 1, lhs.shape[1], rhs.shape[1]
    if not (lhs.size and rhs.size and shape[0]):
        return jnp.zeros(shape, out_dtype) if existing is None else existing
    operands = _for_kernel(lhs, rhs, existing, bounds)
    return _tgmm(*operands, _on_chip(out_dtype), options).astype(out_dtype)


def _on_chip(dtype: DTypeLike) -> np.dtype[Any]:
    """Mosaic cannot load fp16, and says so only on a TPU."""
    return jnp.dtype(jnp.bfloat16 if jnp.dtype(dtype) == jnp.bfloat16 else jnp.float32)


def _for_kernel(lhs: Array, rhs: Array, existing: Array | None, bounds: Array) -> _Saved:
    """The operands in a kernel's dtypes, and under shard_map all varying over the same axes."""
    dtype = _on_chip(lhs.dtype if lhs.dtype == rhs.dtype else jnp.float32)
    if existing is not None:
        existing = existing.astype(_on_chip(existing.dtype))
    operands = lhs.astype(dtype), rhs.astype(dtype), existing, bounds
    every = frozenset().union(*map(_varying, jax.tree.leaves(operands)))

    def vary(array: Array) -> Array:
        # The gradient of this cast is the sum over devices that a replicated operand needs.
        missing = tuple(sorted(every - _varying(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, operands)


def _varying(array: Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _outside(rows: Array, bounds: Array) -> Array:
    """Zero in the groups' rows."""
    return jnp.where(within(rows.shape, 0, bounds[0], bounds[-1]), 0, rows)


_gmm: Any = jax.custom_vjp(row_product, nondiff_argnums=(4, 5, 6))
_tgmm: Any = jax.custom_vjp(group_sum, nondiff_argnums=(4, 5))


def _forward(function: Any, *arguments: Any) -> tuple[Array, _Saved]:
    lhs, rhs, existing, bounds = arguments[:4]
    # Of `existing`, the gradient needs to know only whether there was one.
    return function(*arguments), (lhs, rhs, None if existing is None else bounds, bounds)


def _gmm_backward(
    transposed: bool, _: object, options: Options, saved: _Saved, grad: Array
) -> _Gradients:
    lhs, rhs, existing, bounds = saved
    rounded = grad.astype(lhs.dtype)
    pair = (rounded, lhs) if transposed else (lhs, rounded)
    return (
        _gmm(rounded, rhs, None, bounds, not transposed, lhs.dtype, options.for_gradient(0)),
        _tgmm(*pair, None, bounds, rhs.dtype, options.for_gradient(1)),
        None if existing is None else _outside(grad, bounds),
        None,
    )


def _tgmm_backward(_: object, options: Options, saved: _Saved, grad: Array) -> _Gradients:
    lhs, rhs, existing, bounds = saved
    rounded = grad.astype(lhs.dtype)
    return (
        _gmm(rhs, rounded, None, bounds, True, lhs.dtype, options.for_gradient(0)),
        _gmm(lhs, rounded, None, bounds, False, rhs.dtype, options.for_gradient(1)),
        None if existing is None else grad,
        None,
    )


_gmm.defvjp(functools.partial(_forward, _gmm), _gmm_backward)
_tgmm.defvjp(functools.partial(_forward, _tgmm), _tgmm_backward)
