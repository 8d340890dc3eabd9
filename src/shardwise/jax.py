"""Grouped matmul on JAX arrays, with the arguments of JAX's megablox. Change only the import.

The kernels are compiled on a TPU and interpreted anywhere else. `docs/tpu.md` describes them, and
`docs/coming-from.md` lists what differs from megablox.
"""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.tpu import InterpretParams
from jax.typing import ArrayLike, DTypeLike

from shardwise.errors import UsageError
from shardwise.ops.pallas import matmul
from shardwise.ops.pallas.launch import Options, Tiling
from shardwise.ops.pallas.schedule import group_bounds
from shardwise.ops.pallas.tiles import current_chip
from shardwise.ops.tiling import Unset, checked_tiling

__all__ = ["gmm", "tgmm"]

_UNSET = Unset((128, 128, 128))
_FLOATS = ("float32", "bfloat16", "float16")
_INTEGERS = ("int32", "int64")


def gmm(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    tiling: Tiling | Sequence[Tiling] = _UNSET,
    group_offset: ArrayLike | None = None,
    existing_out: ArrayLike | None = None,
    transpose_rhs: bool = False,
    interpret: bool | InterpretParams = False,
) -> Array:
    """Multiply each group of consecutive rows by its own matrix: [m, k] x [g, k, n] -> [m, n].

    Args:
        lhs: The rows, sorted by group.
        rhs: One matrix per local group; [g, n, k] with `transpose_rhs`.
        group_sizes: Each group's row count. The host never reads them, so they are clamped.
        preferred_element_type: The output's dtype.
        tiling: The tile sizes along m, k and n, or a function from (m, k, n) to them. Three such
            tilings serve this product, the gradient of `lhs` and that of `rhs`. Left out, or None,
            tiles are fitted to the chip.
        group_offset: The group that `rhs[0]` belongs to.
        existing_out: Supplies the rows that are in no local group, which are otherwise zero.
        interpret: Interprets on a TPU too. `InterpretParams` picks JAX's TPU interpreter.
    """
    lhs = _array("lhs", lhs, "m, k", _FLOATS)
    rhs = _array("rhs", rhs, "g, n, k" if transpose_rhs else "g, k, n", _FLOATS)
    n, k = rhs.shape[1:] if transpose_rhs else rhs.shape[:0:-1]
    if k != lhs.shape[1]:
        raise UsageError(
            f"lhs {list(lhs.shape)} and rhs {list(rhs.shape)} differ in k. lhs is [m, k], and "
            "rhs is [g, k, n], or [g, n, k] with transpose_rhs=True."
        )
    existing = _existing(existing_out, (len(lhs), n), preferred_element_type)
    bounds = _bounds(group_sizes, group_offset, len(rhs), len(lhs))
    options = _options(tiling, interpret)
    return matmul.gmm(lhs, rhs, existing, bounds, transpose_rhs, preferred_element_type, options)


def tgmm(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    preferred_element_type: DTypeLike = jnp.float32,
    tiling: Tiling | Sequence[Tiling] = _UNSET,
    group_offset: ArrayLike | None = None,
    num_actual_groups: int | None = None,
    existing_out: ArrayLike | None = None,
    interpret: bool | InterpretParams = False,
) -> Array:
    """Sum over each group's rows apart: [k, m] x [m, n] -> [g, k, n], the gradient of `gmm`'s rhs.

    Args:
        group_offset: The first group to compute.
        num_actual_groups: How many groups to compute. By default as many as `group_sizes` has,
            and those that `group_offset` pushes past its end are empty.
        existing_out: Is added to the result.

    The other arguments are those of `gmm`.
    """
    lhs, rhs = _array("lhs", lhs, "k, m", _FLOATS), _array("rhs", rhs, "m, n", _FLOATS)
    if lhs.shape[1] != len(rhs):
        raise UsageError(
            f"lhs {list(lhs.shape)} and rhs {list(rhs.shape)} differ in m. "
            "tgmm multiplies [k, m] by [m, n]."
        )
    bounds = _bounds(group_sizes, group_offset, num_actual_groups, len(rhs))
    shape = len(bounds) - 1, len(lhs), rhs.shape[1]
    existing = _existing(existing_out, shape, preferred_element_type)
    options = _options(tiling, interpret)
    return matmul.tgmm(lhs.T, rhs, existing, bounds, preferred_element_type, options)


def _array(name: str, value: ArrayLike, dims: str, dtypes: tuple[str, ...]) -> Array:
    array = jnp.asarray(value)
    if array.ndim != dims.count(",") + 1:
        raise UsageError(f"{name} has shape {list(array.shape)}, but must have shape [{dims}].")
    _check_dtype(name, array.dtype, dtypes)
    return array


def _check_dtype(name: str, dtype: DTypeLike, dtypes: tuple[str, ...]) -> None:
    if jnp.dtype(dtype).name not in dtypes:
        raise UsageError(f"{name} is {jnp.dtype(dtype)}: use one of {', '.join(dtypes)}.")


def _existing(value: ArrayLike | None, shape: tuple[int, ...], dtype: DTypeLike) -> Array | None:
    _check_dtype("preferred_element_type", dtype, _FLOATS)
    if value is None:
        return None
    existing = jnp.asarray(value)
    if (existing.shape, existing.dtype) != (shape, dtype):
        raise UsageError(
            f"existing_out is {existing.dtype}{list(existing.shape)}, but must have the output's "
            f"shape and preferred_element_type: {jnp.dtype(dtype)}{list(shape)}."
        )
    return existing


def _bounds(sizes: ArrayLike, offset: ArrayLike | None, groups: int | None, rows: int) -> Array:
    sizes = _array("group_sizes", sizes, "groups", _INTEGERS)
    first = jnp.asarray(0 if offset is None else offset)
    if first.shape not in ((), (1,)):
        raise UsageError(f"group_offset has shape {list(first.shape)}, but must be one integer.")
    _check_dtype("group_offset", first.dtype, _INTEGERS)
    if groups is not None and groups < 0:
        raise UsageError(f"num_actual_groups={groups} is negative: pass a number of groups.")
    return group_bounds(sizes, first, len(sizes) if groups is None else groups, rows)


def _options(tiling: Tiling | Sequence[Tiling], interpret: bool | InterpretParams) -> Options:
    chip = current_chip()
    if not (chip or interpret) and (platform := jax.default_backend()) not in ("cpu", "tpu"):
        message = f"Shardwise's Pallas kernels are for TPUs. On {platform} they are interpreted."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    is_three = isinstance(tiling, Sequence) and len(tiling) == 3 and not jnp.isscalar(tiling[0])
    forward, lhs, rhs = map(_tiling, tiling if is_three else [tiling] * 3)  # type: ignore[arg-type]
    return Options(chip, forward, (lhs, rhs), interpret)


def _tiling(tiling: object) -> Tiling:
    return tiling if callable(tiling) else checked_tiling(tiling)
