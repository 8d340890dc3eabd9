"""`attn_implementation="shardwise"`: transformers' eager attention around the fused softmax."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError
from shardwise.ops.softmax import scaled_softmax

# These models hand their mask to the attention function unread, with the window that it stands
# for, so it can be left out. Others may add it to scores of their own, and always get one.
MODELS_THAT_NEED_NO_MASK = (
    "gemma2",
    "gpt_oss",
    "granitemoe",
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)
# Arguments that change the result, and so cannot be ignored as the others are.
_UNSUPPORTED = {
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "a sink for each query",
}


def register(name: str) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, attention)
    # Without this one, transformers would drop every mask.
    AttentionMaskInterface.register(name, attention_mask)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, Tensor]:
    """The output [batch, sq, heads, width] and the weights [batch, heads, sq, sk].

    A mask says all that is hidden. Without one, `is_causal` and `sliding_window` do.
    """
    for name, purpose in _UNSUPPORTED.items():
        if extras.get(name) is not None:
            raise UsageError(
                f"{type(module).__name__} passes `{name}` for {purpose}, which "
                'attn_implementation="shardwise" does not compute. Use "eager".'
            )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    causal = bool(is_causal) and attention_mask is None
    window = (sliding_window - 1, 0) if causal and sliding_window else None

    scores = _grouped_matmul(query, key.transpose(2, 3))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if softcap is not None:
        scores, scale = torch.tanh(scores * (scale / softcap)), softcap
    mask = _softmax_mask(attention_mask, position_bias)
    weights = scaled_softmax(scores, mask, scale, causal=causal, window=window, sink=s_aux)
    weights = weights.to(value.dtype)
    if dropout and module.training:
        weights = nn.functional.dropout(weights, dropout)
    return _grouped_matmul(weights, value).transpose(1, 2).contiguous(), weights


def _grouped_matmul(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Stacks the rows of the heads that share keys and values, which then need no repeating."""
    batch, heads, rows, width = per_query_head.shape
    kv_heads = per_kv_head.shape[1]
    if heads == kv_heads:
        return torch.matmul(per_query_head, per_kv_head)
    stacked = per_query_head.reshape(batch, kv_heads, heads // kv_heads * rows, width)
    product = torch.matmul(stacked, per_kv_head)
    return product.reshape(product.shape[0], heads, rows, product.shape[-1])


def _softmax_mask(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None:
        return bias
    if mask.is_floating_point():
        return mask if bias is None else mask + bias
    hidden = mask == 0  # A user's own bool mask is true where a key is seen.
    return hidden if bias is None else torch.where(hidden, -torch.inf, bias)


def attention_mask(**arguments: Any) -> Tensor | None:
    """Eager attention's additive mask, or None where `causal` and `window` say the same."""
    from transformers.masking_utils import eager_mask

    return None if _is_a_plain_band(**arguments) else eager_mask(**arguments)


def _is_a_plain_band(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = False,
    config: Any = None,
    **_: Any,
) -> bool:
    # transformers forbids the skip for packed documents and other patterns.
    if not allow_is_causal_skip or getattr(config, "use_bidirectional_attention", False):
        return False
    if getattr(config, "model_type", None) not in MODELS_THAT_NEED_NO_MASK:
        return False
    # A static cache ends in unwritten keys, so its diagonal is not the bottom-right one.
    if isinstance(q_offset, Tensor) or q_offset + q_length != kv_offset + kv_length:
        return False
    if attention_mask is None:
        return True
    if torch.compiler.is_compiling() or attention_mask.is_meta:
        return False
    return attention_mask.shape[-1] >= kv_offset + kv_length and bool(attention_mask.all())
