"""Hugging Face: `config.json` with safetensors, or with `pytorch_model.bin` (read only)."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from shardwise.checkpoint import assets, tokenizer
from shardwise.checkpoint.architecture import EMBEDDING, HEAD, translate
from shardwise.checkpoint.containers import safetensors, torch_save
from shardwise.checkpoint.engine.assemble import Search, some_of
from shardwise.checkpoint.engine.files import Extent, inner_name
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.output import Content
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.hf import classes as hf_classes
from shardwise.checkpoint.hf import mapping, quantization, quantized
from shardwise.checkpoint.hf import names as hf_names
from shardwise.checkpoint.hf.classes import CLASSES
from shardwise.checkpoint.model import Assets, Degrees, Model, Options, Plan, Style, Tensors, chosen
from shardwise.checkpoint.settings import Settings, json_bytes, read_json
from shardwise.errors import UsageError, did_you_mean
from shardwise.model.configs import quantization_of, unquantized

CONFIG = "config.json"
SHARD_BYTES = 5_000_000_000
STYLE = "hf_style"
"""The section of the carried settings in which a training run remembers its source's spelling."""

_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("model.safetensors", _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_NO_TOKENIZER = (
    "The source has no whole tokenizer in a known form. --tokenizer adds one; "
    "a vocabulary needs its merges beside it."
)


def recognizes(path: Path) -> bool:
    return any((path / name).exists() for name in _WEIGHTS)


def read(folder: Path) -> Model:
    config = read_json(Extent.of(folder / CONFIG))
    stored, files = _read_weights(folder)
    found, others = assets.collect(folder, {CONFIG, *files})
    model = model_from(folder, config, stored)
    carried = assets.read_carried(folder / assets.CARRIED)
    carried.pop(STYLE, None)
    return replace(
        model,
        settings={**carried, **model.settings},
        assets=found,
        left_behind=others,
    )


def _read_weights(folder: Path) -> tuple[dict[str, LazyTensor], set[str]]:
    entry = next(name for name in _WEIGHTS if (folder / name).exists())
    if not entry.endswith(".json"):
        return read_file(folder / entry), {entry}
    index = Settings(read_json(Extent.of(folder / entry)), str(folder / entry))
    weight_map = index.section("weight_map")
    places = {name: inner_name(weight_map.text(name), index.label) for name in weight_map.values}
    if not places:
        raise index.refusal("weight_map", "a mapping from each tensor's name to its file")
    stored: dict[str, LazyTensor] = {}
    for file in sorted(set(places.values())):
        for name, tensor in read_file(folder / file).items():
            if name in stored:
                raise DamagedCheckpoint.because(f"{name} is in {file} and in another file too")
            stored[name] = tensor
    if absent := [f"{name} (in {file})" for name, file in places.items() if name not in stored]:
        raise DamagedCheckpoint.because(f"{index.label} lists {some_of(absent)}, which no file has")
    return stored, {entry, *places.values()}


def read_file(path: Path) -> dict[str, LazyTensor]:
    if path.suffix == ".safetensors":
        return safetensors.read(Extent.of(path))
    return torch_save.Saved(Extent.of(path)).state_dict()


def model_from(path: Path, config: Mapping[str, Any], stored: Tensors) -> Model:
    """The model whose tensors are stored under any of the spellings that transformers loads."""
    if hf_classes.class_of(config) is None:
        style, notes = Style(stored_names=mapping.spelling_of(stored)), (_unknown(config),)
        return Model("hf", path, None, stored, style=style, settings={"hf": config}, notes=notes)
    model_type, settings = config["model_type"], Settings(config, str(path / CONFIG))
    architecture, rows = hf_classes.read_config(settings), settings.size("vocab_size")
    buffers = {name: tensor for name, tensor in stored.items() if mapping.DERIVED.fullmatch(name)}
    stored = _with_root(model_type, {k: v for k, v in stored.items() if k not in buffers})
    if architecture.tied and HEAD in stored and model_type != "gpt2":
        stored = {EMBEDDING: stored[HEAD], **stored}  # Some writers keep the head of the two.
    fused = hf_names.in_memory_experts(model_type).fused[0]
    style = Style(
        experts="fused" if any(name.endswith(fused) for name in stored) else None,
        stores_tied_head=architecture.tied and HEAD in stored,
    )
    search = Search(architecture.shapes(rows))
    described = hf_names.describe(model_type, architecture, search.sought, style)
    search.match(described, stored, str(path))
    untie = (
        f"{settings.label} ties them. If the head was trained on its own, set "
        "tie_word_embeddings to false there."
    )
    return Model(
        "hf",
        path,
        architecture,
        search.found(untie),
        vocabulary=rows,
        style=style,
        settings={"hf": config},
        buffers=buffers,
    )


def decoded(model: Model) -> Model:
    """A quantized model as the weights that it stands for. Any other comes back as it is."""
    config, label = model.settings.get("hf", {}), str(model.path)
    if not (declared := quantization.declared(config, label)):
        return model
    config = unquantized(config)
    tensors = quantized.decoded(
        model.tensors, declared, mapping.model_of(config) or nn.Module(), label
    )
    plain = model_from(model.path, config, tensors)
    settings = {**model.settings, **plain.settings}
    return replace(plain, settings=settings, assets=model.assets, left_behind=model.left_behind)


def by_value(model: Model) -> Model:
    """Decoded if it can be, for those who can make do with the stored tensors otherwise."""
    try:
        return decoded(model)
    except UsageError:
        return model


def _unknown(config: Mapping[str, Any]) -> str:
    model_type = config.get("model_type")
    consequence = "so its tensors keep their names and are not checked against its configuration."
    if quantization_of(config):
        return f"The model is quantized, {consequence}"
    hint = did_you_mean(str(model_type), CLASSES)
    return f"model_type={model_type!r} is not known here, {consequence}{hint}"


def _with_root(model_type: str, stored: Tensors) -> Tensors:
    """A model that was saved without its head has names that lack their first component."""
    root = "transformer." if model_type == "gpt2" else "model."
    if any(name.startswith(root) for name in stored):
        return stored
    return {name if name == HEAD else root + name: tensor for name, tensor in stored.items()}


def exportable(model: Model) -> Model:
    """The same function as transformers holds it, with its config in `settings["hf"]`."""
    if model.architecture is None:
        return model
    model = model.with_rows(model.rows).without_interleaving()
    model_type, config = choose_class(model)
    notes = model.notes
    if model.described("hf").norm_offset and not CLASSES[model_type].fixed.get("norm_offset"):
        model = model.without_norm_offset()
        if model.dtype.itemsize < 4:
            notes += ("Adding 1 to the norm weights rounds them. --dtype fp32 keeps them exact.",)
    files = tokenizer.for_transformers(model.assets, begins="meta" in model.settings)
    if "hf" not in model.settings:
        files = tokenizer.as_written(files)
        config |= tokenizer.special_ids(files)
        if not tokenizer.is_for_transformers(files):
            notes += (_NO_TOKENIZER,)
    config = hf_classes.in_both_spellings(config, model.described("hf")) | {
        "vocab_size": model.rows
    }
    return replace(model, settings={**model.settings, "hf": config}, assets=files, notes=notes)


def choose_class(model: Model) -> tuple[str, dict[str, Any]]:
    """The `model_type` that computes this model, and its config."""
    architecture, kept = model.described("transformers"), model.settings.get("hf")
    kept_type = kept.get("model_type") if kept else None
    losses = {}
    for model_type in sorted(CLASSES, key=lambda model_type: model_type != kept_type):
        keeps_offset = CLASSES[model_type].fixed.get("norm_offset")
        wanted = architecture if keeps_offset else replace(architecture, norm_offset=False)
        fresh = hf_classes.write_config(model_type, wanted)
        own = kept if model_type == kept_type else None
        config, losses[model_type] = translate(wanted, own, fresh, hf_classes.read_config)
        if model_type == "llama" and not own and architecture.hidden % architecture.heads:
            losses[model_type].append("a hidden size that is no multiple of the number of heads")
        if not losses[model_type]:
            return model_type, config
    nearest = min(losses, key=lambda model_type: len(losses[model_type]))
    reasons = " ".join(
        f"{CLASSES[model_type].name} cannot match {'; '.join(losses[model_type])}."
        for model_type in dict.fromkeys([nearest, "mixtral" if architecture.experts else "llama"])
    )
    raise UsageError(
        f"No transformers class computes this model. {reasons} "
        "It can still be repartitioned in its own format."
    )


def stored_tensors(model: Model, style: Style) -> Tensors:
    """For a model from `exportable`."""
    if model.architecture is None:
        return model.tensors
    model_type = model.settings["hf"]["model_type"]
    return hf_names.describe(model_type, model.architecture, model.tensors, style)


def in_memory(model: Model) -> Tensors:
    """For a model from `exportable`: its tensors as transformers' `state_dict` has them."""
    if model.architecture is None and (plain := mapping.model_of(model.settings["hf"])):
        return mapping.to_memory(plain, model.tensors, str(model.path))
    return stored_tensors(model, hf_names.IN_MEMORY)


def from_memory(path: Path, config: Mapping[str, Any], tensors: Tensors, style: Style) -> Model:
    """The inverse of `in_memory`, for a source that had this style."""
    if hf_classes.class_of(config) or not (plain := mapping.model_of(config)):
        return replace(model_from(path, config, tensors), style=style)
    stored, kept = mapping.to_stored(plain, tensors, style.stored_names)
    return replace(model_from(path, config, stored), keeps_dtype=frozenset(kept), notes=())


def small_files(model: Model, *, remember_style: bool = False) -> tuple[Assets, tuple[str, ...]]:
    """For a model from `exportable`: all but the weights, and a line on what they leave out."""
    remembered = remember_style and own_style(model) != Style()
    files, lost = assets.carry(model, "hf", **({STYLE: asdict(model.style)} if remembered else {}))
    return {**files, CONFIG: json_bytes(config_of(model))}, lost


def config_of(model: Model) -> dict[str, Any]:
    config, dtype = dict(model.settings["hf"]), str(model.dtype).removeprefix("torch.")
    if model.dtype.itemsize == 1 or quantization_of(config):
        return config
    if "dtype" in (config.get("text_config") or ()):
        config["text_config"] = config["text_config"] | {"dtype": dtype}
    return config | {"dtype": dtype, "torch_dtype": dtype}


def own_style(model: Model) -> Style:
    return model.style if model.format in ("hf", "training") else Style()


def plan(model: Model, options: Options) -> Plan:
    if options.degrees != Degrees():
        raise UsageError(
            f"A Hugging Face checkpoint holds whole tensors, so it cannot have {options.degrees}. "
            "Leave the degrees out, or choose --to megatron, megatron-dist or nemo."
        )
    for option in ("names", "archive", "vocab_multiple"):
        chosen(option.replace("_", "-"), getattr(options, option), (), "Hugging Face")
    exported, style = exportable(model), own_style(model)
    model_class = hf_classes.class_of(exported.settings["hf"])
    layouts = (
        ("fused",) if model_class and model_class.expert_names.fused else ("fused", "per-expert")
    )
    if experts := chosen("experts", options.experts, layouts if model_class else (), "this model"):
        style = replace(style, experts=experts)
    files, lost = small_files(exported)
    weights = _shards(stored_tensors(exported, style))
    lost += model.trimmed_to(model.rows) if model.architecture else ()
    return Plan({**assets.contents(files), **weights}, lost, exported.notes[len(model.notes) :])


def _shards(tensors: Tensors) -> dict[str, Content]:
    """Of about equal size, so that they take equally long to write side by side."""
    total = sum(tensor.nbytes for tensor in tensors.values())
    if total <= SHARD_BYTES:
        return {"model.safetensors": safetensors.content(tensors)}
    size, position = total / math.ceil(total / SHARD_BYTES), 0
    groups: dict[int, dict[str, LazyTensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(int((position + tensor.nbytes / 2) / size), {})[name] = tensor
        position += tensor.nbytes
    shards = {
        f"model-{number:05d}-of-{len(groups):05d}.safetensors": group
        for number, group in enumerate(groups.values(), 1)
    }
    weight_map = {name: file for file, group in shards.items() for name in group}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    files = {file: safetensors.content(group) for file, group in shards.items()}
    return {**files, _INDEX: Content.of(json_bytes(index))}
