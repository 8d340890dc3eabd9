"""What `--model` names: stored weights or a configuration alone, and the tokenizer beside it."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardwise import compat
from shardwise.checkpoint import StoredModel, open_model, sources
from shardwise.checkpoint.engine.files import METADATA_LIMIT, Extent
from shardwise.checkpoint.hf.folder import CONFIG, recognizes
from shardwise.checkpoint.settings import read_json
from shardwise.data import byte_tokenizer, load_tokenizer
from shardwise.data.read.files import type_by_name
from shardwise.errors import UsageError
from shardwise.layout import Part
from shardwise.model.structure import aliases
from shardwise.paths import expanded
from shardwise.train.job.folder import RunFolder
from shardwise.train.job.metrics import are_own_metrics
from shardwise.train.start.changes import Changes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# A folder with any of these was meant to hold weights, so a fault in them must not mean "fresh".
_LIKE_WEIGHTS = re.compile(
    r"(?i).*\.(safetensors.*|(bin|pt[he]?|gg(uf|ml)|nemo|ckpt|h5|msgpack|onnx|np[yz]|distcp|pkl"
    r"|tflite|keras|index\.json|tar|tgz|zip|7z|rar|incomplete|part|crdownload|aria2)(\W.*)?)"
    r"|(model|weights)\.(?!json|ya?ml|txt|md|py|png)\w+|iter_\d+|adapter_config\.json"
)
_DOWNLOADS = ".cache/huggingface/download"
_OF_NO_EFFECT = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")
_SAMPLED_ELEMENTS = 256


@dataclass(frozen=True)
class Source:
    name: str
    weights: Path | None
    """None for fresh weights."""
    assets: Mapping[str, bytes]
    """The small files that checkpoints and the export carry. No save depends on a file for them."""
    fingerprint: str
    """Tells models apart by configuration and a sample of each tensor, wherever they lie."""
    changes: Changes = field(default_factory=Changes)


class Origin:
    """Fetches each part of a model only when it is asked for, so that weights can come last."""

    def __init__(self, model: str, out: Path | None) -> None:
        path = expanded(model)
        self.is_local = path.exists()
        self.name = str(path.absolute()) if self.is_local else model
        self.config_file = _config_alone(path, out) if self.is_local else None
        """Set only for fresh weights, which a name on the Hub never means."""

    @functools.cached_property
    def stored(self) -> StoredModel:
        path = sources.locate(self.name, bare_names=True)
        if (path / CONFIG).is_file() and not (recognizes(path) or sources.has_other_settings(path)):
            found = next(_like_weights(path, None), None)
            seen = f"It has {found.relative_to(path)}, but" if found else "It has"
            fix = "Download them, or" if self.is_local else "Fetch them with a network, or"
            raise UsageError(
                f"The weights of {self.name} are missing. {seen} no model.safetensors or "
                f"pytorch_model.bin. {fix} give --model {path / CONFIG} for fresh weights."
            )
        return open_model(path)

    @functools.cached_property
    def tokenizer_place(self) -> str | None:
        """None if the model has no tokenizer."""
        path = self.config_file.parent if self.config_file else Path(self.name)
        if not self.is_local:
            return self.name
        if not (self.config_file or recognizes(path)):
            return self.name if self.stored.assets().keys() & {*TOKENIZER_FILES} else None
        return str(path) if any((path / name).is_file() for name in TOKENIZER_FILES) else None

    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """As `shardwise data` loads it. transformers repairs some by their name on the Hub."""
        if self.tokenizer_place:
            return load_tokenizer(self.tokenizer_place)
        if self.config_file:
            return byte_tokenizer()
        raise UsageError(f"{self.stored.path} has no tokenizer. Name one with --tokenizer.")

    def source(self, assets: Mapping[str, bytes], changes: Changes) -> Source:
        if self.config_file:
            values = read_json(Extent.of(self.config_file))
            return Source(self.name, None, assets, _fingerprint(values, None))
        fingerprint = _fingerprint(self.stored.config, self.stored)
        fingerprint += changes.adapter.fingerprint() if changes.adapter else ""
        return Source(self.name, Path(self.stored.path).resolve(), assets, fingerprint, changes)

    def check_fits(self, model: nn.Module) -> None:
        """All of the model must be stored, and nothing more but what transformers ignores."""
        if self.config_file:
            return
        tied, ignorable, shapes = (
            aliases(model),
            compat.ignorable_patterns(model),
            self.stored.shapes,
        )
        expected = {n: tuple(x.shape) for n, x in model.state_dict().items() if n not in tied}
        stored = (n for n in shapes if not any(re.search(each, n) for each in ignorable))
        for name in sorted({*expected, *stored}):
            if shapes.get(name) != expected.get(name):
                raise UsageError(
                    f"{self.name} does not fit its own config.json: {name} is stored as "
                    f"{shapes.get(name, 'nothing')}, and should be {expected.get(name, 'absent')}."
                )


def load_settings(model: str | None) -> dict[str, Any]:
    """The contents of config.json. Of a hub name, nothing else is fetched."""
    if not model:
        raise UsageError("--model is missing. Give a hub name, a checkpoint or a config.json.")
    path = sources.locate(model, only=[CONFIG], bare_names=True)
    file = path / CONFIG if path.is_dir() and not sources.has_other_settings(path) else path
    if file.is_file() and file.suffix.lower() == ".json":
        return read_json(Extent.of(file))
    return open_model(path).config


def _config_alone(path: Path, out: Path | None) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() == ".json" else None
    # The Hub's cache holds only the files that were asked for so far.
    is_cached = path.resolve().parent.name == "snapshots"
    is_alone = (path / CONFIG).is_file() and not is_cached and not any(_like_weights(path, out))
    return path / CONFIG if is_alone else None


def _like_weights(folder: Path, out: Path | None, depth: int = 3) -> Iterator[Path]:
    """In the folder or a few levels below it, but for the folders of runs."""
    for path in sorted(folder.glob("[!.]*")):
        if out and path.is_dir() and _holds_run(path, out):
            continue
        is_data = type_by_name(path.name) is not None
        is_large = not is_data and path.is_file() and path.stat().st_size > METADATA_LIMIT
        if _LIKE_WEIGHTS.fullmatch(path.name) or is_large:
            yield path
        elif depth and path.is_dir():
            yield from _like_weights(path, out, depth - 1)
    yield from (folder / _DOWNLOADS).glob("*.incomplete")


def _holds_run(path: Path, out: Path) -> bool:
    metrics = RunFolder(path).metrics
    return path.resolve() == out.resolve() or (metrics.is_file() and are_own_metrics(metrics))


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
