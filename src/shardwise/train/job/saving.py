"""Saving a run and restoring it, on any layout. Every rank calls these together."""

import functools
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
from shardwise.console import warn
from shardwise.errors import UsageError
from shardwise.layout import Part
from shardwise.model.experts import factor_names
from shardwise.options import flag
from shardwise.parallel.state import LocalShard
from shardwise.tensor.comm.together import on_first_rank, together
from shardwise.train.faults import RunFailed, writing
from shardwise.train.initial import fill_parameters, load_buffers
from shardwise.train.job.assets import write_files
from shardwise.train.job.folder import RunFolder
from shardwise.train.job.run import Run
from shardwise.train.trainer import Trainer

_FIXED = ("lora", "lora_targets", "lora_tokens")
# These are compared by a hash, which would tell the user nothing.
_HASHED = {
    "model": "--model has other weights or another configuration",
    "data": "--data gives other tokens (the files, the tokenizer or a data option changed, or this "
    "release reads them more exactly: `shardwise data` shows how)",
}


def newest_state(folder: RunFolder) -> dict[str, Any] | None:
    """The trainer's record in the newest checkpoint whose manifest can be read."""
    for step in folder.saved_steps():
        try:
            return open_training(folder.checkpoint(step)).state
        except DamagedCheckpoint:
            continue
    return None


def check_unchanged(run: Run, state: dict[str, Any]) -> list[str]:
    """Refuses a resume that would alter the result, or returns the changes that were allowed."""
    before = state["settings"]
    changes = [
        _HASHED.get(name) or f"{flag(name)} was {before[name]} and is now {value}"
        for name, value in run.settings().items()
        if name in before and before[name] != value
    ]
    if fixed := [
        name for name in _FIXED if name in before and before[name] != run.settings().get(name)
    ]:
        raise UsageError(
            f"{run.folder.root} holds a run with {flag(fixed[0])} {before[fixed[0]]}, not "
            f"{run.settings()[fixed[0]]}. What trains cannot change in a run: choose another --out."
        )
    if changes and not run.options.allow_changes:
        raise UsageError(
            f"{run.folder.root} holds a run that was started otherwise: {'; '.join(changes)}. "
            "Restore that, choose another --out, or pass --allow-changes to go on from its "
            "weights."
        )
    if state["step"] > run.steps:
        raise UsageError(
            f"--steps {run.steps} is before step {state['step']}, which {run.folder.root} has "
            "reached. Raise it, or choose another --out."
        )
    return changes


def save(run: Run, trainer: Trainer, step: int) -> None:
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

    def publish() -> None:
        write_files(draft / "assets", run.source.assets)
        write_manifest(draft, records, state=state, adapter=run.adapter)
        staging.close()
        folder.prune(run.options.keep)

    with writing(f"the checkpoint of step {step}", folder.checkpoints), ExitStack() as staging:
        target = folder.checkpoint(step)
        draft = on_first_rank(mesh, lambda: staging.enter_context(atomic_folder(target)))
        records = together(mesh, lambda: write_rank(draft, trainer.rank, pieces))
        on_first_rank(mesh, publish)


def file_size(run: Run, trainer: Trainer) -> int:
    """The bytes of tensors that this rank writes in a save."""
    return sum(piece.tensor.nbytes for piece in (*_pieces(run, trainer), *_untrained(run, trainer)))


def restore(run: Run, trainer: Trainer) -> int:
    """Fills the weights and the optimizer, and returns the number of steps already done."""
    stored = _newest_whole(run.folder, trainer)
    _checksum_base(run, trainer, stored)
    load_buffers(trainer.stage, run.initial)
    if stored is None:
        fill_parameters(trainer.local_shards, run.initial)
        return 0
    check_unchanged(run, stored.state)
    together(trainer.mesh, lambda: _read_mine(run, trainer, stored))
    return stored.state["step"]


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
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def _moment_name(kind: str, parameter: str) -> str:
    return f"optimizer/{kind}/{parameter}"


def _is_stored(run: Run, held: LocalShard) -> bool:
    return held.parameter.requires_grad or not _leans_on_source(run)


def _leans_on_source(run: Run) -> bool:
    """With LoRA, what is frozen stays in its source, if it has one."""
    return run.adapter is not None and run.adapter.base is not None


def _untrained(run: Run, trainer: Trainer) -> list[Piece]:
    """This rank's share of the buffers, towers and draft heads, copied from where they came."""
    factors = (
        {name for pair in run.adapter.factors.values() for name in pair} if run.adapter else ()
    )
    names = sorted(run.initial.keys() - {*run.spec.shapes, *factors})
    names = [] if _leans_on_source(run) else names
    names += [factor_names(name)[1] for name in run.spec.trained_token_weights]
    mine = names[trainer.rank :: trainer.mesh.size]
    return [Piece(name, Part.whole(run.initial[name].shape), run.initial[name]) for name in mine]


def _pieces(run: Run, trainer: Trainer) -> Iterator[Piece]:
    for held in trainer.local_shards:
        if held.is_first_copy and held.local.numel() and _is_stored(run, held):
            yield Piece(held.name, held.part, held.local)
            for kind, moments in trainer.optimizer.moments.items():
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


def _read_mine(run: Run, trainer: Trainer, stored: StoredTraining) -> None:
    fill_parameters([h for h in trainer.local_shards if not _is_stored(run, h)], run.initial)
    wanted = [
        (held.name, held, held.local) for held in trainer.local_shards if _is_stored(run, held)
    ]
    for kind, moments in trainer.optimizer.moments.items():
        wanted += [
            (_moment_name(kind, h.name), h, moments[h.name]) for h in trainer.optimizer.local_shards
        ]
    for name, held, out in wanted:
        if stored.shapes.get(name) != held.part.shape:
            raise UsageError(
                f"This run needs {name} with shape {list(held.part.shape)}, which its checkpoint "
                "does not hold. The architecture cannot change within a run: "
                "choose another --out."
            )
        stored.read_part(name, held.part, out)
