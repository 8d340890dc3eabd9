"""Grouped matmul in Triton. `reference` gives the meanings."""

import sys

import torch
from torch import Tensor

from shardwise.ops.gmm import reference
from shardwise.ops.gmm.trial import trial
from shardwise.ops.quantized import Weight
from shardwise.ops.triton import first_use, row_product
from shardwise.ops.triton.group_sum import group_sum
from shardwise.ops.triton.row_product import Epilogue
from shardwise.ops.triton.schedule import Groups
from shardwise.ops.triton.tile import store_tile


def gmm(
    lhs: Tensor, rhs: Weight, bounds: Tensor, existing: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    rhs = first_use.readable(trial, sys.modules[__name__], reference, rhs, lhs.dtype)
    out = lhs.new_empty(len(lhs), rhs.shape[2], dtype=out_dtype)
    if existing is not None:
        out.copy_(existing)
    epilogue = Epilogue(store_tile, (out,), covers_rest=existing is None)
    row_product.launch(row_product.prepare(lhs, None, rhs, Groups(bounds, len(lhs))), epilogue)
    return out


def tgmm(
    lhs: Tensor, rhs: Tensor, bounds: Tensor, existing: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    if out_dtype != torch.float64:
        return group_sum(lhs.T, None, rhs, None, bounds, existing, out_dtype)
    # The kernel would round `existing` to fp32.
    out = group_sum(lhs.T, None, rhs, None, bounds, None, torch.float32).double()
    return out if existing is None else out.add_(existing)


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return first_use.obstacle(trial, sys.modules[__name__], reference, device, dtype)
