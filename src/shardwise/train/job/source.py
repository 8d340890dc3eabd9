"""What `--model` names: stored weights or a configuration alone, and the tokenizer beside it."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardwise import compat
from shardwise.checkpoint import StoredModel, open_model, sources
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.settings import read_json
from shardwise.data import DataOptions, byte_tokenizer, load_tokenizer
from shardwise.errors import UsageError
from shardwise.layout import Part
from shardwise.model.configs import make_config, model_class
from shardwise.model.structure import aliases
from shardwise.paths import expanded
from shardwise.train.options import TrainOptions

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_CONFIG = "config.json"
_NOT_OF_THE_TOKENIZER = (
    _CONFIG,
    "generation_config.json",
    "shardwise.json",
    "LICENSE*",
    "*processor_config.json",
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# A folder with any of these was meant to hold weights, so a fault in them must not mean "fresh".
_WEIGHT_FILES = (
    "*.safetensors*",
    "*.bin*",
    "*.pt",
    "*.pth",
    "*.gguf",
    "*.nemo",
    "*.ckpt",
    "iter_*",
)
_OF_NO_EFFECT = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")
_SAMPLED_ELEMENTS = 256


@dataclass(frozen=True)
class Source:
    name: str
    weights: Path | None
    """None for fresh weights."""
    shapes: Mapping[str, tuple[int, ...]]
    assets: Path
    """The small files that checkpoints and the export carry, the tokenizer's among them."""
    fingerprint: str
    """Tells models apart by configuration and a sample of each tensor, wherever they lie."""

    def check_fits(self, model: nn.Module) -> None:
        """All of the model must be stored, and nothing more but what transformers ignores."""
        tied, ignorable = aliases(model), compat.ignorable_patterns(model)
        expected = {n: tuple(x.shape) for n, x in model.state_dict().items() if n not in tied}
        stored = (n for n in self.shapes if not any(re.search(each, n) for each in ignorable))
        for name in sorted({*expected, *stored}) if self.weights else ():
            if self.shapes.get(name) != expected.get(name):
                raise UsageError(
                    f"{self.name} does not fit its own config.json: {name} is stored as "
                    f"{self.shapes.get(name, 'nothing')}, and should be "
                    f"{expected.get(name, 'absent')}."
                )


def load_config(model: str | None) -> "PreTrainedConfig":
    """Of a hub name, only config.json is fetched."""
    if not model:
        raise UsageError("--model is missing. Give a hub name, a checkpoint or a config.json.")
    path = sources.locate(model, only=[_CONFIG])
    file = path / _CONFIG if path.is_dir() and not sources.has_other_settings(path) else path
    if file.is_file() and file.suffix.lower() == ".json":
        return make_config(read_json(Extent.of(file)), model)
    return make_config(open_model(path).config, model)


def open_source(options: TrainOptions, data_options: DataOptions, scratch: Path) -> Source:
    assert options.model is not None
    path, assets = sources.locate(options.model), scratch / "assets"
    assets.mkdir()
    name = str(path.absolute()) if expanded(options.model).exists() else options.model
    if config_file := _config_alone(path):
        values = read_json(Extent.of(config_file))
        config = make_config(values, str(config_file))
        _write_fresh_assets(assets, config, config_file.parent, options, data_options)
        return Source(name, None, {}, assets, _fingerprint(values, None))
    stored = open_model(path)
    stored.write_assets(assets)
    if not options.tokenizer and not _has_tokenizer(assets):
        raise UsageError(f"{options.model} has no tokenizer. Name one with --tokenizer.")
    if options.tokenizer or data_options.chat_template:
        _replace_tokenizer(assets, options.tokenizer or assets, data_options)
    fingerprint = _fingerprint(stored.config, stored)
    return Source(name, Path(stored.path).resolve(), stored.shapes, assets, fingerprint)


def _config_alone(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() == ".json" else None
    has_weights = any(any(path.glob(pattern)) for pattern in _WEIGHT_FILES)
    return path / _CONFIG if (path / _CONFIG).is_file() and not has_weights else None


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def _replace_tokenizer(assets: Path, place: str | Path, data_options: DataOptions) -> None:
    tokenizer = load_tokenizer(place, chat_template=data_options.chat_template)
    replacement = assets.with_name("tokenizer")
    tokenizer.save_pretrained(replacement)
    for path in list(assets.iterdir()):
        if any(map(path.match, _NOT_OF_THE_TOKENIZER)):
            path.replace(replacement / path.name)
    shutil.rmtree(assets)
    replacement.rename(assets)


def _write_fresh_assets(
    assets: Path,
    config: "PreTrainedConfig",
    beside: Path,
    options: TrainOptions,
    data_options: DataOptions,
) -> None:
    from transformers import GenerationConfig

    place = options.tokenizer or (beside if _has_tokenizer(beside) else None)
    if place is None:
        place = assets.with_name("bytes")
        byte_tokenizer().save_pretrained(place)
    _replace_tokenizer(assets, place, data_options)
    config.architectures = [model_class(config).__name__]
    config.save_pretrained(assets)
    if (own := beside / "generation_config.json").is_file():
        shutil.copyfile(own, assets / own.name)
        return
    tokenizer = load_tokenizer(assets)
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    GenerationConfig(**{key: getattr(tokenizer, key) for key in keys}).save_pretrained(assets)


def _fingerprint(config: Mapping[str, Any], stored: StoredModel | None) -> str:
    settings = {key: value for key, value in config.items() if key not in _OF_NO_EFFECT}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, shape in sorted(stored.shapes.items()) if stored else ():
        assert stored
        middles = ([range(n)[n // 2 : n // 2 + 1]] for n in shape[:-1])
        part = Part.of(shape, [*middles, *([range(n)[:_SAMPLED_ELEMENTS]] for n in shape[-1:])])
        sample = torch.empty(part.local_shape)
        stored.read_part(name, part, sample)
        digest.update(sample.numpy().tobytes())
    return digest.hexdigest()
