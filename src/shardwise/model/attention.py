"""Attention behind transformers' interface: around our softmax, and over packed documents.

Shapes: B rows, S tokens a row, N documents of equal length L, A heads, D head size.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.errors import UsageError
from shardwise.model import documents
from shardwise.ops import dense
from shardwise.ops.softmax import scaled_softmax

# Queries taken at once under a sliding window. The mask is this tall.
_WINDOW_BLOCK = 512
# torch's CPU kernel skips hidden keys only 512 at a time, so at these lengths short blocks pay.
_CPU_BLOCK, _CPU_BLOCKED_LENGTHS = 128, range(256, 768)
# Arguments that eager attention does not read either. Its window comes from the mask.
_OF_NO_EFFECT = frozenset(
    {"cache_position", "is_causal", "output_attentions", "output_hidden_states"}
    | {"output_router_logits", "position_ids", "return_dict", "sliding_window", "use_cache"}
)
_EVERYTHING = (slice(None), slice(0, None))

Attend = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]


def softmax_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    sink: Tensor | None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The output [B, A, queries, D] and the weights. `window` counts the query's own key."""
    scores = _grouped_matmul(query, key.transpose(2, 3))
    if softcap is not None:
        scores, scale = torch.tanh(scores * (scale / softcap)), softcap
    reach = None if window is None else (window - 1, 0)
    weights = scaled_softmax(scores, mask, scale, causal=causal, window=reach, sink=sink)
    weights = weights.to(value.dtype)
    if dropout:
        weights = F.dropout(weights, dropout)
    return _grouped_matmul(weights, value), weights


def _grouped_matmul(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Stacks the rows of the heads that share keys and values, which then need no repeating."""
    batch, heads, rows, width = per_query_head.shape
    kv_heads = per_kv_head.shape[1]
    if heads == kv_heads:
        return torch.matmul(per_query_head, per_kv_head)
    stacked = per_query_head.reshape(batch, kv_heads, heads // kv_heads * rows, width)
    product = torch.matmul(stacked, per_kv_head)
    return product.reshape(product.shape[0], heads, rows, product.shape[-1])


@dataclass(frozen=True)
class CausalMask:
    """What transformers' mask would say within a document, with no S x S tensor."""

    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: Any) -> "CausalMask":
        """Models select the queries whose logits are wanted, which in training is all of them."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in _EVERYTHING for part in parts):
            raise UsageError("its attention has a mask of its own")
        return self


def register_packed_attention(kernel: str) -> str:
    """Returns the name to give transformers."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = f"shardwise_packed_{'fused' if kernel == 'sdpa' else 'softmax'}"
    AttentionInterface.register(name, functools.partial(packed_attention, kernel))
    AttentionMaskInterface.register(name, describe_mask)
    return name


def describe_mask(
    *, config: Any = None, local_size: int | None = None, use_vmap: bool = False, **others: Any
) -> CausalMask | None:
    """None for a mask that is not causal, which a model may make and never use."""
    if use_vmap or "allow_is_bidirectional_skip" in others:
        return None
    is_chunked = local_size == getattr(config, "attention_chunk_size", None)
    return CausalMask(chunk=local_size) if is_chunked else CausalMask(window=local_size)


def packed_attention(
    kernel: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    planned_device: torch.device | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Causal within each document. `planned_device` makes the choices for meta tensors."""
    for name in (name for name, value in others.items() if value is not None):
        if name not in _OF_NO_EFFECT:
            raise UsageError(f"its attention takes `{name}`")
    if dropout or not isinstance(attention_mask, CausalMask):
        raise UsageError("its attention has a mask of its own")
    device, scale = planned_device or query.device, scaling or query.shape[-1] ** -0.5
    attend: Attend = functools.partial(_fused, scale)
    if kernel != "sdpa" or softcap is not None or s_aux is not None:
        attend = functools.partial(_around_softmax, scale, softcap, s_aux)
    lengths = documents.current.get().lengths
    if chunk := attention_mask.chunk:
        lengths = [piece for length in lengths for piece in documents.pieces(length, chunk)]
    rows, _heads, length, _size = query.shape
    runs = [(len(list(same)), size) for size, same in itertools.groupby(lengths)]
    # Where torch's 16-bit matmuls are slow, its 16-bit attention is too.
    dtype = torch.float32 if dense.is_faster(device, query.dtype) else query.dtype
    split = (
        x_BASD.to(dtype).transpose(1, 2).flatten(0, 1).split([n * size for n, size in runs])
        for x_BASD in (query, key, value)
    )
    outputs = []
    for run, *operands in zip(runs, *split, strict=True):
        q_NALD, k_NALD, v_NALD = (x.unflatten(0, run).transpose(1, 2) for x in operands)
        out_NALD = _in_blocks(attend, q_NALD, k_NALD, v_NALD, attention_mask.window, device)
        outputs.append(out_NALD.transpose(1, 2).flatten(0, 1))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.unflatten(0, (rows, length)).to(query.dtype).contiguous(), None


def _in_blocks(
    attend: Attend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    device: torch.device,
) -> Tensor:
    length, height = query.shape[2], _WINDOW_BLOCK
    if device.type == "cpu" and length in _CPU_BLOCKED_LENGTHS:
        # A window that hides nothing, the same for all these lengths so that they share a mask.
        widest = _CPU_BLOCKED_LENGTHS.stop
        window, height = min(window or widest, widest), _CPU_BLOCK
    elif window is None or window >= length:
        return attend(query, key, value, None)
    outputs, start = [], 0
    for block in query.split(height, dim=2):
        seen = slice(max(start - window + 1, 0), start + block.shape[2])
        outputs.append(attend(block, key[:, :, seen], value[:, :, seen], window))
        start += block.shape[2]
    return torch.cat(outputs, dim=2)


def _fused(scale: float, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    mask, width = None, value.shape[-1]
    if window is not None:
        queries, keys = query.shape[2], key.shape[2]
        height = _CPU_BLOCK if queries <= _CPU_BLOCK else _WINDOW_BLOCK
        mask = _band(height, window, query.dtype, query.device)[-queries:, -keys:]
    # On CUDA only flash attention takes grouped queries; torch would fall back to S x S scores.
    if query.is_cuda and (mask is not None or query.dtype == torch.float32):
        key, value = _repeated(key, query), _repeated(value, query)
    # It would also do so for values that are narrower than the keys, as in latent attention.
    if width < key.shape[-1]:
        value = F.pad(value, (0, key.shape[-1] - width))
    out = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return out if out.shape[-1] == width else out[..., :width]


def _around_softmax(
    scale: float,
    softcap: float | None,
    sink: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
) -> Tensor:
    return softmax_attention(
        query, key, value, scale=scale, causal=True, window=window, softcap=softcap, sink=sink
    )[0]


def _repeated(x: Tensor, query: Tensor) -> Tensor:
    """One copy of each key or value head for every query head in its group."""
    copies = query.shape[1] // x.shape[1]
    return x.unsqueeze(2).expand(-1, -1, copies, -1, -1).flatten(1, 2)


@functools.lru_cache(maxsize=4)
def _band(height: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The additive mask of a whole block. Any other block's is its bottom right corner."""
    visible = torch.ones(height, height + window - 1, dtype=torch.bool, device=device)
    visible = visible.triu().tril(window - 1)
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)
