"""NeMo 1's `.nemo` archive: plain, gzip or extracted, with a file for each rank or distributed."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise.checkpoint import assets, tokenizer
from shardwise.checkpoint.architecture import Architecture
from shardwise.checkpoint.containers import distributed, tar, torch_save
from shardwise.checkpoint.engine.assemble import some_of
from shardwise.checkpoint.engine.files import Extent, Listing
from shardwise.checkpoint.engine.output import Content
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.foreign import (
    mcore_names,
    mcore_ranks,
    mcore_settings,
    mcore_stacked,
    nemo_config,
    padding,
)
from shardwise.checkpoint.foreign.mcore_names import LEGACY, SPECS, Description, Names
from shardwise.checkpoint.foreign.mcore_ranks import Held, Partition, Rank, RankReader
from shardwise.checkpoint.model import Assets, Degrees, Model, Options, Plan, Style, Tensors, chosen
from shardwise.checkpoint.settings import Settings
from shardwise.errors import UsageError, did_you_mean

_CONFIG, _WEIGHTS, _DISTRIBUTED = "model_config.yaml", "model_weights.ckpt", "model_weights"
_PINNED_ROWS = "override_vocab_size"
_PREFIX = re.compile(r"^model\.(module\.)?")
_MEMBER_NAME = re.compile(r"[0-9a-f]+_[\w.+-]+")
_TOKENIZER_NOTE = (
    "NeMo loads a Hugging Face tokenizer from `tokenizer.type` in model_config.yaml, and not from "
    "the archive. Check that it is a Hub name, or a folder that has the tokenizer."
)
_TOKENIZER_FILES = {
    "model": tokenizer.MODEL,
    "vocab_file": tokenizer.VOCABULARY,
    "merge_file": tokenizer.MERGES,
}


def recognizes(path: Path) -> bool:
    if path.is_file():
        return path.suffix == ".nemo" or tar.is_archive(Extent.of(path))
    marks = (_CONFIG, _WEIGHTS, f"*_rank_*/{_WEIGHTS}")
    return any(next(path.glob(mark), None) for mark in marks)


def _member(rank: Rank, degrees: Degrees) -> str:
    if degrees.pp > 1:
        return f"tp_rank_{rank.tp:02d}_pp_rank_{rank.pp:03d}/{_WEIGHTS}"
    return f"mp_rank_{rank.tp:02d}/{_WEIGHTS}" if degrees.tp > 1 else _WEIGHTS


def _names(spec: str | None, config: Settings) -> Names:
    if spec in SPECS:
        return SPECS[spec]
    # Only the exact names are two tensors. Their `fast-` forms are fused, like all of mcore's.
    separate = config.text("activation", "gelu").lower() in ("swiglu", "geglu", "reglu")
    return replace(
        LEGACY,
        separate_up="dense_h_to_4h_2." if separate else None,
        grouped_qkv=not config.flag("megatron_legacy"),
    )


def read(path: Path, scratch: Path | None, overrides: Mapping[str, Any] | None = None) -> Model:
    """`overrides` replace settings of the archive's configuration."""
    files, temporary = _open(path, scratch)
    stored, document = nemo_config.load(files[_CONFIG])
    given = Settings({**stored, **(overrides or {})}, files[_CONFIG].label)
    architecture, config = nemo_config.read_config(given), nemo_config.resolved(given)
    degrees = nemo_config.read_degrees(config)
    model = Model("nemo", path, architecture, {}, degrees=degrees, depends_on=temporary)
    if any(name.rpartition("/")[2] == _WEIGHTS for name in files) or not files.under(_DISTRIBUTED):
        model, used = _read_ranks(model, architecture, files, config)
    else:
        model, used = _read_distributed(model, architecture, files.under(_DISTRIBUTED), config)

    rest = {name: file for name, file in files.items() if name != _CONFIG and name not in used}
    carried = assets.read_carried(rest.pop(assets.CARRIED, None))
    section = config.section("tokenizer")
    found, others = _assets(rest, section)
    model = replace(
        model,
        settings={**carried, "nemo": given.values},
        assets=found,
        extras={**model.extras, "document": document},
        left_behind=model.left_behind + others,
        notes=tuple(
            f"{_CONFIG} had no {key}, so it is added.{did_you_mean(key, map(str, stored))}"
            for key in overrides or ()
            if key not in stored
        ),
    )
    # Tokens that the configuration adds lie past the tokenizer file's own.
    extended = section.get("special_tokens") or section.get("sentencepiece_legacy")
    return padding.with_vocabulary(model, config, 0, not extended)


