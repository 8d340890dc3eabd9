"""Shardwise's training checkpoint: a safetensors file per rank, and a manifest of what lies where.

docs/checkpoint-format.md specifies it.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from shardwise.checkpoint.containers import safetensors
from shardwise.checkpoint.engine.assemble import Block, assemble
from shardwise.checkpoint.engine.computed import InMemory, Zeros
from shardwise.checkpoint.engine.files import (
    Extent,
    FileTensor,
    Once,
    checksum_of,
    crc32,
    inner_name,
)
from shardwise.checkpoint.engine.lazy import LazyTensor, read_part
from shardwise.checkpoint.engine.output import Content, write_checksummed, write_file
from shardwise.checkpoint.errors import DamagedCheckpoint, parsing
from shardwise.errors import UsageError, did_you_mean
from shardwise.layout import Part

MANIFEST = "manifest.json"
ASSETS = "assets"
VERSION = 1
_FORMAT = "shardwise-training"
_MANIFEST_LIMIT = 1 << 30
_STEP = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Piece:
    """`tensor` is the local tensor of `part` of the logical tensor `name`."""

    name: str
    part: Part
    tensor: torch.Tensor | LazyTensor


Record = dict[str, Any]
"""What a rank wrote, as plain data for whoever writes the manifest."""


def write_rank(
    folder: str | os.PathLike[str],
    rank: int,
    pieces: Iterable[Piece],
    count: Callable[[int], None] | None = None,
) -> Record:
    """Write a rank's file through to the disk. Give each element to one rank only.

    `count` gets the size of each block that is written, and may raise to stop the writing.
    """
    file = f"rank-{rank:05d}.safetensors"
    tensors: dict[str, LazyTensor] = {}
    entries: dict[str, dict[str, Any]] = {}
    for piece in pieces:
        if tuple(piece.tensor.shape) != piece.part.local_shape:
            raise UsageError(
                f"The piece of {piece.name} has shape {tuple(piece.tensor.shape)}, "
                f"but its part has shape {piece.part.local_shape}."
            )
        key = f"{piece.name}#{len(tensors)}" if piece.name in tensors else piece.name
        tensors[key] = (
            piece.tensor if isinstance(piece.tensor, LazyTensor) else InMemory(piece.tensor)
        )
        spans = [[[span.start, span.stop] for span in spans] for spans in piece.part.spans]
        entries[key] = {"name": piece.name, "shape": list(piece.part.shape), "spans": spans}
    header, ordered = safetensors.arranged(tensors)

    def write(stream: IO[bytes]) -> None:
        offset = stream.write(header)
        for key, tensor in ordered.items():
            checksum = write_checksummed(stream, tensor.stream())
            dtype = safetensors.DTYPE_NAMES[tensor.dtype]
            entries[key] |= {"dtype": dtype, "offset": offset, "crc32": checksum}
            offset += tensor.nbytes

    size = len(header) + sum(tensor.nbytes for tensor in tensors.values())
    write_file(Path(folder) / file, Content(size, write), count)
    summary = {"size": size, "checked": len(header), "crc32": crc32([header])}
    return {"file": file, "summary": summary, "pieces": list(entries.values())}


def write_manifest(
    folder: Path, records: Iterable[Record], state: Mapping[str, Any], adapter: Any
) -> None:
    manifest: dict[str, Any] = {"format": _FORMAT, "version": VERSION, "state": state}
    manifest |= {"adapter": adapter, "files": _asset_summaries(folder), "tensors": {}}
    for record in records:
        manifest["files"][record["file"]] = record["summary"]
        for piece in record["pieces"]:
            kind = {"shape": piece["shape"], "dtype": piece["dtype"]}
            entry = manifest["tensors"].setdefault(piece["name"], {**kind, "pieces": []})
            if kind != {key: entry[key] for key in kind}:
                raise UsageError(f"The ranks disagree on the shape or dtype of {piece['name']}.")
            place = {key: piece[key] for key in ("offset", "spans", "crc32")}
            entry["pieces"].append({"file": record["file"], **place})
    manifest = json.loads(json.dumps(manifest))  # As a reader will see it: keys are text.
    stored = StoredTraining(folder, manifest)
    for name in stored.shapes:
        stored.tensor(name)
    text = json.dumps({"sha256": _digest(manifest), **manifest}, separators=(",", ":"))
    write_file(folder / MANIFEST, Content.of(text.encode()))


def _asset_summaries(folder: Path) -> dict[str, Any]:
    files = {
        path: Extent.of(path) for path in sorted(folder.glob(f"{ASSETS}/**/*")) if path.is_file()
    }
    return {
        path.relative_to(folder).as_posix(): {
            "size": file.size,
            "checked": file.size,
            "crc32": crc32(file.stream()),
        }
        for path, file in files.items()
    }


def _digest(manifest: Mapping[str, Any]) -> str:
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def find(path: Path) -> Path | None:
    """The checkpoint that `path` is, or else the newest in it or in its `checkpoints` folder."""
    if any(path.glob("rank-*.safetensors")) or (
        _STEP.fullmatch(path.name) and (path / MANIFEST).exists()
    ):
        return path
    for folder in (path, path / "checkpoints"):
        named = (_STEP.fullmatch(step.name) for step in folder.glob("step-*/"))
        if steps := {int(match[1]): folder / match[0] for match in named if match}:
            return steps[max(steps)]
    return None


def read_manifest(folder: Path) -> dict[str, Any]:
    file = Extent.of(folder / MANIFEST)
    with parsing(file.label, "manifest"):
        manifest = json.loads(file.read(_MANIFEST_LIMIT))
        if manifest.pop("sha256") != _digest(manifest):
            raise DamagedCheckpoint.because(f"{file.label} fails its checksum")
        if (manifest["format"], manifest["version"]) != (_FORMAT, VERSION):
            raise UsageError(
                f"{file.label} is version {manifest['version']!r} of {manifest['format']!r}, but "
                f"this release reads version {VERSION} of {_FORMAT!r}. Upgrade Shardwise."
            )
    return manifest


class StoredTraining:
    """The tensors as they were stored: weights, LoRA factors and optimizer state."""

    def __init__(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self.folder = folder
        self._label = str(folder / MANIFEST)
        with parsing(self._label, "manifest"):
            self.state: dict[str, Any] = manifest["state"]
            self.adapter: dict[str, Any] | None = manifest["adapter"]
            self._summaries, self._entries = manifest["files"], manifest["tensors"]
            self._files = {name: self._file(name) for name in self._summaries}
            self.shapes = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}
            self.dtypes = {
                name: safetensors.DTYPES[entry["dtype"]] for name, entry in self._entries.items()
            }

    def _file(self, name: str) -> Extent:
        file = Extent.of(self.folder / inner_name(name, self._label))
        if file.size != (size := self._summaries[name]["size"]):
            raise DamagedCheckpoint.because(
                f"{file.label} is truncated or changed: it has {file.size:,} bytes, not {size:,}"
            )
        return file

    def read_part(self, name: str, part: Part, out: torch.Tensor) -> None:
        """Fill `out` with the local tensor of `part`. Checksums are left to `verify`."""
        if name not in self.shapes:
            raise UsageError(
                f"{self.folder} has no tensor {name}.{did_you_mean(name, self.shapes)}"
            )
        read_part(name, self.tensor(name), part, out)

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check one rank's share of the checksums. Together the ranks check every byte."""
        with parsing(self._label, "manifest"):
            pieces = [
                (piece.extent, piece.check)
                for name in self._entries
                for _, piece in self._pieces(name, checked=True)
            ]
            checks = [check for _, check in sorted(pieces, key=lambda pair: -pair[0].size) if check]
            for check in [*checks, *map(self._file_check, self._files)][rank::world_size]:
                check()

    def verify_all_but_tensors(self) -> None:
        with parsing(self._label, "manifest"):
            for name in self._files:
                self._file_check(name)()

    def _file_check(self, name: str) -> Once:
        summary = self._summaries[name]
        start = self._files[name].within(0, summary["checked"])
        return checksum_of(start, summary["crc32"], "The text")

    def tensor(self, name: str, *, checked: bool = False) -> LazyTensor:
        """With `checked`, each piece is compared with its checksum when it is first read."""
        with parsing(self._label, "manifest"):
            blocks = [
                Block(box, piece.window(local), f"a piece in {piece.extent.label}")
                for part, piece in self._pieces(name, checked=checked)
                for box, local in part.boxes()
            ]
            if 0 in self.shapes[name]:
                return Zeros(self.shapes[name], self.dtypes[name])
            return assemble(name, self.shapes[name], blocks)

    def _pieces(self, name: str, *, checked: bool) -> Iterable[tuple[Part, FileTensor]]:
        for piece in self._entries[name]["pieces"]:
            spans = ([range(start, stop) for start, stop in spans] for spans in piece["spans"])
            part, dtype = Part.of(self.shapes[name], spans), self.dtypes[name]
            size = math.prod(part.local_shape) * dtype.itemsize
            data = self._files[piece["file"]].within(piece["offset"], size)
            check = checksum_of(data, piece["crc32"], name) if checked else None
            yield part, FileTensor(name, data, dtype, part.local_shape, check=check)
