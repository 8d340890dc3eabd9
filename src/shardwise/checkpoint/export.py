"""A training checkpoint as a Hugging Face folder, of which several processes may write a share."""

import functools
import hashlib
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import IO, cast

import torch

from shardwise.checkpoint import sources
from shardwise.checkpoint.engine.computed import rounding_squares
from shardwise.checkpoint.engine.files import crc32
from shardwise.checkpoint.engine.output import Progress, write_files
from shardwise.checkpoint.hf import folder as hf
from shardwise.checkpoint.model import Options


class Export:
    """A file is written whole by one process, so its bytes do not depend on how many there are.

    With no `dtype`, it has the weights that a LoRA run's factors add to, as they are stored.
    """

    def __init__(self, checkpoint: Path, dtype: torch.dtype | None) -> None:
        model = sources.read(checkpoint, merged=dtype is not None)
        model = hf.decoded(model) if dtype else model
        self._files = hf.plan(model.cast(dtype) if dtype else model, Options()).files
        self._merged, self._dtype = model.merged, dtype
        self.sizes = {name: content.size for name, content in self._files.items()}
        described = json.dumps([self.sizes, list(model.tensors)])
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()
        """Shares fit together only if this is the same in every process."""

    def share(self, rank: int, world_size: int) -> list[str]:
        """The names of a rank's files. Weights come in files of about equal size."""
        return sorted(self.sizes, key=lambda name: -self.sizes[name])[rank::world_size]

    def write(
        self, folder: Path, names: Collection[str], progress: Progress | None = None
    ) -> dict[str, int]:
        """Returns each file's CRC-32, which is taken on the way."""
        sums = {}

        def write(name: str, file: IO[bytes]) -> None:
            summing = _Summing(file)
            self._files[name].write(cast(IO[bytes], summing))
            sums[name] = summing.checksum

        files = {
            folder / name: replace(self._files[name], write=functools.partial(write, name))
            for name in names
        }
        write_files(files, progress)
        return sums

    def rounding(self, rank: int, world_size: int) -> tuple[float, float]:
        """A rank's share of the squared norms of the rounding error and of LoRA's update."""
        merged = () if self._dtype == torch.float32 else self._merged[rank::world_size]
        return rounding_squares(merged, self._dtype)


class _Summing:
    """A file that can only be written in order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.checksum = file, 0

    def write(self, block: bytes | memoryview) -> int:
        self.checksum = crc32([block], self.checksum)
        return self._file.write(block)
