"""Grouped matmul in plain PyTorch, for any device. Every back end has these two functions.

Operands share one dtype and have any strides. `gmm`'s rhs may be quantized, and may then decode to
a narrower dtype. `bounds` is described in `bounds.py`. `existing` has the output's shape and dtype,
and any strides. The output is fresh and contiguous.
"""

import itertools

import torch
from torch import Tensor

from shardwise.ops.operands import widen
from shardwise.ops.quantized import Weight, decoded


def gmm(
    lhs: Tensor, rhs: Weight, bounds: Tensor, existing: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """[m, k] x [g, k, n] -> [m, n]. Rows in no group come from `existing`, or are zero."""
    out = lhs.new_zeros(len(lhs), rhs.shape[2], dtype=out_dtype)
    if existing is not None:
        out.copy_(existing)
    if _can_read(bounds):
        for group, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
            if start < stop:
                out[start:stop] = _product(lhs[start:stop], rhs[group])
        return out
    for group, inside in enumerate(_membership(bounds, len(lhs))):
        torch.where(inside, _product(lhs, rhs[group]).to(out_dtype), out, out=out)
    return out


def tgmm(
    lhs: Tensor, rhs: Tensor, bounds: Tensor, existing: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """[k, m] x [m, n] -> [g, k, n], plus `existing`."""
    if _can_read(bounds):
        pairs = ((lhs[:, a:b], rhs[a:b]) for a, b in itertools.pairwise(bounds.tolist()))
    else:
        # Both sides are masked, as zero times another group's NaN is not zero.
        masks = _membership(bounds, len(rhs))
        pairs = ((lhs.where(inside.T, 0), rhs.where(inside, 0)) for inside in masks)
    out = lhs.new_empty(len(bounds) - 1, len(lhs), rhs.shape[1], dtype=out_dtype)
    for group, pair in enumerate(pairs):
        product = _product(*pair)
        out[group] = product if existing is None else product + existing[group]
    return out


def _can_read(bounds: Tensor) -> bool:
    """Reading a GPU's memory would stall it, so there each group takes all rows, masked."""
    return bounds.is_cpu


def _membership(bounds: Tensor, rows: int) -> Tensor:
    """[g, m, 1]: whether each row is in each group."""
    row = torch.arange(rows, device=bounds.device)
    return ((bounds[:-1, None] <= row) & (row < bounds[1:, None])).unsqueeze(2)


def _product(lhs: Tensor, rhs: Weight) -> Tensor:
    lhs, rhs = widen(lhs), widen(decoded(rhs, lhs.dtype))
    # Autocast leaves a call with `out` alone.
    return torch.mm(lhs, rhs, out=lhs.new_empty(len(lhs), rhs.shape[1]))
