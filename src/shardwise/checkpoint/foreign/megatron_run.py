"""What Megatron-LM's two formats share: the tracker file, and the dictionary around the weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardwise.checkpoint import assets, tokenizer
from shardwise.checkpoint.containers import pickles
from shardwise.checkpoint.containers.pickles import Call, Global
from shardwise.checkpoint.engine.assemble import some_of
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.engine.output import Content
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.foreign import mcore_ranks, mcore_settings, megatron_args, padding
from shardwise.checkpoint.foreign.mcore_names import SPECS
from shardwise.checkpoint.model import Model, Options, Plan, Style, Tensors, chosen
from shardwise.checkpoint.settings import Settings
from shardwise.errors import UsageError

TRACKER = "latest_checkpointed_iteration.txt"
MODEL_KEY = re.compile(r"model\d*")
# Megatron loads a release without looking for optimizer or random state.
_RELEASE = "release"
_SAVED = (
    *("mp_rank_*", "*.distcp", "common.pt", "metadata.json", "integrity.json"),
    *("*/.zarray", "*/shard_*.pt"),
)
_TOKENIZERS_THAT_ADD_TOKENS = ("SentencePieceTokenizer", "Llama3Tokenizer", "MultimodalTokenizer")
_UNKNOWN_VOCABULARY = (
    "The source does not say which of its embedding rows are padding, so all are kept. "
    "With --tokenizer, the padding is what Megatron computes for the new degree."
)


def find(path: Path) -> Path | None:
    """The iteration's folder that `path` is, or that its tracker file names."""
    if (path / TRACKER).exists():
        return _tracked(path)
    marks = ("mp_rank_*", "*.distcp", "common.pt")
    if any(next(path.glob(mark), None) for mark in marks):
        return path
    if saved := sorted(
        folder.name for name in ("iter_*/", "release/") for folder in path.glob(name)
    ):
        raise DamagedCheckpoint(
            f"{path} lacks {TRACKER}. Give one of its iterations, such as {path / saved[-1]}."
        )
    return None


def _tracked(root: Path) -> Path:
    data = Extent.of(root / TRACKER).read()
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    text = data.decode(encoding, "replace").strip()
    if text != _RELEASE and not re.fullmatch(r"[0-9]{1,18}", text):
        raise DamagedCheckpoint(
            f"{root / TRACKER} holds {text[:40]!r}, but must hold an iteration's number or the "
            f"word {_RELEASE}. Correct it."
        )
    folder = root / (text if text == _RELEASE else f"iter_{int(text):07d}")
    if not folder.is_dir():
        raise DamagedCheckpoint.because(f"{root / TRACKER} names {folder}, which is missing")
    return folder


def args_in(top: Mapping[str, Any], label: str) -> Settings:
    args = top.get("args")
    values = args.state if isinstance(args, Call) else args
    if not isinstance(values, dict):
        raise UsageError(
            f"{label} has no `args`, so the model's sizes are unknown. Give a checkpoint that "
            "Megatron-LM saved, or for NeMo the whole archive."
        )
    return Settings(values, f"args in {label}")


def model_from(
    kind: str, folder: Path, top: Mapping[str, Any], args: Settings, tensors: Tensors, style: Style
) -> Model:
    """`top` is the saved dictionary."""
    root = folder.parent if (folder.parent / TRACKER).exists() else folder
    files, others = assets.collect(folder, _saved_names(folder))
    if root != folder:
        outer, beside = assets.collect(root, {TRACKER, folder.name})
        files, others = outer | files, others + beside
    carried = assets.read_carried(root / assets.CARRIED)
    rest = {key: v for key, v in top.items() if key != "args" and not MODEL_KEY.fullmatch(key)}
    counters = {key: value for key, value in rest.items() if isinstance(value, int | float | str)}
    kept = {key: value for key, value in args.values.items() if pickles.is_data(value)}
    lost = {
        "training state": [key for key in rest if key not in counters and rest[key] is not None],
        "arguments that are not plain data": [str(key) for key in args.values if key not in kept],
    }
    model = Model(
        kind,
        root,
        megatron_args.read_args(args),
        tensors,
        degrees=megatron_args.read_degrees(args),
        style=style,
        settings={**carried, "megatron": kept},
        assets=files,
        extras={"counters": counters},
        left_behind=(*(f"{what}: {some_of(keys)}" for what, keys in lost.items() if keys), *others),
    )
    return _with_tokenizer(model, args)


def _saved_names(folder: Path) -> set[str]:
    """What an iteration's folder has for the weights, as opposed to what was put beside them."""
    found = (path.relative_to(folder) for mark in _SAVED for path in folder.glob(mark))
    return {path.parts[0] for path in found}


