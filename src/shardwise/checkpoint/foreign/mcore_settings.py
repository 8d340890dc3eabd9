"""What Megatron's arguments and NeMo's configuration have in common."""

from collections.abc import Callable, Mapping
from typing import Any

from shardwise.checkpoint.architecture import (
    MAX_LAYERS,
    Architecture,
    llama3_scaling,
    translate,
)
from shardwise.checkpoint.model import Model
from shardwise.checkpoint.settings import Settings
from shardwise.errors import UsageError

# These change which tensors there are, or the order of their rows, in ways that are not described.
_UNSUPPORTED = (
    *("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"),
    *("moe_single_grouped_weight", "moe_single_grouped_bias", "moe_extended_tp", "moe_latent_size"),
    *("multi_latent_attention", "attention_output_gate", "experimental_attention_variant"),
    *("mtp_num_layers", "is_hybrid_model", "hybrid_override_pattern", "hybrid_layer_pattern"),
    *("heterogeneous_layers_config_path", "heterogeneous_layers_config_encoded_json"),
)
# These leave the tensors alone and change the function, unless they have the value here.
_NEUTRAL = {
    "apply_residual_connection_post_layernorm": False,
    "softmax_type": "vanilla",
    "softmax_scale": None,
    "glu_linear_offset": 0,
    "activation_func_clamp_value": None,
    "qk_l2_norm": False,
    "no_rope_freq": None,
    "window_attn_skip_freq": None,
    "use_mup": False,
}
_NEUTRAL_ROUTER = {
    "moe_router_score_function": "softmax",
    "moe_router_group_topk": None,
    "moe_router_topk_limited_devices": None,
    "moe_router_topk_scaling_factor": 1,
    "moe_apply_probs_on_input": False,
}
_ROTARY_BASE = 10000.0
_SPELLINGS = {
    "head_size": ("kv_channels",),
    "kv_heads": ("num_query_groups",),
    "qk_norm": ("qk_layernorm",),
    "norm": ("normalization",),
    "learned_positions": ("position_embedding_type",),
    "rope_theta": ("rotary_base", "rope_theta"),
    "rope_interleaved": ("rotary_interleaved",),
    "window": ("window_size",),
    "renormalize": ("moe_router_pre_softmax",),
    "sparse_layers": ("moe_layer_freq",),
    "shared_width": ("moe_shared_expert_intermediate_size",),
    "shared_gate": ("moe_shared_expert_gate",),
    "expert_bias": ("moe_router_enable_expert_bias",),
}


