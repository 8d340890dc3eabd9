"""What each rank does, from restoring its part to the last checkpoint."""

import contextlib
import enum
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from shardwise.console import say
from shardwise.train.job.display import showing_steps
from shardwise.train.job.metrics import MetricsLog
from shardwise.train.job.preflight import try_saving
from shardwise.train.job.run import Run
from shardwise.train.job.saving import file_size, restore, save
from shardwise.train.job.stopping import handling_stop_signals
from shardwise.train.trainer import Record, Trainer


class Ending(enum.Enum):
    FINISHED = enum.auto()
    STOP_AT = enum.auto()
    TIME_LIMIT = enum.auto()
    SIGNAL = enum.auto()


@dataclass(frozen=True)
class Outcome:
    step: int
    ending: Ending


def train_rank(run: Run, started: float) -> Outcome:
    """`started` is the wall-clock time from which the time limit counts."""
    signals: list[int] = []
    with handling_stop_signals(signals.append):
        on_gpu = run.device_type == "cuda"
        device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
        # cuDNN plans anew for each shape, and nearly every document has a length of its own.
        torch.backends.cuda.enable_cudnn_sdp(False)
        trainer = Trainer(run.spec, dist.get_rank(), device)
        try_saving(run, trainer.mesh, trainer.rank, file_size(run, trainer))
        step = restore(run, trainer)
        ending = _planned_ending(run, step)
        with _reporting(run, trainer.rank, step) as report:
            while ending is None:
                step += 1
                record = trainer.train_step(run.dataset, step)
                if run.eval_dataset and (step % run.options.eval_every == 0 or step == run.steps):
                    record["eval_loss"] = trainer.held_out_loss(run.eval_dataset)
                ending = _planned_ending(run, step) or _interruption(run, trainer, signals, started)
                saves = ending is not None or step % run.options.save_every == 0
                report(record, saves)
                if saves:
                    save(run, trainer, step)
        return Outcome(step, ending)


def _planned_ending(run: Run, step: int) -> Ending | None:
    if step == run.steps:
        return Ending.FINISHED
    return Ending.STOP_AT if run.options.stop_at and step >= run.options.stop_at else None


def _interruption(run: Run, trainer: Trainer, signals: list[int], started: float) -> Ending | None:
    """Signals and clocks differ between ranks, so they vote, and all stop after the same step."""
    limit = run.options.time_limit
    is_late = limit is not None and time.time() - started >= limit
    vote = Ending.SIGNAL.value if signals else Ending.TIME_LIMIT.value if is_late else 0
    highest = trainer.highest(vote)
    return Ending(highest) if highest else None


@contextlib.contextmanager
def _reporting(run: Run, rank: int, step: int) -> Iterator[Callable[[Record, bool], None]]:
    if rank:
        yield lambda _record, _saves: None
        return
    if step:
        say(f"Resuming from step {step}.")
    if step < run.steps:
        run.folder.mark_finished(None)
    events = run.folder.events if run.options.tensorboard else None
    with (
        contextlib.closing(MetricsLog(run.folder.metrics, step, events)) as log,
        showing_steps(run.steps) as show,
    ):

        def report(record: Record, saves: bool) -> None:
            log.append(record)
            show(record)
            if saves:
                log.sync()

        yield report
