"""Going on from a checkpoint, on any layout. Every rank calls these together."""

import functools
from pathlib import Path
from typing import Any

from shardwise.checkpoint import (
    DamagedCheckpoint,
    StoredTraining,
    base_checksums,
    open_training,
)
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.output import Progress
from shardwise.console import warn
from shardwise.errors import UsageError
from shardwise.layout import Part
from shardwise.tensor.comm.together import on_first_rank, together
from shardwise.train.job.checkpoints.pieces import is_stored, moment_name
from shardwise.train.job.folder import RunFolder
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


def find_stored(run: Run, trainer: Trainer) -> StoredTraining | None:
    """The checkpoint to go on from, checked."""
    stored = _newest_whole(run.folder, trainer)
    _checksum_base(run, trainer, stored)
    if stored:
        check_unchanged(run, stored.state)
    return stored


def restore(run: Run, trainer: Trainer, stored: StoredTraining | None, progress: Progress) -> None:
    """Fills the weights and the optimizer."""
    load_buffers(trainer.stages, run.initial)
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
        tensor = saved(name, part) if is_stored(run, name) else run.initial[name]
        wanted.append((name, tensor, part, held.local))
        for kind, moments in trainer.moments.items():
            if name in moments:
                wanted.append((name, saved(moment_name(kind, name), part), part, moments[name]))
    read_parts(wanted, progress)
