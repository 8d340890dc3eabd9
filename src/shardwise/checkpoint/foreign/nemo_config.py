"""NeMo's `model_config.yaml`."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import yaml

from shardwise.checkpoint.architecture import Architecture
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.foreign import mcore_settings
from shardwise.checkpoint.model import Degrees
from shardwise.checkpoint.settings import Settings
from shardwise.errors import UsageError

GPT_CLASS = "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel"
PRECISIONS = {torch.float32: 32, torch.float16: 16, torch.bfloat16: "bf16"}

_CONFIG_LIMIT = 1 << 22
_REFERENCE = re.compile(r"\$\{\.*(?:model\.)?([\w.]+)\}")
_GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_ACTIVATIONS = {
    "gelu": ("gelu", False),
    "squared-relu": ("relu2", False),
    "approx-gelu": ("gelu_pytorch_tanh", False),
    **{f"fast-{name}": (function, True) for name, function in _GATED.items()},
    **{name: (function, True) for name, function in _GATED.items()},
}
_NORMS = {
    "rmsnorm": "rms",
    **dict.fromkeys(("layernorm", "layernorm1p", "low_precision_layernorm"), "layer"),
}
_NEUTRAL = {
    "transformer_block_type": "pre_ln",
    "normalize_attention_scores": True,
    "apply_embedding_scaling": False,
}
_SPELLINGS = {
    "activation": ("activation", "bias_activation_fusion"),
    "gated": ("activation",),
    "norm_offset": ("normalization", "layernorm_zero_centered_gamma"),
    "final_norm": ("transformer_block_type",),
    "head_scale": ("headscale",),
    "qkv_bias": ("bias", "qkv_bias"),
    "out_bias": ("bias",),
    "mlp_bias": ("bias",),
    "rope_fraction": ("position_embedding_type", "rotary_percentage"),
    "rope_scaling": ("scale_positional_embedding", "seq_len_interpolation_factor"),
    "tied": ("share_embeddings_and_output_weights",),
    "experts": ("num_moe_experts",),
}


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


# OmegaConf reads 1e-5 as a number, and YAML 1.1 as text.
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$"),
        list("-+0123456789"),
    )


def load(file: Extent) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The model's settings, and the document if they are only its `model` section."""
    text = file.read(_CONFIG_LIMIT)
    try:
        document = yaml.load(text, _Loader)
    except Exception as error:  # PyYAML lets the errors of its dates and numbers through.
        reason = " ".join(str(error).replace('"<byte string>", ', "").split())
        raise DamagedCheckpoint(f"{file.label} is not plain YAML ({reason}). Correct it.") from None
    if not isinstance(document, dict):
        raise DamagedCheckpoint(f"{file.label} must hold `key: value` lines. Correct it.")
    nested = isinstance(document.get("model"), dict)
    return (document["model"], document) if nested else (document, None)


def value_of(text: str) -> Any:
    """What `text` means after a key in the file. Raises whatever malformed input leads to."""
    return yaml.load(text, _Loader)


