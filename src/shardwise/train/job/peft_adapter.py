"""Writes a checkpoint's LoRA factors as an adapter that PEFT loads."""

import collections
import json
from pathlib import Path

import torch
from safetensors.torch import save

from shardwise.checkpoint import StoredTraining
from shardwise.layout import Part
from shardwise.train.lora import Lora, factor_names


def write_adapter(folder: Path, stored: StoredTraining, lora: Lora, base_name: str) -> None:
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
    projections = set(lora.targets.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(p.path for p in projections if p.block != "experts"),
        "target_parameters": sorted(p.path for p in projections if p.block == "experts") or None,
    }
    (folder / "adapter_model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _read(stored: StoredTraining, name: str) -> torch.Tensor:
    tensor = torch.empty(stored.shapes[name])
    stored.read_part(name, Part.whole(tensor.shape), tensor)
    return tensor