def _open(path: Path, scratch: Path | None) -> tuple[Listing, tuple[Any, ...]]:
    """The files, and what must be kept alive for them to stay."""
    if path.is_dir():
        return Listing.of(path), ()
    file = Extent.of(path)
    if not tar.is_gzip(file):
        return tar.read(file), ()
    folder = tar.Scratch(scratch)
    return tar.read(tar.unpack(file, folder.path / "unpacked.tar")), (folder,)


def _read_ranks(
    model: Model, architecture: Architecture, files: Listing, config: Settings
) -> tuple[Model, set[str]]:
    reader, used = RankReader(), set()
    for rank in mcore_ranks.ranks(model.degrees):
        used.add(member := _member(rank, model.degrees))
        saved = torch_save.Saved(files[member])
        state = {_usual_name(key): value for key, value in saved.mapping(saved.value).items()}
        reader.held.append(Held(rank, 0, reader.weights(saved, state), saved.label))
    if stray := [
        name for name in files if name.rpartition("/")[2] == _WEIGHTS and name not in used
    ]:
        raise DamagedCheckpoint(
            f"{files.label} holds {some_of(stray)}, which the degrees in {_CONFIG} "
            f"({model.degrees}) have no place for. Correct them there."
        )
    spec = mcore_names.spec_of(reader.keys)
    found, style = reader.find(architecture, model.degrees, _names(spec, config))
    extras = {"stateful": mcore_ranks.stateful_modules(reader.keys)}
    style, lost = replace(style, names=spec), reader.left_behind
    model = replace(model, tensors=found, buffers=reader.buffers, style=style)
    return replace(model, extras=extras, left_behind=lost), used


def _usual_name(key: str) -> str:
    name = _PREFIX.sub("", key).replace("language_model.transformer.", "language_model.encoder.")
    return name.replace(".attention.", ".self_attention.")


def _read_distributed(
    model: Model, architecture: Architecture, files: Listing, config: Settings
) -> tuple[Model, set[str]]:
    found = distributed.read(files)
    stored = {_usual_name(k): v for k, v in found.tensors.items()}
    model = replace(model, buffers=mcore_ranks.take_buffers(stored))
    tensors, _ = mcore_stacked.find(architecture, stored, files.label)
    style = Style("te", "te-grouped" if config.flag("moe_grouped_gemm") else "sequential")
    extras = {"stateful": mcore_ranks.stateful_modules(found.extra_states)}
    lost = mcore_stacked.left_behind(found, "te")
    model = replace(model, tensors=tensors, style=style, extras=extras, left_behind=lost)
    return model, {f"{_DISTRIBUTED}/{name}" for name in files}


def _assets(files: Mapping[str, Extent], section: Settings) -> tuple[Assets, tuple[str, ...]]:
    """With the tokenizer's files under their usual names."""
    found = {name: file for name, file in files.items() if assets.is_asset(name, file)}
    others = [name for name in files if name not in found]
    for key, usual in _TOKENIZER_FILES.items():
        member = section.text(key, "").removeprefix("nemo:")
        if member in found:
            found[usual] = found.pop(member)
    return found, (f"other members of the archive: {some_of(others)}",) if others else ()


def plan(model: Model, options: Options) -> Plan:
    degrees, native = options.degrees, model.format == "nemo"
    archive = chosen("archive", options.archive, ("plain", "gzip", "folder"), "NeMo")
    style, config = _style_and_config(model, options)
    multiple, rows = padding.for_target(model, config, options, native=native)
    config[padding.MULTIPLE] = multiple
    # NeMo works the rows out from the tokenizer, unless they are pinned.
    if rows != model.stored_rows or config.get(_PINNED_ROWS) or not (native and model.vocabulary):
        config[_PINNED_ROWS] = rows
    carried, lost = assets.carry(model, "nemo", **padding.to_carry(model, rows))
    section = config.get("tokenizer") or {}
    small, config["tokenizer"] = _with_tokenizer(carried, section, model.path)

    names = _names(style.names, nemo_config.resolved(Settings(config, _CONFIG)))
    description = Description(model.described("NeMo"), model.with_rows(rows).tensors, names)
    partition = Partition(description, degrees, style)
    buffers = model.buffers if native and style.names == model.style.names else {}
    text = nemo_config.dump(config, model.extras.get("document"))
    files = assets.contents({_CONFIG: text, **small})
    for rank in mcore_ranks.ranks(degrees):
        files[_member(rank, degrees)] = _rank_file(model, partition, rank, buffers)
    if archive != "folder":
        files = {".": tar.gzipped(tar.content(files)) if archive == "gzip" else tar.content(files)}
    library = config["tokenizer"].get("library")
    is_new = not native or library != section.get("library")
    notes = (_TOKENIZER_NOTE,) if is_new and library == "huggingface" else ()
    return Plan(files, lost + model.trimmed_to(rows), notes, keeps_buffers=bool(buffers))


