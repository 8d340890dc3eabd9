"""Writes a checkpoint's LoRA factors as an adapter that PEFT loads."""

import collections
import json
import re
from pathlib import Path

import torch

from shardwise.checkpoint import StoredTraining, open_model, open_training
from shardwise.checkpoint.containers import safetensors
from shardwise.checkpoint.engine.computed import InMemory
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.output import write_file
from shardwise.layout import Part
from shardwise.model.configs import causal_class, model_class
from shardwise.model.experts import factor_names
from shardwise.model.patterns import matches
from shardwise.model.structure import within
from shardwise.train.lora import Lora
from shardwise.train.spec import TrainSpec
from shardwise.train.start.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX, TOKEN_ROWS
from shardwise.train.start.changes import Changes

ADAPTER_FILES = (ADAPTER_WEIGHTS[0], ADAPTER_CONFIG)


def write_adapter(
    folder: Path, checkpoint: Path, spec: TrainSpec, base_name: str, changes: Changes
) -> None:
    lora, stored = spec.lora, open_training(checkpoint)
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
            prefix = f"{PEFT_PREFIX}{module}{'.base_layer' * depth}"
            tensors[f"{prefix}.lora_A.weight"] = a.contiguous()
            tensors[f"{prefix}.lora_B.weight"] = b.contiguous()
    saved = _modules_to_save(spec, stored, changes)
    # PEFT ties a head to its embedding by itself, and takes a trained token's row whole.
    by_row = [name for name in spec.trained_token_weights if not within(name, saved)]
    token_modules = [name.removesuffix(".weight") for name in by_row]
    merged = open_model(checkpoint).tensors if by_row or saved else {}
    for module, name in zip(token_modules, by_row, strict=True):
        tensors[f"{PEFT_PREFIX}{module}{TOKEN_ROWS}"] = merged[name].rows(lora.tokens)
    lazy: dict[str, LazyTensor] = {key: InMemory(tensor) for key, tensor in tensors.items()}
    for name in (name for name in (*merged, *spec.aliases) if within(name, saved)):
        if first := merged.get(spec.aliases.get(name, name)):
            lazy[PEFT_PREFIX + name] = first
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
    if (kind := model_class(spec.config)) is not causal_class(spec.config):
        # Only with no task does AutoPeftModelForCausalLM take the class from the adapter.
        config["task_type"] = None
        config["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": "transformers",
        }
    if token_modules:
        config["trainable_token_indices"] = dict.fromkeys(token_modules, lora.tokens)
    if saved:
        config["modules_to_save"] = saved
    # In tying a head, PEFT drops its bias. Without that it loads the two equal copies.
    tied = [alias for alias in spec.aliases if within(alias, saved)]
    if tied and not any(alias.removesuffix("weight") + "bias" in spec.shapes for alias in tied):
        config["ensure_weight_tying"] = True
    if lora.ranks:
        ranks = {re.escape(name.removesuffix(".weight")): n for name, n in lora.ranks.items()}
        config["rank_pattern"] = ranks
        config["alpha_pattern"] = {pattern: lora.scale * rank for pattern, rank in ranks.items()}
    write_file(folder / ADAPTER_FILES[0], safetensors.content(lazy))
    (folder / ADAPTER_FILES[1]).write_text(json.dumps(config, indent=2) + "\n")


def _modules_to_save(spec: TrainSpec, stored: StoredTraining, changes: Changes) -> list[str]:
    """Those that differ from the base model's by more than an update and trained tokens' rows."""
    assert spec.lora
    names = spec.shapes.keys() - spec.frozen
    if stored.adapter and stored.adapter["base"]:
        changed, adapter = stored.shapes.keys() & spec.frozen, changes.adapter
        if {*changes.tokens} <= {*spec.lora.tokens}:
            changed -= {*spec.trained_token_weights}
        names |= changed | (
            {*adapter.replaced, *adapter.untied, *adapter.untied.values()} if adapter else set()
        )
    modules = {name.rpartition(".")[0] for name in names}
    for pair in (x for x in spec.aliases.items() if x[1] in spec.shapes):
        if any(within(name, modules) for name in pair):
            modules |= {name.rpartition(".")[0] for name in pair}
    return sorted(each for each in modules if not within(each, modules - {each}))


def _target_names(spec: TrainSpec, lora: Lora) -> tuple[list[str], list[str]]:
    """PEFT matches the ends of names, so one that a tower has too is given in full.

    So are all of a wrapper's, if its text model loads alone: PEFT then refuses that one, where it
    would otherwise adapt it with factors that it does not find.
    """
    names = [name for name, _ in spec.meta_model().named_parameters(remove_duplicate=False)]
    others = [name.removesuffix(".weight") for name in names if name not in lora.targets]
    paths = {projection.path for projection in lora.targets.values()}
    ambiguous = {path for path in paths if any(matches(name, path) for name in others)}
    if causal_class(spec.config) not in (None, model_class(spec.config)):
        ambiguous = paths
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
