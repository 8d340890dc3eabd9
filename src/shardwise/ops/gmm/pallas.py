"""Grouped matmul in Pallas, on torch's tensors. `reference` gives the meanings.

On the CPU the kernels are interpreted. On TorchTPU's device, its `jax_op` compiles them.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import jax
import torch
from jax import Array
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from shardwise.ops.gmm import reference
from shardwise.ops.gmm.library import is_transposed
from shardwise.ops.gmm.trial import trial
from shardwise.ops.pallas import matmul, tiles
from shardwise.ops.pallas.launch import Options
from shardwise.ops.quantized import Weight, decoded
from shardwise.ops.tiling import checked_tiling
from shardwise.ops.trial import Inputs, fault


def gmm(
    lhs: Tensor,
    rhs: Weight,
    bounds: Tensor,
    existing: Tensor | None,
    out_dtype: torch.dtype,
    tiling: Sequence[int] | None = None,
) -> Tensor:
    if out_dtype == torch.float64:
        out = gmm(lhs, rhs, bounds, None, torch.float32, tiling).double()
        if existing is None:
            return out
        row = torch.arange(len(lhs), device=lhs.device)[:, None]
        return out.where((row >= bounds[0]) & (row < bounds[-1]), existing).contiguous()
    rhs = decoded(rhs, lhs.dtype)
    # JAX has no strides. Handing over the order in memory saves a copy of the weights.
    transposed = is_transposed(rhs)
    operands = lhs, rhs.mT if transposed else rhs, existing, bounds.int()
    return _call(_gmm, operands, out_dtype, tiling, transposed)


def tgmm(
    lhs: Tensor,
    rhs: Tensor,
    bounds: Tensor,
    existing: Tensor | None,
    out_dtype: torch.dtype,
    tiling: Sequence[int] | None = None,
) -> Tensor:
    if out_dtype == torch.float64:
        out = tgmm(lhs, rhs, bounds, None, torch.float32, tiling).double()
        return out if existing is None else out.add_(existing)
    return _call(_tgmm, (lhs.T, rhs, existing, bounds.int()), out_dtype, tiling)


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if not _is_tpu(device):
        return None if device.type == "cpu" else "it takes tensors on a TPU or the CPU"
    # The smallest tiles, so that small inputs cross their edges.
    small = (128, 128, 128)
    kernels = SimpleNamespace(gmm=partial(gmm, tiling=small), tgmm=partial(tgmm, tiling=small))
    inputs = Inputs(device, dtype, height=128, depth=400, width=144)
    return fault(trial, kernels, reference, inputs, f"JAX {jax.__version__}")


# `jax_op` makes its schema from these annotations, and all that is not an Array static.
def _gmm(
    lhs: Array,
    rhs: Array,
    existing: Array | None,
    bounds: Array,
    out_dtype: str,
    tiling: list[int] | None,
    chip: str,
    transposed: bool,
) -> Array:
    return matmul.gmm(lhs, rhs, existing, bounds, transposed, out_dtype, _options(tiling, chip))


def _tgmm(
    lhs: Array,
    rhs: Array,
    existing: Array | None,
    bounds: Array,
    out_dtype: str,
    tiling: list[int] | None,
    chip: str,
) -> Array:
    return matmul.tgmm(lhs, rhs, existing, bounds, out_dtype, _options(tiling, chip))


def _options(tiling: list[int] | None, chip: str) -> Options:
    return Options(tiles.named_chip(chip), checked_tiling(tiling))


def _call(
    function: Callable[..., Array],
    operands: tuple[Any, ...],
    out_dtype: torch.dtype,
    tiling: Sequence[int] | None,
    *rest: bool,
) -> Tensor:
    static = str(out_dtype).removeprefix("torch."), tiling and list(tiling)
    if _is_tpu(operands[0].device):
        return _as_tpu_op(function)(*operands, *static, _chip(), *rest)
    arrays = (t if t is None else jax.dlpack.from_dlpack(t.detach().contiguous()) for t in operands)
    # A copy, since torch cannot resize or reuse JAX's memory.
    return from_dlpack(function(*arrays, *static, "", *rest).block_until_ready()).clone()


def _is_tpu(device: torch.device) -> bool:
    return device.type == "tpu"


@cache
def _chip() -> str:
    """Asked of TorchTPU. Asking JAX would start a second runtime, which would want the chip too."""
    version = torch.get_device_module("tpu").get_device_name().removeprefix("TPU ")
    return "7x" if version == "v7" else version


@cache
def _as_tpu_op(function: Callable[..., Array]) -> Callable[..., Tensor]:
    name = f"shardwise::pallas{function.__name__}"
    return torch.get_device_module("tpu").pallas.jax_op(name, function)