def _with_tokenizer(model: Model, args: Settings) -> Model:
    """Megatron saves only the tokenizer's path, which may still hold, or have come along."""
    paths = [args.get(key) for key in ("tokenizer_model", "vocab_file")]
    named = [Path(path) for path in paths if isinstance(path, str) and path]
    places = [place for path in named for place in (model.path / path.name, path)]
    files = tokenizer.named_elsewhere(model.assets, places, model.stored_rows)

    kind, extra = args.get("tokenizer_type"), args.size("vocab_extra_ids", 0)
    stated = args.size("vocab_size", 0)
    if stated and kind:  # Megatron goes by the tokenizer, whatever --vocab-size says.
        stated = max(stated, tokenizer.size(files) or 0)
    complete = kind not in _TOKENIZERS_THAT_ADD_TOKENS and not extra
    return padding.with_vocabulary(
        replace(model, assets=files), args, stated and stated + extra, complete
    )


def style_in(args: Settings) -> Style:
    """The layer spec and the expert layout that these arguments would build."""
    names = "te" if args.get("transformer_impl") == "transformer_engine" else "local"
    grouped = (
        "grouped" if args.flag("moe_use_legacy_grouped_gemm") or names == "local" else "te-grouped"
    )
    return Style(names, grouped if args.flag("moe_grouped_gemm") else "sequential")


@dataclass(frozen=True)
class Target:
    """A model made ready for either format: checked, padded, and with its arguments."""

    model: Model
    style: Style
    top: Mapping[str, Any]
    """The saved dictionary, but for the weights."""
    stateful: frozenset[str]
    around: Plan

    def plan(self, files: Mapping[str, Content]) -> Plan:
        inner = {f"{_RELEASE}/{name}": content for name, content in files.items()}
        return replace(self.around, files={**inner, **self.around.files})


def prepare(model: Model, options: Options, checkpoint_format: str) -> Target:
    chosen("archive", options.archive, (), "Megatron")
    args = mcore_settings.translated(
        model,
        "Megatron",
        model.settings.get("megatron"),
        megatron_args.write_args,
        megatron_args.read_args,
    )
    mcore_ranks.check_degrees(model.described("Megatron"), options.degrees)
    style, native = _style(model, options, args), model.format.startswith("megatron")
    multiple, rows = padding.for_target(model, args, options, native=native)

    args = megatron_args.with_degrees(args, options.degrees, style.stage_layers) | {
        padding.MULTIPLE: multiple,
        "padded_vocab_size": rows,
        "ckpt_format": checkpoint_format,
        "use_dist_ckpt": checkpoint_format != "torch",
        "use_legacy_models": False,
        "transformer_impl": "transformer_engine" if style.names == "te" else "local",
        "moe_grouped_gemm": style.experts != "sequential",
        "moe_use_legacy_grouped_gemm": style.experts == "grouped",
    }
    if options.dtype or not native:
        args |= megatron_args.dtype_args(model.dtype)
    if not native:
        args |= {"vocab_size": model.vocabulary, "vocab_extra_ids": 0}
    top = {"args": Call(Global("argparse", "Namespace"), state=args, new=True), "iteration": 0}
    top |= {**model.extras.get("counters", {}), "checkpoint_version": 3.0}
    stateful = model.extras.get("stateful", frozenset()) if style.names == "te" else frozenset()

    unstated = {} if args.get("vocab_size") else padding.to_carry(model, rows)
    files, lost = assets.carry(model, "megatron", **unstated)
    around = Plan(
        assets.contents({**files, TRACKER: _RELEASE.encode()}),
        lost + model.trimmed_to(rows),
        () if model.vocabulary else (_UNKNOWN_VOCABULARY,),
    )
    return Target(model.with_rows(rows), style, top, stateful, around)


def _style(model: Model, options: Options, args: Mapping[str, Any]) -> Style:
    degrees, usual = options.degrees, style_in(Settings(args, "args"))
    own = model.style if model.format.startswith("megatron") else Style()
    names = chosen("names", options.names, tuple(SPECS), "Megatron")
    experts = chosen("experts", options.experts, mcore_ranks.EXPERT_LAYOUTS, "Megatron")
    same_stages = (model.degrees.pp, model.degrees.vp) == (degrees.pp, degrees.vp)
    layers = model.described("Megatron").layers
    return Style(
        names=names or (own.names if own.names in SPECS else usual.names),
        experts=experts or own.experts or usual.experts,
        stores_tied_head=degrees.pp > 1,
        stage_layers=(own.stage_layers if same_stages else ())
        or mcore_ranks.even_stages(layers, degrees),
    )
