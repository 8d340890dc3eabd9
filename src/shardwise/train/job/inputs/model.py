"""From `--model` to the model that trains, which an adapter and added tokens may change."""

import dataclasses
import functools
import glob
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint import sources
from shardwise.checkpoint.hf.folder import CONFIG, recognizes
from shardwise.checkpoint.hf.quantization import Quantization, declared
from shardwise.data import load_tokenizer
from shardwise.errors import UsageError
from shardwise.model.configs import build_model, make_config, setting
from shardwise.model.structure import Structure, aliases, within
from shardwise.options import flag
from shardwise.paths import expanded
from shardwise.train.freezing import named_by
from shardwise.train.job.inputs.source import TOKENIZER_FILES, Origin, Source, load_settings
from shardwise.train.options import TrainOptions
from shardwise.train.spec import TrainSpec
from shardwise.train.start.adapter import ADAPTER_CONFIG, PeftAdapter, read_settings
from shardwise.train.start.changes import Changes, add_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_ADAPTER_FILES = ["adapter_model.*", "*.json", "*.txt", "*.model", "*.jinja"]
_OF_NO_EFFECT = re.compile(
    r"_.*|.*(dtype|_version|js_config)|(bos|eos|pad)_token_id|use_cache|architectures"
)


class StartingModel:
    """It fetches no weights but an adapter's. `options` are the given ones with the adapter's."""

    def __init__(self, options: TrainOptions) -> None:
        folder = find_adapter(options.model) if options.model else None
        settings, name, adapter = folder and read_settings(folder), options.model, None
        if settings:
            name = options.base or settings.get("base_model_name_or_path")
        elif options.base:
            raise UsageError(f"--base names an adapter's base model, but {name} is no adapter.")
        try:
            values = load_settings(name)
            quantization = declared(values, str(name))
            self.stored_config = make_config(values, str(name))
        except UsageError as error:
            if not folder:
                raise
            cause = f"is an adapter of {name}. {error}" if name else "does not name its base."
            raise UsageError(f"{options.model} {cause} Name the base model with --base.") from None
        assert name
        self.origin = Origin(name, options.out and expanded(options.out).absolute())
        if folder and settings:
            if self.origin.config_file:
                raise UsageError(
                    f"{name}, the adapter's base, has no weights. Give another --base."
                )
            adapter = PeftAdapter.of(folder, settings, build_model(self.stored_config))
        self.changes = Changes(adapter)
        config = self.changes.config(self.stored_config)
        self.options = _with_adapter(options, adapter, config) if adapter else _checked(options)
        if quantization:
            self.options = _of_quantized(self.options, quantization, name)
        if options.add_tokens:
            new = add_tokens(self.tokenizer, options.add_tokens, setting(config, ["vocab_size"]))
            self.changes = Changes(adapter, new)
        self.changes.check_resizable(self.stored_config)
        self.config = self.changes.config(self.stored_config)

    @functools.cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        place = self.options.tokenizer
        return load_tokenizer(place) if place else self.origin.tokenizer()

    def check_fits(self) -> None:
        self.origin.check_fits(build_model(self.stored_config))

    def narrowed(self, spec: TrainSpec) -> TrainSpec:
        return self.changes.adapter.applied_to(spec) if self.changes.adapter else spec


def find_reference(model: StartingModel, source: Source) -> Source | None:
    """Its weights stand in for the model's own for a while, so it must be the same network."""
    options = model.options
    if options.reference in (None, options.model):
        return source if options.reference or options.objective == "dpo" else None
    given = TrainOptions(model=options.reference, tokenizer=options.tokenizer)
    other = StartingModel(dataclasses.replace(given, add_tokens=options.add_tokens))
    if other.changes.adapter:
        raise UsageError(
            f"--reference {options.reference} is an adapter. Give a merged model, or the folder of "
            "the run that made it."
        )
    ours, theirs = (_of_network(each.config.to_dict()) for each in (model, other))
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            raise UsageError(
                f"--reference {options.reference} must be the same network as --model, with other "
                f"weights, but its {key} is {theirs.get(key)!r} and not {ours.get(key)!r}."
                + " Give the --add-tokens that the model was trained with."
                * (key == "vocab_size")
            )
    other.check_fits()
    return other.origin.source({}, other.changes)


def _of_network(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not _OF_NO_EFFECT.fullmatch(str(key))}
    return {key: _of_network(x) if isinstance(x, dict) else x for key, x in kept.items()}


def find_adapter(model: str) -> Path | None:
    """The folder, if it holds a PEFT adapter and no whole model."""
    path = sources.locate(model, only=[CONFIG, ADAPTER_CONFIG], bare_names=True)
    folder = path.parent if path.name.startswith("adapter_") and path.is_file() else path
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    if not expanded(model).exists():
        sources.locate(model, only=[*_ADAPTER_FILES, "model*.safetensors", "pytorch_model*.bin"])
    return None if recognizes(folder) and folder == path else folder.absolute()


def _with_adapter(
    options: TrainOptions, adapter: PeftAdapter, config: "PreTrainedConfig"
) -> TrainOptions:
    for name, own in (("lora", adapter.rank), ("lora_alpha", adapter.alpha)):
        if (given := getattr(options, name)) and not math.isclose(given, own):
            raise UsageError(
                f"{flag(name)} is {given:g}, but the adapter in {options.model} has {own:g}. Leave "
                "it out, or start a new adapter on the merged model."
            )
    model = build_model(config)
    frozen = named_by("freeze", options, model, Structure.of(model))
    frozen |= {alias for alias, name in aliases(model).items() if name in frozen}
    trained = [x for x in adapter.trained_modules if not any(within(name, [x]) for name in frozen)]
    has_tokenizer = any((adapter.folder / name).is_file() for name in TOKENIZER_FILES)
    return dataclasses.replace(
        options,
        lora=adapter.rank,
        lora_alpha=adapter.alpha,
        unfreeze=(*options.unfreeze, *map(glob.escape, trained)),
        tokenizer=options.tokenizer or (str(adapter.folder) if has_tokenizer else None),
    )


def _of_quantized(options: TrainOptions, stored: Quantization, name: str) -> TrainOptions:
    if options.quantize not in (None, stored.encoding.name):
        raise UsageError(
            f"{name} is quantized already, in {stored.encoding.name}, and is not encoded again. "
            "Leave out --quantize."
        )
    return dataclasses.replace(options, quantize=None, stored_quantization=stored)


def _checked(options: TrainOptions) -> TrainOptions:
    is_of_lora = options.lora_alpha is not None or options.lora_targets or not options.lora_tokens
    if not options.lora and is_of_lora:
        raise UsageError(
            "--lora-alpha, --lora-targets and --no-lora-tokens need a rank. Add --lora RANK."
        )
    if options.quantize and not (options.lora or options.is_evaluation):
        raise UsageError("--quantize holds weights frozen, so it needs --lora RANK.")
    if options.merge is False and not options.lora:
        raise UsageError("--no-merge exports only an adapter, so it needs --lora RANK.")
    return options
