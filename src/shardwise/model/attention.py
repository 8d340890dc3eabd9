"""Attention behind transformers' interface: around our softmax, and over packed documents.

Shapes: B rows, S tokens a row, A heads, D head size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardwise.errors import UsageError
from shardwise.model import documents
from shardwise.ops.softmax import scaled_softmax

# Arguments that eager attention does not read either. Its window comes from the mask.
_OF_NO_EFFECT = frozenset(
    {"cache_position", "is_causal", "output_attentions", "output_hidden_states"}
    | {"output_router_logits", "position_ids", "return_dict", "sliding_window", "use_cache"}
)
_EVERYTHING = (slice(None), slice(0, None))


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


def register_packed_attention() -> str:
    """Returns the name to give transformers."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = "shardwise_packed"
    AttentionInterface.register(name, packed_attention)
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
    **others: Any,
) -> tuple[Tensor, None]:
    """Causal within each document."""
    for name in (name for name, value in others.items() if value is not None):
        if name not in _OF_NO_EFFECT:
            raise UsageError(f"its attention takes `{name}`")
    if dropout or not isinstance(attention_mask, CausalMask):
        raise UsageError("its attention has a mask of its own")
    batch, (rows, _heads, length, _size) = documents.current.get(), query.shape
    q, k, v = (x_BASD.transpose(1, 2).flatten(0, 1) for x_BASD in (query, key, value))
    options = {"scale": scaling or None, "window": attention_mask.window, "softcap": softcap}
    packing = batch.packing(attention_mask.chunk)
    out = batch.shard.attention(q, k, v, packing, rows, sink=s_aux, **options)
    return out.unflatten(0, (rows, length)), None
