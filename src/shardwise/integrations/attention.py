"""`attn_implementation="shardwise"`: transformers' eager attention around the fused softmax."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError
from shardwise.model import facts
from shardwise.model.attention import softmax_attention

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
    out, weights = softmax_attention(
        query,
        key,
        value,
        _softmax_mask(attention_mask, position_bias),
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        causal=causal,
        window=sliding_window if causal and sliding_window else None,
        softcap=softcap,
        sink=s_aux,
        dropout=dropout if module.training else 0.0,
    )
    return out.transpose(1, 2).contiguous(), weights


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
    if getattr(config, "model_type", None) not in facts.NEED_NO_MASK:
        return False
    # A static cache ends in unwritten keys, so its diagonal is not the bottom-right one.
    if isinstance(q_offset, Tensor) or q_offset + q_length != kv_offset + kv_length:
        return False
    if attention_mask is None:
        return True
    if torch.compiler.is_compiling() or attention_mask.is_meta:
        return False
    return attention_mask.shape[-1] >= kv_offset + kv_length and bool(attention_mask.all())
