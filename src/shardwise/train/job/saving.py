"""Saving a run and restoring it, on any layout. Every rank calls these together."""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint import (
    DamagedCheckpoint,
    Piece,
    StoredTraining,
    atomic_folder,
    base_checksums,
    open_training,
    write_manifest,
    write_rank,
)
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.output import Progress
from shardwise.console import warn
from shardwise.errors import UsageError
from shardwise.layout import Part
from shardwise.model.experts import factor_names
from shardwise.tensor.comm.together import on_first_rank, together
from shardwise.train.faults import RunFailed, writing
from shardwise.train.job.best import spared_step
from shardwise.train.job.folder import RunFolder
from shardwise.train.job.inputs.assets import write_files
from shardwise.train.job.run import Run
from shardwise.train.job.settings import check_unchanged
from shardwise.train.start.initial import fill_parameters, load_buffers, read_parts
from shardwise.train.trainer import Trainer


def newest_state(folder: RunFolder) -> dict[str, Any] | None:
    """The trainer's record in the newest checkpoint whose manifest can be read."""
    for step in folder.saved_steps():
        try:
            return open_training(folder.checkpoint(step)).state
        except DamagedCheckpoint:
            continue
    return None


def save(run: Run, trainer: Trainer, step: int, eval_loss: float | None, is_best: bool) -> None:
    """The checkpoint gets its name only when it is whole, and only then are older ones removed."""
    folder, mesh = run.folder, trainer.mesh
    # A loss shows a ruined update only one step later, when good checkpoints would be gone.
    pieces = list(_pieces(run, trainer))
    if trainer.highest(int(not all(_is_finite(piece.tensor) for piece in pieces))):
        raise RunFailed(
            f"Step {step} left weights or moments that are not finite, so nothing was saved. A "
            "lower --lr may help; pass it with --allow-changes to go on from the last checkpoint."
        )
    pieces += _untrained(run, trainer)
    state = {"step": step, "date": run.date, "settings": run.settings()}
    if eval_loss is not None and math.isfinite(eval_loss):
        state["validation"] = {"loss": eval_loss, "key": run.validation_key(), "is_best": is_best}

    def publish() -> None:
        write_files(draft / "assets", run.source.assets)
        write_manifest(draft, records, state=state, adapter=run.adapter)
        staging.close()
        folder.prune(run.options.keep, spared=spared_step(run))

    with writing(f"the checkpoint of step {step}", folder.checkpoints), ExitStack() as staging:
        target = folder.checkpoint(step)
        draft = on_first_rank(mesh, lambda: staging.enter_context(atomic_folder(target)))
        records = together(mesh, lambda: write_rank(draft, trainer.rank, pieces))
        on_first_rank(mesh, publish)


def file_size(run: Run, trainer: Trainer) -> int:
    """The bytes of tensors that this rank writes in a save."""
    return sum(piece.tensor.nbytes for piece in (*_pieces(run, trainer), *_untrained(run, trainer)))


def find_stored(run: Run, trainer: Trainer) -> StoredTraining | None:
    """The checkpoint to go on from, checked."""
    stored = _newest_whole(run.folder, trainer)
    _checksum_base(run, trainer, stored)
    if stored:
        check_unchanged(run, stored.state)
    return stored


def restore(run: Run, trainer: Trainer, stored: StoredTraining | None, progress: Progress) -> None:
    """Fills the weights and the optimizer."""
    load_buffers(trainer.stage, run.initial)
    if stored is None:
        fill_parameters(trainer.local_shards, run.initial, progress)
    else:
        together(trainer.mesh, lambda: _read_mine(run, trainer, stored, progress))


