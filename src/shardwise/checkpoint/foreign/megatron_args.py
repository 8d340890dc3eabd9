"""The `args` that Megatron-LM saves."""

from collections.abc import Mapping
from typing import Any

import torch

from shardwise.checkpoint.architecture import Architecture
from shardwise.checkpoint.containers.pickles import Global
from shardwise.checkpoint.containers.torch_save import dtype_global
from shardwise.checkpoint.foreign import mcore_settings
from shardwise.checkpoint.model import Degrees
from shardwise.checkpoint.settings import Settings

_OFFSET = ("layernorm_zero_centered_gamma", "apply_layernorm_1p")
_ACTIVATION = ("swiglu", "squared_relu", "quick_geglu", "gated_linear_unit", "bias_gelu_fusion")
_SPELLINGS = {
    "activation": _ACTIVATION,
    "gated": _ACTIVATION,
    "norm_offset": _OFFSET,
    "qkv_bias": ("add_bias_linear", "add_qkv_bias"),
    "out_bias": ("add_bias_linear",),
    "mlp_bias": ("add_bias_linear",),
    "rope_fraction": ("position_embedding_type", "rotary_percent"),
    "rope_scaling": ("use_rope_scaling", "rotary_seq_len_interpolation_factor"),
    "tied": ("untie_embeddings_and_output_weights",),
    "experts": ("num_experts",),
}
_UNEVEN_STAGES = {
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "pipeline_model_parallel_layout": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
    "standalone_embedding_stage": False,
    "num_virtual_stages_per_pipeline_rank": None,
}
_RELU = Global("torch.nn.functional", "relu")


def read_args(args: Settings) -> Architecture:
    bias = args.flag("add_bias_linear", not args.flag("disable_bias_linear"))
    activation, gated = _activation(args, bias)
    position_type = args.text("position_embedding_type", "")
    rotary = position_type == "rope" or args.flag("use_rotary_position_embeddings")
    # Before position_embedding_type, one model could have both kinds of position.
    learned = position_type == "learned_absolute" and not rotary
    if not position_type:
        learned = args.flag("add_position_embedding", True)
    grouped = args.flag("group_query_attention")  # Without it, num_query_groups is a stray 1.
    return mcore_settings.read_common(
        args,
        _SPELLINGS,
        position_type="rope" if rotary else position_type or "learned_absolute",
        learned_positions=learned,
        kv_heads=args.size("num_query_groups" if grouped else "num_attention_heads"),
        activation=activation,
        gated=gated,
        norm=args.choice("normalization", {"LayerNorm": "layer", "RMSNorm": "rms"}, "LayerNorm"),
        norm_epsilon=args.number(args.first("layernorm_epsilon", "norm_epsilon"), 1e-5),
        norm_offset=any(map(args.flag, _OFFSET)),
        qkv_bias=bias or args.flag("add_qkv_bias"),
        out_bias=bias,
        mlp_bias=bias,
        rope_fraction=args.number("rotary_percent", 1) if rotary else 0.0,
        rope_scaling=mcore_settings.read_scaling(
            args, "use_rope_scaling", "rope_scaling_factor", "rotary_seq_len_interpolation_factor"
        ),
        tied=not args.flag("untie_embeddings_and_output_weights"),
        experts=args.size("num_experts", 0),
    )


def _activation(args: Settings, bias: bool) -> tuple[str, bool]:
    """Its name, and whether it is gated."""
    if args.flag("swiglu"):
        return "silu", True
    if args.flag("quick_geglu"):
        return "quick_gelu", True
    gated, function = args.flag("gated_linear_unit"), args.get("activation_func")
    if args.flag("squared_relu"):
        return "relu2", gated
    if isinstance(function, Global) and function.name != "gelu":
        return function.name, gated
    # The fused kernel computes the tanh approximation.
    approximate = args.flag("openai_gelu") or (bias and args.flag("bias_gelu_fusion"))
    return "gelu_pytorch_tanh" if approximate else "gelu", gated


def write_args(model: Architecture) -> dict[str, Any]:
    """Megatron's best attempt at the architecture, in the spellings of old and new versions."""
    llama3 = mcore_settings.scaling_factor(model, "llama3")
    args = mcore_settings.write_common(model) | {
        "encoder_num_layers": model.layers,
        "seq_length": model.positions,
        "group_query_attention": model.kv_heads != model.heads,
        "swiglu": model.gated and model.activation == "silu",
        "quick_geglu": model.gated and model.activation == "quick_gelu",
        "squared_relu": model.activation == "relu2",
        "bias_gelu_fusion": model.activation == "gelu_pytorch_tanh",
        "openai_gelu": False,
        "normalization": "RMSNorm" if model.norm == "rms" else "LayerNorm",
        "norm_epsilon": model.norm_epsilon,
        "apply_layernorm_1p": model.norm_offset,
        "add_bias_linear": model.out_bias,
        "add_qkv_bias": model.qkv_bias,
        "add_position_embedding": True,
        "use_rotary_position_embeddings": False,
        "rotary_percent": model.rope_fraction or 1.0,
        "use_rope_scaling": llama3 is not None,
        "rope_scaling_factor": llama3 or 8.0,
        "rotary_seq_len_interpolation_factor": mcore_settings.scaling_factor(model, "linear"),
        "untie_embeddings_and_output_weights": not model.tied,
        "num_experts": model.experts or None,
        "use_legacy_models": False,
    }
    # Megatron-LM has no flags for these, but hands any argument on to its TransformerConfig.
    if model.gated and not args["swiglu"]:
        args["gated_linear_unit"] = True
    return args | ({"activation_func": _RELU} if model.activation == "relu" else {})


def read_degrees(args: Settings) -> Degrees:
    tp = args.size(args.first("tensor_model_parallel_size", "model_parallel_size"), 1)
    sparse = args.size("num_experts", 0) > 0
    return Degrees(
        tp,
        args.size("pipeline_model_parallel_size", 1),
        args.size("virtual_pipeline_model_parallel_size", 1),
        args.size("expert_model_parallel_size", 1),
        args.size("expert_tensor_parallel_size", tp) if sparse else tp,
    )


def with_degrees(
    args: Mapping[str, Any], degrees: Degrees, stage_layers: tuple[int, ...]
) -> dict[str, Any]:
    virtual = degrees.vp > 1
    changed: dict[str, Any] = {
        "tensor_model_parallel_size": degrees.tp,
        "pipeline_model_parallel_size": degrees.pp,
        "transformer_pipeline_model_parallel_size": degrees.pp,
        "virtual_pipeline_model_parallel_size": degrees.vp if virtual else None,
        "expert_model_parallel_size": degrees.ep,
        "expert_tensor_parallel_size": degrees.etp,
    }
    if len(set(stage_layers)) == 1:
        changed |= {key: value for key, value in _UNEVEN_STAGES.items() if key in args}
        changed["num_layers_per_virtual_pipeline_stage"] = stage_layers[0] if virtual else None
    if degrees.tp == 1 and "sequence_parallel" in args:
        changed["sequence_parallel"] = False
    return {**args, **changed}


def dtype_args(dtype: torch.dtype) -> dict[str, Any]:
    half = {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}
    return {"params_dtype": dtype_global(dtype), **half}
