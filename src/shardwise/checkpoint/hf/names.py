"""Which tensors a transformers class stores, given the logical ones."""

import re

from shardwise.checkpoint.architecture import EMBEDDING, HEAD, Architecture
from shardwise.checkpoint.engine.lazy import LazyTensor, cat, stack
from shardwise.checkpoint.hf.classes import CLASSES, ExpertNames
from shardwise.checkpoint.model import Style, Tensors

IN_MEMORY = Style(experts="fused")
"""The names of the model's own parameters."""

_FUSED: dict[str, dict[str, tuple[str, ...]]] = {
    "phi3": {
        "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    },
    "gpt2": {"attn.c_attn": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")},
}
_GPT2_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.embed_positions": "transformer.wpe",
    "model.norm": "transformer.ln_f",
    "model.layers": "transformer.h",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.o_proj": "attn.c_proj",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}
_GPT2_PATTERN = re.compile("|".join(map(re.escape, _GPT2_NAMES)))


def in_memory_experts(model_type: str) -> ExpertNames:
    router, experts = CLASSES[model_type].in_memory
    return ExpertNames(
        f"{router}.weight", fused=(f"{experts}.gate_up_proj", f"{experts}.down_proj")
    )


def describe(
    model_type: str, architecture: Architecture, tensors: Tensors, style: Style
) -> dict[str, LazyTensor]:
    stored = dict(tensors)
    fused = style.experts == "fused"
    names = in_memory_experts(model_type) if fused else CLASSES[model_type].expert_names
    for layer in range(architecture.layers):
        prefix = f"model.layers.{layer}."
        for name, parts in _FUSED.get(model_type, {}).items():
            for kind in ("weight", "bias"):
                if f"{prefix}{parts[0]}.{kind}" in stored:
                    rows = [stored.pop(f"{prefix}{part}.{kind}") for part in parts]
                    stored[f"{prefix}{name}.{kind}"] = cat(rows)
    for layer in architecture.sparse_layers:
        _rename_experts(stored, f"model.layers.{layer}.", architecture.experts, names)
    if architecture.tied and style.stores_tied_head:
        stored[HEAD] = stored[EMBEDDING]
    return _as_gpt2(stored) if model_type == "gpt2" else stored


def _rename_experts(
    stored: dict[str, LazyTensor], prefix: str, count: int, names: ExpertNames
) -> None:
    stored[prefix + names.router] = stored.pop(f"{prefix}mlp.gate.weight")
    experts = [
        [
            stored.pop(f"{prefix}mlp.experts.{n}.{part}_proj.weight")
            for part in ("gate", "up", "down")
        ]
        for n in range(count)
    ]
    if names.fused:
        stored[prefix + names.fused[0]] = stack(cat([gate, up]) for gate, up, _ in experts)
        stored[prefix + names.fused[1]] = stack(down for _, _, down in experts)
        return
    for number, parts in enumerate(experts):
        for name, tensor in zip(names.each, parts, strict=True):
            stored[prefix + name.format(number)] = tensor


def _as_gpt2(stored: Tensors) -> dict[str, LazyTensor]:
    """GPT-2 keeps its projections as [in, out]."""
    return {
        _GPT2_PATTERN.sub(lambda match: _GPT2_NAMES[match[0]], name): (
            tensor.mT if name.startswith("model.layers.") and len(tensor.shape) == 2 else tensor
        )
        for name, tensor in stored.items()
    }
