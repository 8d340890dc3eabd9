"""The transformers classes that a model can be, and their `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardwise.checkpoint.architecture import MAX_LAYERS, Architecture
from shardwise.checkpoint.settings import Settings
from shardwise.model.configs import quantization_of


@dataclass(frozen=True)
class ExpertNames:
    """Within a layer. `each` is one expert's gate, up and down; `fused` is all experts' two."""

    router: str = "mlp.gate.weight"
    each: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelClass:
    name: str
    keys: Mapping[str, str | None] = field(default_factory=dict)
    """From fields of Architecture to keys of the config, on top of _COMMON_KEYS."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The fields that the class's code fixes, where it differs from Llama's."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What an absent key means, on top of _COMMON_DEFAULTS."""
    neutral: Mapping[str, Any] = field(default_factory=dict)
    """Keys that no other format has, with the value at which they do nothing."""
    expert_names: ExpertNames = ExpertNames()
    in_memory: tuple[str, str] = ("mlp.gate", "mlp.experts")
    """Its router and experts modules."""


_COMMON_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "positions": "max_position_embeddings",
    "activation": "hidden_act",
    "norm_epsilon": "rms_norm_eps",
    "tied": "tie_word_embeddings",
}
_COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
_WINDOW = {"window": "sliding_window"}
_PARTIAL_ROPE = {"rope_fraction": "partial_rotary_factor"}
_MOE = {
    "experts": "num_local_experts",
    "top_k": "num_experts_per_tok",
    "expert_width": "intermediate_size",
}
_QWEN_MOE = {**_MOE, "expert_width": "moe_intermediate_size", "renormalize": "norm_topk_prob"}
_QWEN_DEFAULTS = {"max_position_embeddings": 32768}
_MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_LONG_NAMES = ExpertNames(
    each=tuple(f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down"))
)
_LAYER_NORM = {"norm": "layer"}

# A model that fits several classes is exported as the first.
CLASSES = {
    "llama": ModelClass("LlamaForCausalLM", {**_ATTENTION_BIAS, "mlp_bias": "mlp_bias"}),
    "mistral": ModelClass(
        "MistralForCausalLM", _WINDOW, defaults={**_MISTRAL_DEFAULTS, "sliding_window": 4096}
    ),
    "qwen2": ModelClass(
        "Qwen2ForCausalLM",
        fixed={"qkv_bias": True},
        defaults={**_QWEN_DEFAULTS, "num_key_value_heads": 32},
        neutral={"use_sliding_window": False},
    ),
    "qwen3": ModelClass(
        "Qwen3ForCausalLM",
        _ATTENTION_BIAS,
        fixed={"qk_norm": "each head"},
        defaults={**_QWEN_DEFAULTS, "num_key_value_heads": 32, "head_dim": 128},
        neutral={"use_sliding_window": False},
    ),
    "phi3": ModelClass(
        "Phi3ForCausalLM",
        {**_WINDOW, **_PARTIAL_ROPE},
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    ),
    "mixtral": ModelClass(
        "MixtralForCausalLM",
        {**_MOE, **_WINDOW},
        defaults={
            **_MISTRAL_DEFAULTS,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
        },
        expert_names=ExpertNames(
            "block_sparse_moe.gate.weight",
            each=tuple(f"block_sparse_moe.experts.{{}}.w{part}.weight" for part in (1, 3, 2)),
        ),
    ),
    "qwen3_moe": ModelClass(
        "Qwen3MoeForCausalLM",
        {**_QWEN_MOE, **_ATTENTION_BIAS, "sparse_layers": "mlp_only_layers"},
        fixed={"qk_norm": "each head"},
        defaults={**_QWEN_DEFAULTS, "num_key_value_heads": 4, "num_experts_per_tok": 8},
        neutral={"use_sliding_window": False},
        expert_names=_LONG_NAMES,
    ),
    "qwen2_moe": ModelClass(
        "Qwen2MoeForCausalLM",
        {
            **_QWEN_MOE,
            "sparse_layers": "mlp_only_layers",
            "qkv_bias": "qkv_bias",
            "shared_width": "shared_expert_intermediate_size",
        },
        fixed={"shared_gate": True},
        defaults={
            **_QWEN_DEFAULTS,
            "num_key_value_heads": 16,
            "num_experts_per_tok": 4,
            "qkv_bias": True,
        },
        neutral={"use_sliding_window": False},
        expert_names=_LONG_NAMES,
    ),
    "olmoe": ModelClass(
        "OlmoeForCausalLM",
        {**_MOE, **_ATTENTION_BIAS, "renormalize": "norm_topk_prob"},
        fixed={"qk_norm": "all heads"},
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts_per_tok": 8},
        neutral={"clip_qkv": None},
        expert_names=_LONG_NAMES,
    ),
    "granitemoe": ModelClass(
        "GraniteMoeForCausalLM",
        {**_MOE, **_ATTENTION_BIAS},
        defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
        neutral={"embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1},
        in_memory=("block_sparse_moe.router", "block_sparse_moe.experts"),
        expert_names=ExpertNames(
            "block_sparse_moe.router.layer.weight",
            fused=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        ),
    ),
    "stablelm": ModelClass(
        "StableLmForCausalLM",
        {
            **_PARTIAL_ROPE,
            "head_size": None,
            "norm_epsilon": "layer_norm_eps",
            "qkv_bias": "use_qkv_bias",
        },
        fixed=_LAYER_NORM,
        defaults={
            "num_key_value_heads": 32,
            "max_position_embeddings": 4096,
            "layer_norm_eps": 1e-5,
            "partial_rotary_factor": 0.25,
        },
        neutral={"use_parallel_residual": False, "qk_layernorm": False},
    ),
    "nemotron": ModelClass(
        "NemotronForCausalLM",
        {**_PARTIAL_ROPE, **_ATTENTION_BIAS, "mlp_bias": "mlp_bias", "norm_epsilon": "norm_eps"},
        fixed={**_LAYER_NORM, "norm_offset": True, "gated": False},
        defaults={
            "hidden_act": "relu2",
            "max_position_embeddings": 4096,
            "norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
        },
    ),
    "gpt2": ModelClass(
        "GPT2LMHeadModel",
        {
            "layers": "n_layer",
            "hidden": "n_embd",
            "heads": "n_head",
            "kv_heads": None,
            "head_size": None,
            "mlp_width": "n_inner",
            "positions": "n_positions",
            "activation": "activation_function",
            "norm_epsilon": "layer_norm_epsilon",
        },
        fixed={
            **_LAYER_NORM,
            **dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "learned_positions"), True),
            "gated": False,
            "rope_fraction": 0.0,
        },
        defaults={
            "n_positions": 1024,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        },
        neutral={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
}

_SAME_ACTIVATION = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}
_EXPERT_COUNTS = ("num_local_experts", "num_experts")
_OPTIONAL_SIZES = ("kv_heads", "head_size", "window")
_NOT_SCALING = ("type", "rope_type", "rope_theta", "partial_rotary_factor")


def class_of(config: Mapping[str, Any]) -> ModelClass | None:
    """None for a model whose tensors cannot be told from its configuration by the tables here."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or quantization_of(config):
        return None
    return CLASSES.get(model_type)


