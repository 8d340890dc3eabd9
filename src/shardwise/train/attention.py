"""Causal attention over packed documents, one document at a time, so that no S x S mask exists.

Shapes: B rows, S tokens a row, N documents of equal length L, A heads, D head size.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from shardwise.ops import dense
from shardwise.ops.softmax import scaled_softmax
from shardwise.train.micro_batch import MicroBatch

# Queries taken at once under a sliding window. The mask is this tall.
_WINDOW_BLOCK = 512
# torch's CPU kernel skips hidden keys only 512 at a time, so at these lengths short blocks pay.
_CPU_BLOCK, _CPU_BLOCKED_LENGTHS = 128, range(256, 768)

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float, int | None], torch.Tensor]


def register_packed_attention(kernel: str) -> str:
    """Returns the name to give transformers. With no mask function under it, no mask is built."""
    from transformers import AttentionInterface

    name = f"shardwise_packed_{'fused' if kernel == 'sdpa' else 'softmax'}"
    attend = _fused if kernel == "sdpa" else _around_softmax
    AttentionInterface.register(name, functools.partial(_packed_attention, attend))
    return name


def _packed_attention(
    attend: Attend,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    micro_batch: MicroBatch,
    sliding_window: int | None = None,
    planned_device: torch.device | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """`planned_device` is the one whose choices to make on meta tensors."""
    device = planned_device or query.device
    rows, _heads, length, _size = query.shape
    runs = [(len(list(same)), size) for size, same in itertools.groupby(micro_batch.lengths)]
    # Where torch's 16-bit matmuls are slow, its 16-bit attention is too.
    dtype = torch.float32 if dense.is_faster(device, query.dtype) else query.dtype
    split = (
        x_BASD.to(dtype).transpose(1, 2).flatten(0, 1).split([n * size for n, size in runs])
        for x_BASD in (query, key, value)
    )
    outputs = []
    for run, *operands in zip(runs, *split, strict=True):
        q_NALD, k_NALD, v_NALD = (x.unflatten(0, run).transpose(1, 2) for x in operands)
        out_NALD = _in_blocks(attend, q_NALD, k_NALD, v_NALD, scaling, sliding_window, device)
        outputs.append(out_NALD.transpose(1, 2).flatten(0, 1))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.unflatten(0, (rows, length)).to(query.dtype), None


def _in_blocks(
    attend: Attend,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int | None,
    device: torch.device,
) -> torch.Tensor:
    length, height = query.shape[2], _WINDOW_BLOCK
    if device.type == "cpu" and length in _CPU_BLOCKED_LENGTHS:
        # A window that hides nothing, the same for all these lengths so that they share a mask.
        widest = _CPU_BLOCKED_LENGTHS.stop
        window, height = min(window or widest, widest), _CPU_BLOCK
    elif window is None or window >= length:
        return attend(query, key, value, scale, None)
    outputs, start = [], 0
    for block in query.split(height, dim=2):
        seen = slice(max(start - window + 1, 0), start + block.shape[2])
        outputs.append(attend(block, key[:, :, seen], value[:, :, seen], scale, window))
        start += block.shape[2]
    return torch.cat(outputs, dim=2)


def _fused(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
) -> torch.Tensor:
    mask = None
    if window is not None:
        queries, keys = query.shape[2], key.shape[2]
        height = _CPU_BLOCK if queries <= _CPU_BLOCK else _WINDOW_BLOCK
        mask = _band(height, window, query.dtype, query.device)[-queries:, -keys:]
    # On CUDA only flash attention takes grouped queries; torch would fall back to S x S scores.
    if query.is_cuda and (mask is not None or query.dtype == torch.float32):
        key, value = _repeated(key, query), _repeated(value, query)
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )


def _around_softmax(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
) -> torch.Tensor:
    scores = query @ _repeated(key, query).transpose(2, 3)
    reach = None if window is None else (window - 1, 0)
    return scaled_softmax(scores, scale=scale, causal=True, window=reach) @ _repeated(value, query)


def _repeated(x: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """One copy of each key or value head for every query head in its group."""
    copies = query.shape[1] // x.shape[1]
    return x.unsqueeze(2).expand(-1, -1, copies, -1, -1).flatten(1, 2)


@functools.lru_cache(maxsize=4)
def _band(height: int, window: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The additive mask of a whole block. Any other block's is its bottom right corner."""
    visible = torch.ones(height, height + window - 1, dtype=torch.bool, device=device)
    visible = visible.triu().tril(window - 1)
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)
