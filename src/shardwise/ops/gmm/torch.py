"""Grouped matmul on torch's `grouped_mm`, for a GPU where Triton fails. See `reference`.

Each product reads the bounds once. What `grouped_mm` refuses is multiplied a group at a time.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from shardwise.ops.gmm import reference
from shardwise.ops.quantized import Weight, decoded

_MOST_GROUPS = 1023


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type in ("cpu", "cuda") else "it takes tensors on a CPU or a CUDA device"


def gmm(
    lhs: Tensor, rhs: Weight, bounds: Tensor, existing: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    on_host, rhs = bounds.cpu(), decoded(rhs, lhs.dtype)
    if not _applies(lhs.dtype, out_dtype, on_host, *rhs.shape[1:]):
        return reference.gmm(lhs, rhs, on_host, existing, out_dtype)
    rows = slice(int(on_host[0]), int(on_host[-1]))
    rhs = _dense(rhs.mT).mT if rhs.stride(1) == 1 else _dense(rhs)
    product = F.grouped_mm(_dense(lhs[rows]), rhs, offs=_ends(bounds))
    if len(product) == len(lhs):
        return product
    out = lhs.new_zeros(len(lhs), rhs.shape[2])
    if existing is not None:
        out.copy_(existing)
    out[rows] = product
    return out


def tgmm(
    lhs: Tensor, rhs: Tensor, bounds: Tensor, existing: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    on_host = bounds.cpu()
    if existing is not None or not _applies(lhs.dtype, out_dtype, on_host, len(lhs), rhs.shape[1]):
        return reference.tgmm(lhs, rhs, on_host, existing, out_dtype)
    rows = slice(int(on_host[0]), int(on_host[-1]))
    out = F.grouped_mm(_dense(lhs.T[rows]).T, _dense(rhs[rows]), offs=_ends(bounds))
    # Not every torch writes the product of an empty group.
    return out.masked_fill_((bounds.diff() == 0)[:, None, None], 0)


def _applies(dtype: torch.dtype, out_dtype: torch.dtype, bounds: Tensor, *widths: int) -> bool:
    has_work = bool(bounds[0] < bounds[-1]) and len(bounds) - 1 <= _MOST_GROUPS
    return has_work and dtype == out_dtype == torch.bfloat16 and not any(n % 8 for n in widths)


def _ends(bounds: Tensor) -> Tensor:
    return (bounds[1:] - bounds[0]).int()


def _dense(x: Tensor) -> Tensor:
    is_dense = x.is_contiguous() and not x.data_ptr() % 16 and 1 not in x.shape
    return x if is_dense else x.clone(memory_format=torch.contiguous_format)
