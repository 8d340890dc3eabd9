"""What the trainer opens and writes."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint import assets, sources
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.engine.lazy import read_part
from shardwise.checkpoint.engine.output import write_file
from shardwise.checkpoint.export import Export
from shardwise.checkpoint.hf import folder as hf
from shardwise.checkpoint.model import Model
from shardwise.checkpoint.native import trained, training
from shardwise.checkpoint.native.trained import Adapter
from shardwise.checkpoint.native.training import Record, StoredTraining
from shardwise.errors import UsageError, did_you_mean
from shardwise.layout import Part
from shardwise.paths import StrPath


class StoredModel:
    """A checkpoint as a transformers model's `state_dict`. A tied head is absent.

    Quantized weights are decoded as they are read.
    """

    def __init__(self, model: Model) -> None:
        self._model = hf.exportable(hf.decoded(model))
        self.tensors = hf.in_memory(self._model)
        self.path = model.path
        self.config = hf.config_of(self._model)
        self.shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in self.tensors.items()}

    def read_part(self, name: str, part: Part, out: torch.Tensor) -> None:
        """Fill `out` with the local tensor of `part`, cast to its dtype and on its device.

        Where the source has a checksum or a replica for a stored piece, the first read of that
        piece checks all of it. Otherwise only the part's own boxes are read.
        """
        if name not in self.tensors:
            raise UsageError(f"{self.path} has no tensor {name}.{did_you_mean(name, self.shapes)}")
        read_part(name, self.tensors[name], part, out)

    def assets(self) -> dict[str, Extent | bytes]:
        """The config, the generation config, the tokenizer and the chat template."""
        files, _ = hf.small_files(self._model, remember_style=True)
        # A model card does not describe what is trained from it.
        return {name: data for name, data in files.items() if name != "README.md"}

    def write_assets(self, folder: StrPath) -> None:
        for name, content in assets.contents(self.assets()).items():
            write_file(Path(folder) / name, content)


def open_model(path: StrPath) -> StoredModel:
    """Open a checkpoint of any format, or a model on the Hub, without reading its weights."""
    return StoredModel(sources.read(path))


def open_training(folder: StrPath) -> StoredTraining:
    """Open a training checkpoint, or the newest of a run, without reading its tensors."""
    step = training.find(Path(folder)) or Path(folder)
    return StoredTraining(step, training.read_manifest(step))


def write_manifest(
    folder: StrPath,
    records: Iterable[Record],
    *,
    state: Mapping[str, Any],
    adapter: Adapter | None = None,
) -> None:
    """Complete a checkpoint, given every rank's record. What is in `assets/` gets checksums too."""
    entry = adapter and trained.adapter_entry(adapter, sources.read)
    training.write_manifest(Path(folder), records, state, entry)


def base_checksums(base: StrPath, rank: int = 0, world_size: int = 1) -> dict[str, int]:
    """A rank's share of `Adapter.base_crc32`."""
    return trained.checksums(sources.read(base), rank, world_size)


def save_frozen(checkpoint: Path, target: Path) -> None:
    """Write the weights that a LoRA run's factors add to, as a Hugging Face folder."""
    export = Export(checkpoint, None)
    export.write(target, export.sizes)
