"""Saving a parallel model as transformers would save the whole one."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from shardwise.checkpoint import Piece, convert_checkpoint, write_manifest, write_rank
from shardwise.errors import UsageError
from shardwise.layout import Mesh, Part
from shardwise.runtime.groups import current_rank
from shardwise.runtime.state import holdings, mesh_of
from shardwise.runtime.together import on_first_rank, together

_STAGING = ".shardwise.partial"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the whole model, which no rank ever holds. Call it on every rank.

    All ranks must see `folder`. Earlier weights in it are replaced, and its other files stay.
    """
    pretrained: Any = model
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise UsageError(
            f"save_pretrained needs a transformers model, not a {type(model).__name__}. "
            "Save shardwise.full_state_dict(model) instead."
        )
    mesh = mesh_of(model)
    if mesh is None or mesh.size == 1:
        pretrained.save_pretrained(folder)
        return
    target = Path(folder).expanduser()
    parts, whole = target / _STAGING / "parts", target / _STAGING / "whole"

    def begin() -> None:
        shutil.rmtree(parts.parent, ignore_errors=True)
        (parts / "assets").mkdir(parents=True)
        pretrained.config.architectures = [_class_name(model)]
        pretrained.config.save_pretrained(parts / "assets")
        if getattr(model, "generation_config", None):
            pretrained.generation_config.save_pretrained(parts / "assets")

    def finish() -> None:
        write_manifest(parts, records, state={})
        convert_checkpoint(parts, whole, to="hf")
        _move_files(whole, target)

    try:
        on_first_rank(mesh, begin)
        records = together(mesh, lambda: _write_own(model, mesh, parts))
        on_first_rank(mesh, finish)
    except (UsageError, OSError):
        on_first_rank(mesh, lambda: shutil.rmtree(parts.parent, ignore_errors=True))
        raise
    on_first_rank(mesh, lambda: shutil.rmtree(parts.parent))


def _write_own(model: nn.Module, mesh: Mesh, folder: Path) -> Any:
    rank = current_rank(mesh)
    pieces = [Piece(h.name, h.part, h.local) for h in holdings(model) if h.is_first_copy]
    if rank == mesh.ranks[0]:
        persistent = model.state_dict().keys()
        buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in persistent)
        pieces += [Piece(name, Part.whole(buffer.shape), buffer) for name, buffer in buffers]
    return write_rank(folder, rank, [piece for piece in pieces if piece.tensor.numel()])


def _class_name(model: nn.Module) -> str:
    """FSDP2 gives the model a subclass, which transformers could not find by name."""
    made_by_torch = ("torch.", "abc")
    return next(
        c for c in type(model).__mro__ if not c.__module__.startswith(made_by_torch)
    ).__name__


def _move_files(source: Path, target: Path) -> None:
    new = sorted(path.name for path in source.iterdir())
    for name in new:
        (source / name).replace(target / name)
    for path in target.iterdir():
        if _WEIGHT_FILE.fullmatch(path.name) and path.name not in new:
            path.unlink()