def _checksum_base(run: Run, trainer: Trainer, stored: StoredTraining | None) -> None:
    """Now and on all ranks, so that a save on a signal need not read the whole frozen model."""
    adapter, mesh = run.adapter, trainer.mesh
    if adapter is None or adapter.base is None:
        return
    mine = functools.partial(base_checksums, adapter.base, trainer.rank, mesh.size)
    for share in together(mesh, mine):
        adapter.base_crc32.update(share)
    before = stored.adapter.get("base_crc32", {}) if stored and stored.adapter else {}
    if changed := [name for name, crc in before.items() if adapter.base_crc32.get(name) != crc]:
        change = f"{changed[0]} in {run.source.name} is not what this run was trained on"
        if not run.options.allow_changes:
            raise UsageError(f"{change}. Restore that model, or pass --allow-changes.")
        if trainer.rank == 0:
            warn(f"Going on although {change}.")


def _is_finite(tensor: Any) -> bool:
    return not tensor.is_floating_point() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _moment_name(kind: str, parameter: str) -> str:
    return f"optimizer/{kind}/{parameter}"


def _is_stored(run: Run, name: str) -> bool:
    """Whether the ranks write the parameter as they hold it, and read it back on a resume."""
    is_frozen = name in run.spec.frozen or name in run.spec.quantized_parts
    return not is_frozen or (run.adapter is not None and run.adapter.base is None)


def _untrained(run: Run, trainer: Trainer) -> list[Piece]:
    """This rank's share of the frozen weights, buffers, towers and draft heads, as they came.

    With LoRA, they stay in their source if that has them.
    """
    spec, adapter = run.spec, run.adapter
    factors = {name for pair in adapter.factors.values() for name in pair} if adapter else set()
    held = factors | {
        name for name in (*spec.shapes, *spec.quantized_parts) if _is_stored(run, name)
    }
    names = sorted((run.changed if adapter and adapter.base else run.initial.keys()) - held)
    names += [factor_names(name)[1] for name in spec.trained_token_weights]
    mine = names[trainer.rank :: trainer.mesh.size]
    return [Piece(name, Part.whole(run.initial[name].shape), run.initial[name]) for name in mine]


def _pieces(run: Run, trainer: Trainer) -> Iterator[Piece]:
    for held in trainer.local_shards:
        if held.is_first_copy and held.local.numel() and _is_stored(run, held.name):
            yield Piece(held.name, held.part, held.local)
            for kind, moments in trainer.moments.items():
                if held.name in moments:
                    yield Piece(_moment_name(kind, held.name), held.part, moments[held.name])


def _newest_whole(folder: RunFolder, trainer: Trainer) -> StoredTraining | None:
    mesh = trainer.mesh
    damage: dict[int, str] = {}

    def set_aside() -> None:
        for damaged, cause in damage.items():
            warn(
                f"The checkpoint of step {damaged} is damaged: {cause} It is kept as "
                f"{folder.set_aside(damaged).name}, and the run falls back to step {step}."
            )

    for step in on_first_rank(mesh, folder.saved_steps):
        path = folder.checkpoint(step)
        try:
            together(mesh, functools.partial(_verify, path, trainer.rank, mesh.size))
        except DamagedCheckpoint as error:
            damage[step] = str(error)
        else:
            on_first_rank(mesh, set_aside)
            return open_training(path)
    if damage:
        raise UsageError(
            f"Every checkpoint in {folder.checkpoints} is damaged. The newest: "
            f"{next(iter(damage.values()))} Restore one, or choose another --out to start again."
        )
    return None


def _verify(path: Path, rank: int, world_size: int) -> None:
    open_training(path).verify(rank, world_size)


def _read_mine(run: Run, trainer: Trainer, stored: StoredTraining, progress: Progress) -> None:
    def saved(name: str, part: Part) -> LazyTensor:
        if stored.shapes.get(name) != part.shape:
            raise UsageError(
                f"This run needs {name} with shape {list(part.shape)}, which its checkpoint "
                "does not hold. The architecture cannot change within a run: "
                "choose another --out."
            )
        return stored.tensor(name)

    wanted = []
    for held in trainer.local_shards:
        name, part = held.name, held.part
        tensor = saved(name, part) if _is_stored(run, name) else run.initial[name]
        wanted.append((name, tensor, part, held.local))
        for kind, moments in trainer.moments.items():
            if name in moments:
                wanted.append((name, saved(_moment_name(kind, name), part), part, moments[name]))
    read_parts(wanted, progress)