def _style_and_config(model: Model, options: Options) -> tuple[Style, dict[str, Any]]:
    degrees, architecture = options.degrees, model.described("NeMo")
    if degrees != Degrees(degrees.tp, degrees.pp, etp=degrees.tp):
        raise UsageError(
            f"A .nemo archive has a file for each tensor and pipeline rank only, so it cannot have "
            f"{degrees}. Leave out vp, ep and etp, or choose --to megatron."
        )
    own = model.style if model.format == "nemo" else Style()
    spec = chosen("names", options.names, tuple(SPECS), "NeMo") or own.names or "te"
    experts = chosen("experts", options.experts, mcore_ranks.EXPERT_LAYOUTS, "NeMo")
    kept = model.settings.get("nemo")
    if kept and spec != "legacy" and own.names not in SPECS:
        if architecture.head_scale or not architecture.final_norm:
            raise UsageError("Only NeMo's legacy names have headscale and post_ln. Drop --names.")
        kept = {**kept, "mcore_gpt": True, "megatron_legacy": False}
    config = mcore_settings.translated(
        model, "NeMo", kept, nemo_config.write_config, nemo_config.read_config
    )
    mcore_ranks.check_degrees(architecture, degrees)
    stages = mcore_ranks.even_stages(architecture.layers, degrees)
    style = Style(spec, experts or own.experts or "sequential", degrees.pp > 1, stages)
    if architecture.experts:
        config["moe_grouped_gemm"] = style.experts != "sequential"
    if options.dtype or model.format != "nemo":
        config["precision"] = nemo_config.PRECISIONS.get(model.dtype, 32)
    return style, nemo_config.with_degrees(config, degrees)


def _with_tokenizer(
    files: Assets, section: Mapping[str, Any], source: Path
) -> tuple[Assets, dict[str, Any]]:
    """The tokenizer's files as NeMo names them, and the settings that refer to them."""
    files, section = dict(files), dict(section)
    # The library must fit the files, which may be other than those that the settings were for.
    is_sentencepiece = tokenizer.MODEL in files and not tokenizer.is_tiktoken(files)
    if tokenizer.MODEL in files and not is_sentencepiece:
        files = dict(tokenizer.for_transformers(files, begins=True))
    has_another = tokenizer.is_for_transformers(files) or tokenizer.VOCABULARY in files
    if section.get("library") == "sentencepiece" and has_another and not is_sentencepiece:
        section["library"] = None
    if is_sentencepiece and not section.get("model"):
        section |= {"library": "sentencepiece", "type": None}
    elif tokenizer.is_for_transformers(files) and not section.get("library"):
        section |= {"library": "huggingface", "type": str(source.resolve()), "use_fast": True}
    elif tokenizer.VOCABULARY in files and not section.get("library"):
        section |= {"library": "megatron", "type": "GPT2BPETokenizer"}
    for key, usual in _TOKENIZER_FILES.items():
        reference = section.get(key) or ""
        member = str(reference).removeprefix("nemo:")
        if usual not in files:
            section |= {key: None} if member != reference and member not in files else {}
            continue
        if not _MEMBER_NAME.fullmatch(member):
            member = f"{hashlib.sha256(usual.encode()).hexdigest()[:32]}_{usual}"
        files[member], section[key] = files.pop(usual), f"nemo:{member}"
    return files, section


def _rank_file(model: Model, partition: Partition, rank: Rank, buffers: Tensors) -> Content:
    spec = partition.style.names
    if spec == "legacy":
        state: dict[str, Any] = partition.state(rank)
    else:
        stateful = model.extras.get("stateful", ()) if spec == "te" else ()
        state = mcore_ranks.with_extra_states(partition, rank, 0, stateful)
    return torch_save.content(
        {f"model.{key}": value for key, value in {**state, **buffers}.items()}
    )