def read_common(
    settings: Settings,
    spellings: Mapping[str, tuple[str, ...]],
    *,
    position_type: str,
    peculiar: tuple[str, ...] = (),
    **own: Any,
) -> Architecture:
    """`own` are the fields that the two formats spell differently, as `spellings` says."""
    if refused := settings.unusual(dict.fromkeys(_UNSUPPORTED)):
        raise UsageError(
            f"{settings.label} sets {', '.join(refused)}, which changes how the weights are laid "
            "out and is not supported. Save the checkpoint without it."
        )
    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    fields = {
        "layers": settings.size(
            settings.first("num_layers", "encoder_num_layers"), limit=MAX_LAYERS
        ),
        "hidden": hidden,
        "heads": heads,
        "head_size": settings.size("kv_channels", hidden // heads),
        "mlp_width": settings.size("ffn_hidden_size", 4 * hidden),
        "positions": settings.size(settings.first("max_position_embeddings", "encoder_seq_length")),
        "qk_norm": "each head" if settings.flag("qk_layernorm") else None,
        "learned_positions": position_type == "learned_absolute",
        "rope_theta": _rotary_bases(settings)[0],
        "rope_interleaved": settings.flag("rotary_interleaved") and bool(own["rope_fraction"]),
        "window": _window(settings),
        **own,
    }
    peculiar += settings.unusual(_NEUTRAL)
    if len(set(_rotary_bases(settings))) > 1:
        peculiar += (settings.quote(*_SPELLINGS["rope_theta"]),)
    if position_type not in ("learned_absolute", "rope"):
        peculiar += (f"position_embedding_type={position_type!r}",)
    if fields["experts"]:
        fields |= _read_experts(settings, fields["layers"], fields["mlp_width"])
        peculiar += settings.unusual(_NEUTRAL_ROUTER)
        if settings.get("moe_router_load_balancing_type") == "sinkhorn":
            peculiar += (settings.quote("moe_router_load_balancing_type"),)
    spelled = {name: settings.quote(*keys) for name, keys in {**_SPELLINGS, **spellings}.items()}
    return Architecture(**fields, peculiar=peculiar, spelled=spelled).check(settings.label)


def _rotary_bases(settings: Settings) -> list[float]:
    """Forks such as Megatron-DeepSpeed say rope_theta, and may leave the other at its default."""
    given = (settings.number(key, _ROTARY_BASE) for key in _SPELLINGS["rope_theta"])
    return [base for base in given if base != _ROTARY_BASE] or [_ROTARY_BASE]


def _window(settings: Settings) -> int:
    """Megatron counts the keys before the query, and transformers the query's own too."""
    match settings.get("window_size", (-1, 0)):
        case [int(left), int()] if left >= -1:
            return left + 1
    raise settings.refusal("window_size", "two whole numbers, as in [4095, 0]")


def _read_experts(settings: Settings, layers: int, mlp_width: int) -> dict[str, Any]:
    pattern = settings.get("moe_layer_freq")
    if not isinstance(pattern, list | tuple):
        step = settings.size("moe_layer_freq", 1)
        pattern = [layer % step == 0 for layer in range(layers)]
    elif len(pattern) != layers:
        raise settings.refusal("moe_layer_freq", f"a number, or a list of {layers} zeros and ones")
    shared_width = settings.size("moe_shared_expert_intermediate_size", 0)
    return {
        "expert_width": settings.size("moe_ffn_hidden_size", mlp_width),
        "top_k": settings.size("moe_router_topk", 2),
        "renormalize": not settings.flag("moe_router_pre_softmax"),
        "sparse_layers": tuple(layer for layer, sparse in enumerate(pattern) if sparse),
        "shared_width": shared_width,
        "shared_gate": settings.flag("moe_shared_expert_gate") and bool(shared_width),
        "expert_bias": settings.flag("moe_router_enable_expert_bias"),
    }


def read_scaling(
    settings: Settings, llama3: str, llama3_factor: str, linear: str
) -> dict[str, Any] | None:
    """The arguments are the format's keys."""
    scaling = llama3_scaling(settings.number(llama3_factor, 8)) if settings.flag(llama3) else None
    if (factor := settings.number(linear, 1)) == 1:
        return scaling
    if scaling:
        raise settings.refusal(linear, f"absent when {llama3} is set")
    return {"rope_type": "linear", "factor": factor}


def scaling_factor(architecture: Architecture, kind: str) -> float | None:
    scaling = architecture.rope_scaling or {}
    return scaling.get("factor") if scaling.get("rope_type") == kind else None


def write_common(model: Architecture) -> dict[str, Any]:
    every_layer = len(model.sparse_layers) in (0, model.layers)
    position_type = "rope" if model.rope_fraction else "none"
    return {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.mlp_width,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_size,
        "max_position_embeddings": model.positions,
        "encoder_seq_length": model.positions,
        "layernorm_epsilon": model.norm_epsilon,
        "layernorm_zero_centered_gamma": model.norm_offset,
        "qk_layernorm": bool(model.qk_norm),
        "position_embedding_type": "learned_absolute" if model.learned_positions else position_type,
        "rotary_base": int(model.rope_theta) if model.rope_theta % 1 == 0 else model.rope_theta,
        "rotary_interleaved": model.rope_interleaved,
        "window_size": (model.window - 1, 0) if model.window else None,
        "apply_query_key_layer_scaling": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_ffn_hidden_size": model.expert_width or None,
        "moe_router_topk": model.top_k or 2,
        "moe_router_pre_softmax": not model.renormalize,
        "moe_layer_freq": 1
        if every_layer
        else [int(layer in model.sparse_layers) for layer in range(model.layers)],
        "moe_shared_expert_intermediate_size": model.shared_width or None,
        "moe_shared_expert_gate": model.shared_gate,
        "moe_router_enable_expert_bias": model.expert_bias,
    }


def translated(
    model: Model,
    title: str,
    kept: Mapping[str, Any] | None,
    write: Callable[[Architecture], dict[str, Any]],
    read: Callable[[Settings], Architecture],
) -> dict[str, Any]:
    architecture = model.described(title)
    settings, lost = translate(architecture, kept, write(architecture), read)
    if lost:
        raise UsageError(
            f"{title} cannot express {'; '.join(lost)}, and without that the model would compute "
            f"something else. Keep {model.path} in its own format."
        )
    return settings
