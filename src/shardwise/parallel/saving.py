"""Saving a parallel model as transformers would save the whole one."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from shardwise.checkpoint import Piece, convert_checkpoint, write_manifest, write_rank
from shardwise.checkpoint.hf.mapping import model_of
from shardwise.errors import UsageError
from shardwise.layout import Mesh, Part
from shardwise.parallel.state import gather_state, local_shards
from shardwise.paths import expanded
from shardwise.tensor.attachment import mesh_of
from shardwise.tensor.comm.groups import current_rank
from shardwise.tensor.comm.together import on_first_rank, together

_STAGING = ".shardwise.partial"
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the whole model. Call it on every rank.

    No rank ever holds one of transformers' causal language models whole.
    The first gathers any other model. All ranks must see `folder`. Earlier weights in it are
    replaced, and its other files stay.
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
    target = expanded(folder)
    parts, whole = target / _STAGING / "parts", target / _STAGING / "whole"

    def begin() -> None:
        shutil.rmtree(parts.parent, ignore_errors=True)
        (parts / "assets").mkdir(parents=True)
        pretrained.config.architectures = [_own_class(model).__name__]
        pretrained.config.save_pretrained(parts / "assets")
        if getattr(model, "generation_config", None):
            pretrained.generation_config.save_pretrained(parts / "assets")

    def finish() -> None:
        write_manifest(parts, records, state={})
        convert_checkpoint(parts, whole, to="hf")
        _move_files(whole, target)

    def write_gathered() -> None:
        shutil.rmtree(whole.parent, ignore_errors=True)
        whole.mkdir(parents=True)
        type(pretrained).save_pretrained(model, whole, state_dict=state)
        if not any(whole.iterdir()):
            raise UsageError(
                f"transformers writes only on rank 0, which is not the first of {mesh}. "
                "Save shardwise.full_state_dict(model) instead."
            )
        _move_files(whole, target)

    try:
        if _converter_knows(model):
            on_first_rank(mesh, begin)
            records = together(mesh, lambda: _write_own(model, mesh, parts))
            on_first_rank(mesh, finish)
        else:
            state = gather_state(model, keep=current_rank(mesh) == mesh.ranks[0])
            on_first_rank(mesh, write_gathered)
    except (UsageError, OSError):
        on_first_rank(mesh, lambda: shutil.rmtree(parts.parent, ignore_errors=True))
        raise
    on_first_rank(mesh, lambda: shutil.rmtree(parts.parent))


def _converter_knows(model: Any) -> bool:
    """It takes a language model as transformers builds it, with no other head and no adapter."""
    plain = model_of(model.config.to_dict())
    if plain is None or plain.state_dict().keys() != model.state_dict().keys():
        return False
    return type(plain) is _own_class(model)


def _write_own(model: nn.Module, mesh: Mesh, folder: Path) -> Any:
    rank = current_rank(mesh)
    pieces = [Piece(h.name, h.part, h.local) for h in local_shards(model) if h.is_first_copy]
    if rank == mesh.ranks[0]:
        persistent = model.state_dict().keys()
        buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in persistent)
        pieces += [Piece(name, Part.whole(buffer.shape), buffer) for name, buffer in buffers]
    return write_rank(folder, rank, [piece for piece in pieces if 0 not in piece.tensor.shape])


def _own_class(model: nn.Module) -> type:
    """FSDP2 gives the model a subclass, which transformers could not find by name."""
    made_by_torch = ("torch.", "abc")
    return next(c for c in type(model).__mro__ if not c.__module__.startswith(made_by_torch))


def _move_files(source: Path, target: Path) -> None:
    new = sorted(str(path.relative_to(source)) for path in source.rglob("*") if path.is_file())
    for name in new:
        (target / name).parent.mkdir(exist_ok=True)
        (source / name).replace(target / name)
    if not any(map(_WEIGHT_FILE.fullmatch, new)):  # an adapter, whose base may lie here
        return
    for path in target.iterdir():
        if _WEIGHT_FILE.fullmatch(path.name) and path.name not in new:
            path.unlink()