def dump(config: Mapping[str, Any], document: Mapping[str, Any] | None) -> bytes:
    whole = {**document, "model": config} if document else config
    return yaml.dump(whole, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()


def resolved(config: Settings) -> Settings:
    """With each value that only refers to another, as `${.hidden_size}` does, replaced by that."""

    def follow(value: Any, hops: int) -> Any:
        if not (hops and isinstance(value, str) and (match := _REFERENCE.fullmatch(value))):
            return value
        target: Any = config.values
        for key in match[1].split("."):
            if not (isinstance(target, dict) and key in target):
                return value
            target = target[key]
        return follow(target, hops - 1)

    return Settings({key: follow(value, 8) for key, value in config.values.items()}, config.label)


def read_config(given: Settings) -> Architecture:
    config = resolved(given)
    _require_gpt(config)
    bias, position_type = (
        config.flag("bias", True),
        config.text("position_embedding_type", "learned_absolute"),
    )
    activation, gated = config.choice("activation", _ACTIVATIONS, "gelu")
    # The fused kernel computes the tanh approximation. Only mcore's gated one runs without a bias.
    can_fuse = bias or (gated and config.flag("mcore_gpt"))
    if activation == "gelu" and (
        config.flag("openai_gelu") or (can_fuse and config.flag("bias_activation_fusion", True))
    ):
        activation = "gelu_pytorch_tanh"
    peculiar = config.unusual(_NEUTRAL)
    if not config.flag("mcore_gpt"):  # There it applies only past the trained length.
        peculiar += config.unusual({"seq_len_interpolation_factor": 1})
    normalization = config.text("normalization", "layernorm").lower()
    return mcore_settings.read_common(
        config,
        _SPELLINGS,
        position_type=position_type,
        peculiar=peculiar,
        kv_heads=config.size(config.first("num_query_groups", "num_attention_heads")),
        activation=activation,
        gated=gated,
        norm=config.choice("normalization", _NORMS, "layernorm"),
        norm_epsilon=config.number("layernorm_epsilon", 1e-5),
        norm_offset=normalization == "layernorm1p" or config.flag("layernorm_zero_centered_gamma"),
        final_norm=config.get("transformer_block_type") != "post_ln",
        qkv_bias=bias or config.flag("qkv_bias"),
        out_bias=bias,
        mlp_bias=bias,
        head_scale=config.flag("headscale"),
        rope_fraction=config.number("rotary_percentage", 1) if position_type == "rope" else 0.0,
        rope_scaling=mcore_settings.read_scaling(
            config, "scale_positional_embedding", "scale_factor", "seq_len_interpolation_factor"
        ),
        tied=config.flag("share_embeddings_and_output_weights", True),
        experts=experts if (experts := config.size("num_moe_experts", 0)) > 1 else 0,
    )


def _require_gpt(config: Settings) -> None:
    if "GPT" not in (target := config.text("target", GPT_CLASS)):
        raise UsageError(f"{config.label} describes a {target}, but only GPT models are read.")
    if config.text("transformer_block_type", "pre_ln") not in ("pre_ln", "post_ln"):
        raise config.refusal("transformer_block_type", "pre_ln or post_ln to be repartitioned")


def write_config(model: Architecture) -> dict[str, Any]:
    """NeMo's best attempt at the architecture, as an mcore model."""
    fused_gelu = model.activation == "gelu_pytorch_tanh" and (model.mlp_bias or model.gated)
    wanted = ("gelu" if fused_gelu else model.activation, model.gated)
    llama3 = mcore_settings.scaling_factor(model, "llama3")
    layer_norm = "layernorm1p" if model.norm_offset else "layernorm"
    return {
        "target": GPT_CLASS,
        "mcore_gpt": True,
        **mcore_settings.write_common(model),
        "activation": next((name for name, form in _ACTIVATIONS.items() if form == wanted), "gelu"),
        "bias": model.out_bias,
        "qkv_bias": model.qkv_bias,
        "bias_activation_fusion": fused_gelu,
        "bias_dropout_add_fusion": False,
        "normalization": "rmsnorm" if model.norm == "rms" else layer_norm,
        "rotary_percentage": model.rope_fraction or 1.0,
        "scale_positional_embedding": llama3 is not None,
        "scale_factor": llama3 or 8.0,
        "seq_len_interpolation_factor": mcore_settings.scaling_factor(model, "linear"),
        "share_embeddings_and_output_weights": model.tied,
        **({"num_moe_experts": model.experts} if model.experts else {}),
    }


def read_degrees(config: Settings) -> Degrees:
    tp = config.size("tensor_model_parallel_size", 1)
    return Degrees(tp, config.size("pipeline_model_parallel_size", 1), etp=tp)


def with_degrees(config: Mapping[str, Any], degrees: Degrees) -> dict[str, Any]:
    changed: dict[str, Any] = {
        "tensor_model_parallel_size": degrees.tp,
        "pipeline_model_parallel_size": degrees.pp,
        "virtual_pipeline_model_parallel_size": None,
    }
    for key, value in (("expert_model_parallel_size", 1), ("expert_tensor_parallel_size", None)):
        changed |= {key: value} if key in config else {}
    if degrees.tp == 1 and config.get("sequence_parallel"):
        changed["sequence_parallel"] = False
    # As NeMo's own script does, so that the result starts on tp * pp devices.
    micro, batch = config.get("micro_batch_size", 1), config.get("global_batch_size", 1)
    if isinstance(micro, int) and isinstance(batch, int) and micro > 0:
        least = micro * degrees.tp * degrees.pp
        changed |= {
            "micro_batch_size": micro,
            "global_batch_size": least if batch % least else batch,
        }
    return {**config, **changed}
