"""The ops on torchax's tensors, which hold JAX arrays. The public functions have checked them.

torch.library's ops cannot take these tensors, and they have no strides to say that a weight is
transposed. So the Pallas functions are called directly, and JAX traces and differentiates them.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torchax import interop

from shardwise.errors import UsageError
from shardwise.ops.pallas import experts as layer
from shardwise.ops.pallas import matmul
from shardwise.ops.pallas.launch import Options
from shardwise.ops.pallas.schedule import group_bounds
from shardwise.ops.pallas.tiles import current_chip


def gmm(
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    offset: Tensor | None,
    existing: Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
    tiling: tuple[int, int, int] | None,
    transposed: bool,
) -> Tensor:
    """`rhs` is [g, k, n]. `transposed` says that it is the transpose of the caller's array."""
    options = _options(backend, tiling, lhs.dtype, out_dtype)
    bounds = _bounds(sizes, offset, len(rhs), len(lhs))
    rows, weights, rest, dtype = interop.jax_view((lhs, rhs, existing, out_dtype))
    # XLA cancels the two transposes.
    weights = weights.mT if transposed else weights
    return interop.torch_view(matmul.gmm(rows, weights, rest, bounds, transposed, dtype, options))


def tgmm(
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor,
    offset: Tensor | None,
    existing: Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
    tiling: tuple[int, int, int] | None,
    groups: int,
) -> Tensor:
    options = _options(backend, tiling, lhs.dtype, out_dtype)
    bounds = _bounds(sizes, offset, groups, len(rhs))
    left, right, rest, dtype = interop.jax_view((lhs, rhs, existing, out_dtype))
    return interop.torch_view(matmul.tgmm(left.T, right, rest, bounds, dtype, options))


def experts(
    routed: tuple[Tensor, Tensor, Tensor],
    projections: Sequence[tuple[Tensor, Tensor | None, Tensor | None]],
    scale: float,
    activation: str,
    backend: str | None,
) -> Tensor:
    options = _options(backend, None, routed[0].dtype)
    x, ids, weights = interop.jax_view(routed)
    gate_up, down = (layer.Projection(*interop.jax_view(each)) for each in projections)
    out = layer.experts(x, ids, weights, gate_up, down, scale, activation, options)
    return interop.torch_view(out)


def _options(
    backend: str | None, tiling: tuple[int, int, int] | None, *dtypes: torch.dtype
) -> Options:
    if backend not in (None, "pallas"):
        raise UsageError(f"backend={backend!r} cannot take torchax's tensors. Pass backend=None.")
    if torch.float64 in dtypes:
        raise UsageError("Under torchax there are no float64 kernels. Use float32.")
    return Options(current_chip(), tiling)


def _bounds(sizes: Tensor, offset: Tensor | None, groups: int, rows: int) -> jax.Array:
    first = 0 if offset is None else _integers(offset)
    return group_bounds(_integers(sizes), first, groups, rows)


def _integers(tensor: Tensor) -> jax.Array:
    """Sizes and offsets may be on the CPU, as with any other device."""
    return jnp.asarray(tensor.tolist(), jnp.int32) if tensor.is_cpu else interop.jax_view(tensor)