def _keys(model_class: ModelClass) -> dict[str, str]:
    return {name: key for name, key in {**_COMMON_KEYS, **model_class.keys}.items() if key}


def read_config(given: Settings) -> Architecture:
    model_class = given.choice("model_type", CLASSES)
    rope = _rope(given)
    lifted = {key: rope.get(key) for key in _NOT_SCALING if rope.get(key) is not None}
    values = {**_COMMON_DEFAULTS, **model_class.defaults, **given.values, **lifted}
    config = Settings(values, given.label)
    keys = _keys(model_class)
    if "experts" in keys:
        keys["experts"] = given.first(*_EXPERT_COUNTS)
    found = {name: _field(config, name, key) for name, key in keys.items()}
    found["kv_heads"] = found.get("kv_heads") or found["heads"]
    found["head_size"] = found.get("head_size") or found["hidden"] // found["heads"]
    if "experts" in keys:
        found.setdefault("sparse_layers", tuple(range(found["layers"])))
    architecture = Architecture(
        **found,
        **model_class.fixed,
        rope_theta=config.number("rope_theta", 10000.0),
        rope_scaling=_scaling(rope),
        peculiar=config.unusual(model_class.neutral),
        spelled={name: config.quote(key) for name, key in keys.items()},
    )
    if model_class is CLASSES["granitemoe"]:
        multiplier = config.number("attention_multiplier", 1.0)
        if multiplier != architecture.head_size**-0.5:
            peculiar = (*architecture.peculiar, f"attention_multiplier={multiplier}")
            architecture = replace(architecture, peculiar=peculiar)
    if _is_ministral(given.values):
        architecture = replace(architecture, peculiar=(given.quote("layer_types"),))
    return architecture.check(given.label)


