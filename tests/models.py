"""Tiny transformers models of every supported family, with sizes that never coincide."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_MOE = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
_EXTRA = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "phi3": {},
    "mixtral": {**_MOE, "num_local_experts": 5},
    "qwen3_moe": {**_MOE, "num_experts": 5, "moe_intermediate_size": 14, "mlp_only_layers": [0]},
    "olmoe": {**_MOE, "num_experts": 5},
    "granitemoe": {
        **_MOE,
        "num_local_experts": 5,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
}
FAMILY_NAMES = tuple(_EXTRA)


def tiny_config(family, **overrides):
    common = {
        "vocab_size": 101,
        "hidden_size": 48,
        "intermediate_size": 22,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return AutoConfig.for_model(family, **{**common, **_EXTRA.get(family, {}), **overrides})


def tiny_model(family, seed=0, **overrides):
    """Biases and norms are random too: at their initial 0 and 1 they would hide mistakes."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model
