"""Writes a checkpoint's LoRA factors as an adapter that PEFT loads."""

import collections
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save

from shardwise.checkpoint import StoredTraining
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.layout import Part
from shardwise.model.experts import factor_names
from shardwise.model.patterns import matches
from shardwise.train.lora import Lora
from shardwise.train.spec import TrainSpec

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")


def write_adapter(
    folder: Path,
    stored: StoredTraining,
    spec: TrainSpec,
    base_name: str,
    merged: Mapping[str, LazyTensor],
) -> None:
    """`merged` is the model with the update, of which PEFT takes trained tokens' rows whole."""
    lora = spec.lora
    assert lora
    by_module = collections.defaultdict(list)
    for weight in lora.targets:
        by_module[weight.rpartition(".")[0]].append(weight)
    tensors = {}
    for module, weights in by_module.items():
        # PEFT wraps a module once for each of its targets, the last one outermost.
        for depth, weight in enumerate(reversed(weights)):
            a, b = (_read(stored, name) for name in factor_names(weight))
            if a.ndim == 3:
                # It stacks the experts' A in blocks, but interleaves their B.
                a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            prefix = f"base_model.model.{module}{'.base_layer' * depth}"
            tensors[f"{prefix}.lora_A.weight"] = a.contiguous()
            tensors[f"{prefix}.lora_B.weight"] = b.contiguous()
    # PEFT ties a head to its embedding by itself.
    token_modules = [name.removesuffix(".weight") for name in spec.trained_token_weights]
    for module in token_modules:
        rows = (merged[f"{module}.weight"].narrow(0, id_, 1) for id_ in lora.tokens)
        tensors[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"] = torch.cat(
            [row.load(row.box, torch.float32) for row in rows]
        )
    modules, parameters = _target_names(spec, lora)
    is_transposed = any(p.is_transposed and p.block != "experts" for p in lora.targets.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "fan_in_fan_out": is_transposed,
        "target_modules": modules,
        "target_parameters": parameters or None,
    }
    if lora.tokens:
        config["trainable_token_indices"] = dict.fromkeys(token_modules, lora.tokens)
    (folder / ADAPTER_FILES[0]).write_bytes(save(tensors, {"format": "pt"}))
    (folder / ADAPTER_FILES[1]).write_text(json.dumps(config, indent=2) + "\n")


def _target_names(spec: TrainSpec, lora: Lora) -> tuple[list[str], list[str]]:
    """PEFT matches the ends of names, so one that a tower has too is given in full."""
    names = [name for name, _ in spec.meta_model().named_parameters(remove_duplicate=False)]
    others = [name.removesuffix(".weight") for name in names if name not in lora.targets]
    paths = {projection.path for projection in lora.targets.values()}
    ambiguous = {path for path in paths if any(matches(name, path) for name in others)}
    modules, parameters = set[str](), set[str]()
    for name, projection in lora.targets.items():
        is_experts = projection.block == "experts"
        whole = name if is_experts else name.removesuffix(".weight")
        (parameters if is_experts else modules).add(
            whole if projection.path in ambiguous else projection.path
        )
    return sorted(modules), sorted(parameters)


def _read(stored: StoredTraining, name: str) -> torch.Tensor:
    tensor = torch.empty(stored.shapes[name])
    stored.read_part(name, Part.whole(tensor.shape), tensor)
    return tensor
