"""Saving a run. Every rank calls these together."""

import math
from contextlib import ExitStack
from typing import Any

import torch

from shardwise.checkpoint import (
    atomic_folder,
    write_manifest,
    write_rank,
)
from shardwise.tensor.comm.together import on_first_rank, together
from shardwise.train.faults import RunFailed, writing
from shardwise.train.job.best import spared_step
from shardwise.train.job.checkpoints.pieces import held_pieces, untrained_pieces
from shardwise.train.job.inputs.assets import write_files
from shardwise.train.job.run import Run
from shardwise.train.trainer import Trainer


def save(run: Run, trainer: Trainer, step: int, eval_loss: float | None, is_best: bool) -> None:
    """The checkpoint gets its name only when it is whole, and only then are older ones removed."""
    folder, mesh = run.folder, trainer.mesh
    # A loss shows a ruined update only one step later, when good checkpoints would be gone.
    pieces = list(held_pieces(run, trainer))
    if trainer.highest(int(not all(_is_finite(piece.tensor) for piece in pieces))):
        raise RunFailed(
            f"Step {step} left weights or moments that are not finite, so nothing was saved. A "
            "lower --lr may help; pass it with --allow-changes to go on from the last checkpoint."
        )
    pieces += untrained_pieces(run, trainer)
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


def _is_finite(tensor: Any) -> bool:
    return not tensor.is_floating_point() or bool(torch.stack(tensor.aminmax()).isfinite().all())
