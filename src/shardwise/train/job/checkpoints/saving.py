"""Saving a run, while it trains or at its end.

A thread on each rank does the disk's work, and never communicates. The ranks agree on how far those
threads are between steps and in the training thread, so every collective keeps its place.
"""

import contextlib
import enum
import math
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch

from shardwise.checkpoint import Piece, atomic_folder, write_manifest, write_rank
from shardwise.checkpoint.native.training import Record
from shardwise.console import warn
from shardwise.errors import UsageError
from shardwise.tensor.comm.together import on_first_rank, together
from shardwise.train.faults import RunFailed, writing
from shardwise.train.job.best import spared_step
from shardwise.train.job.checkpoints.pieces import held_pieces, untrained_pieces
from shardwise.train.job.checkpoints.snapshot import Snapshot, lack_of_room
from shardwise.train.job.inputs.assets import write_files
from shardwise.train.job.run import Run
from shardwise.train.trainer import Trainer

_Stages = Generator[Future[Any], None, None]


class _Writer(enum.IntEnum):
    """How a rank's thread stands with its job. The highest counts."""

    DONE = enum.auto()
    BUSY = enum.auto()
    FAILED = enum.auto()


class Saver:
    """Has at most one save under way. Every rank calls each method together."""

    def __init__(
        self, run: Run, trainer: Trainer, restored_step: int, *, in_background: bool
    ) -> None:
        self._run, self._trainer = run, trainer
        self._wants_snapshot = in_background and _saves_midway(run, restored_step)
        self._snapshot: Snapshot | None = None
        self._stages: _Stages | None = None
        self._job: Future[Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        """A rank that fails cannot count on the others, so it gives up a save that needs them."""
        with contextlib.ExitStack() as cleanup:
            for held in (self._snapshot, self._stages):
                if held:
                    cleanup.callback(held.close)
            if error is None:
                self.finish()
            elif isinstance(error, Exception) and self._trainer.mesh.size == 1:
                with contextlib.suppress(RunFailed):  # The first cause is the one to tell.
                    self.finish()

    def save(self, step: int, eval_loss: float | None, is_best: bool, *, waits: bool) -> None:
        """Returns once the weights may change again. With `waits`, the checkpoint is then whole."""
        run, trainer = self._run, self._trainer
        self.finish()
        pieces = list(held_pieces(run, trainer))
        # A loss shows a ruined update only one step later, when good checkpoints would be gone.
        if trainer.highest(int(not _are_finite(pieces))):
            raise RunFailed(
                f"Step {step} left weights or moments that are not finite, so nothing was saved. A "
                "lower --lr may help; pass it with --allow-changes to go on from the last "
                "checkpoint."
            )
        state = {"step": step, "date": run.date, "settings": run.settings()}
        if eval_loss is not None and math.isfinite(eval_loss):
            key = run.validation_key()
            state["validation"] = {"loss": eval_loss, "key": key, "is_best": is_best}
        snapshot = None if waits else self._snapshot
        pieces = snapshot.take(pieces) if snapshot else pieces
        self._stages = _stages(run, trainer, pieces + untrained_pieces(run, trainer), state)
        self._next_stage()
        if snapshot is None:
            self.finish()

    def advance(self) -> None:
        """After each step: moves the save on if the disk is done, or raises any rank's failure."""
        if self._wants_snapshot:
            self._wants_snapshot = False
            self._reserve_snapshot()
        if job := self._job:
            own = _Writer.BUSY if not job.done() else _Writer.FAILED if job.exception() else None
            if self._trainer.highest(int(own or _Writer.DONE)) != _Writer.BUSY:
                self._next_stage()

    def finish(self) -> None:
        """Waits until the save that is under way is whole."""
        while self._job:
            self._next_stage()

    def _next_stage(self) -> None:
        assert self._stages
        self._job = None
        self._job = next(self._stages, None)

    def _reserve_snapshot(self) -> None:
        trainer, pieces = self._trainer, list(held_pieces(self._run, self._trainer))
        cause = lack_of_room(trainer.mesh, sum(piece.tensor.nbytes for piece in pieces))
        if cause:
            if trainer.rank == 0:
                warn(f"Training will wait for each save: {cause}.")
            return
        try:
            self._snapshot = Snapshot(pieces, trainer.device)
        except (OSError, RuntimeError) as error:
            raise RunFailed(
                f"Rank {trainer.rank} was refused memory for a copy of its state ({error}). Pass "
                "--no-background-save, which needs none."
            ) from None


def _stages(run: Run, trainer: Trainer, pieces: list[Piece], state: dict[str, Any]) -> _Stages:
    """Yields each job of the writer's, and waits for it when resumed. Closing it ends the writer.

    The checkpoint gets its name only when it is whole, and only then are older ones removed.
    """
    folder, mesh, step = run.folder, trainer.mesh, state["step"]
    # Entered and left in the writer alone: a file lock belongs to the thread that took it.
    staging, is_given_up = contextlib.ExitStack(), threading.Event()

    def begin() -> Path:
        return staging.enter_context(atomic_folder(folder.checkpoint(step)))

    def go_on(_written: int) -> None:
        if is_given_up.is_set():
            raise InterruptedError

    def write() -> Record:
        return write_rank(draft, trainer.rank, pieces, go_on)

    def publish(records: list[Record]) -> None:
        if trainer.rank == 0:
            write_files(draft / "assets", run.source.assets)
            write_manifest(draft, records, state=state, adapter=run.adapter)
            staging.close()
            folder.prune(run.options.keep, spared=spared_step(run))

    def discard() -> Future[Any]:
        """The draft, unless it was published. The next run clears what this cannot."""
        return writer.submit(staging.__exit__, InterruptedError, InterruptedError(), None)

    with (
        writing(f"the checkpoint of step {step}", folder.checkpoints),
        ThreadPoolExecutor(1, "shardwise-save") as writer,
    ):
        try:
            draft = on_first_rank(mesh, lambda: writer.submit(begin).result())
            if mesh.size == 1:
                job: Future[Any] = writer.submit(lambda: publish([write()]))
            else:
                yield (job := writer.submit(write))
                job = writer.submit(publish, together(mesh, job.result))
            yield job
            together(mesh, job.result)
        except (OSError, UsageError):
            # All ranks are here. One that left first would have the others ended on a full disk.
            together(mesh, lambda: discard().exception() is None)
            raise
        finally:
            is_given_up.set()
            discard()


def _saves_midway(run: Run, done: int) -> bool:
    """Whether a save can come due before the last step."""
    options = run.options
    periods = [options.save_every, *[options.eval_every] * options.keep_best]
    first = min((done // period + 1) * period for period in periods)
    return first < min(run.steps, options.stop_at or run.steps)


def _are_finite(pieces: Sequence[Piece]) -> bool:
    """The host waits for the device once."""
    tensors: list[Any] = [piece.tensor for piece in pieces if piece.tensor.dtype.is_floating_point]
    return not tensors or bool(
        torch.stack([end for tensor in tensors for end in tensor.aminmax()]).isfinite().all()
    )