def _is_ministral(config: Mapping[str, Any]) -> bool:
    """Whether it says "mistral", but `from_pretrained` builds a class that attends otherwise."""
    kinds = config.get("layer_types") if config.get("model_type") == "mistral" else None
    windowed = config.get("sliding_window", True)
    return bool(windowed) and isinstance(kinds, list) and "full_attention" in kinds


def _field(config: Settings, name: str, key: str) -> Any:
    match name:
        case "layers":
            return config.size(key, limit=MAX_LAYERS)
        case "mlp_width" if key == "n_inner":
            return config.size(key, 4 * config.size("n_embd"))
        case "activation":
            return _SAME_ACTIVATION.get(config.text(key), config.text(key))
        case "norm_epsilon" | "rope_fraction":
            return config.number(key, 1.0 if name == "rope_fraction" else None)
        case "sparse_layers":
            dense, step = config.get(key, []), config.size("decoder_sparse_step", 1)
            if not isinstance(dense, list):
                raise config.refusal(key, "a list of layer numbers")
            layers = range(config.size("num_hidden_layers", limit=MAX_LAYERS))
            return tuple(n for n in layers if n not in dense and (n + 1) % step == 0)
        case "tied" | "renormalize" | "qkv_bias" | "out_bias" | "mlp_bias":
            return config.flag(key)
    return config.size(key, 0 if name in _OPTIONAL_SIZES else None)


def _rope(config: Settings) -> Settings:
    """As in transformers 5, the older key wins where both are given."""
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _scaling(rope: Settings) -> dict[str, Any] | None:
    kind = rope.text(rope.first("rope_type", "type"), "default")
    values = {key: value for key, value in rope.values.items() if key not in _NOT_SCALING}
    return None if kind == "default" else {"rope_type": kind, **values}


def write_config(model_type: str, architecture: Architecture) -> dict[str, Any]:
    """The class's best attempt at the architecture: `translate` finds what it loses."""
    model_class = CLASSES[model_type]
    config: dict[str, Any] = {"architectures": [model_class.name], "model_type": model_type}
    for name, key in _keys(model_class).items():
        value = getattr(architecture, name)
        if name == "sparse_layers":
            config["decoder_sparse_step"] = 1
            value = [layer for layer in range(architecture.layers) if layer not in value]
        elif name == "window":
            value = value or None
        elif name == "rope_fraction" or name.endswith("_width") or name in _MOE:
            value = value or 1  # A class that needs what the model lacks is read back as unlike it.
        config[key] = value
    if "rope_fraction" not in model_class.fixed:
        scaling = architecture.rope_scaling
        config["rope_theta"] = architecture.rope_theta
        config["rope_scaling"] = scaling and {**scaling, "type": scaling["rope_type"]}
        config["rope_parameters"] = None
    if model_type == "granitemoe":
        config["attention_multiplier"] = architecture.head_size**-0.5
    return config


def in_both_spellings(config: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    """With each key that transformers 5 renamed also as version 4 and vLLM read it."""
    both = dict(config)
    if architecture.rope_fraction:
        rope = dict(_rope(Settings(config, "config.json")).values)
        scaling = architecture.rope_scaling
        both["rope_theta"] = architecture.rope_theta
        if scaling and not config.get("rope_scaling"):
            both["rope_scaling"] = _older_scaling(scaling, config)
        rope |= {**(scaling or {"rope_type": "default"}), "rope_theta": architecture.rope_theta}
        if "rope_fraction" in CLASSES[config["model_type"]].keys:
            both["partial_rotary_factor"] = rope["partial_rotary_factor"] = (
                architecture.rope_fraction
            )
        both["rope_parameters"] = rope
    if architecture.experts:
        both |= dict.fromkeys(_EXPERT_COUNTS, architecture.experts)
    return both


def _older_scaling(scaling: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    older = {**scaling, "type": scaling["rope_type"]}
    if config["model_type"] == "phi3":  # In version 4 it refuses these two, which say nothing new.
        del older["rope_type"]
        length = "original_max_position_embeddings"
        if older.get(length) == config.get(length):
            older.pop(length, None)
    return older
