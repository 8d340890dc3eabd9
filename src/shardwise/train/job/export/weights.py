"""Writes an export's weights, each rank a share of the files."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from shardwise.checkpoint import atomic_folder
from shardwise.checkpoint.convert import explaining_writes, require_room
from shardwise.checkpoint.engine.output import WRITERS
from shardwise.checkpoint.export import Export
from shardwise.console import byte_progress, warn
from shardwise.train.job.processes.long_work import Count, Share


@dataclass(frozen=True)
class Written:
    checksums: dict[str, int]
    rounding: float
    """Of merged weights: the norm of the rounding error over that of LoRA's update."""


@dataclass(frozen=True)
class _Part:
    checksums: dict[str, int]
    squares: tuple[float, float] = (0.0, 0.0)


def write_weights(
    checkpoint: Path, target: Path, dtype: torch.dtype | None, share: Share
) -> Written:
    """The folder appears whole or not at all. With no `dtype` it has the frozen weights."""
    with explaining_writes(target), atomic_folder(target) as folder:
        export = Export(checkpoint, dtype)
        total = sum(export.sizes.values())
        require_room(total, folder, target)
        job = functools.partial(_write_share, checkpoint, dtype, folder, export.fingerprint)
        files = sum(name.endswith(".safetensors") for name in export.sizes)
        with byte_progress("Exporting") as show:
            parts = share(job, lambda done: show(done, total), math.ceil(files / WRITERS))
            sums = {name: crc for part in parts for name, crc in part.checksums.items()}
            if left := [name for name in export.sizes if name not in sums]:
                warn(
                    f"Some ranks do not see {folder}, or have other versions of the libraries, so "
                    "the first rank writes their share."
                )
                sums |= export.write(folder, left, show)
    error, update = map(sum, zip(*(part.squares for part in parts), strict=True))
    return Written(sums, math.sqrt(error / update) if update else 0.0)


def _write_share(
    checkpoint: Path,
    dtype: torch.dtype | None,
    folder: Path,
    fingerprint: str,
    rank: int,
    world_size: int,
    count: Count,
) -> _Part:
    # The model's folder may be a link to a disk of the first machine's own.
    if not folder.is_dir() or (export := Export(checkpoint, dtype)).fingerprint != fingerprint:
        return _Part({})
    sums = export.write(folder, export.share(rank, world_size), lambda done, _: count(done))
    return _Part(sums, export.rounding(rank, world_size))
