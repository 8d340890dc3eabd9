"""What each rank does, from restoring its part to the last checkpoint."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from shardwise.checkpoint.engine.output import Progress
from shardwise.tensor.comm.together import on_first_rank
from shardwise.train.faults import RunFailed
from shardwise.train.job.best import best_checkpoint
from shardwise.train.job.checkpoints.pieces import file_size
from shardwise.train.job.checkpoints.restoring import find_stored, restore
from shardwise.train.job.checkpoints.saving import Saver
from shardwise.train.job.preflight import try_saving
from shardwise.train.job.reference import keep_reference, load_reference
from shardwise.train.job.report.reporter import Reporter, Silent
from shardwise.train.job.run import Run
from shardwise.train.job.stopping import Ending, Outcome, abandon, handling_stop_signals
from shardwise.train.tally import Tally
from shardwise.train.trainer import Record, Trainer

_LOADING, _LOADING_REFERENCE = "Loading the weights", "Loading the reference"
_Vote = Callable[[Ending | None], Ending | None]
"""From this rank's own reason to stop, to that of any rank."""


def train_rank(run: Run, started: float, reporter: Reporter) -> Outcome:
    """`started` is the wall-clock time from which the time limit counts."""
    signals: list[int] = []
    with handling_stop_signals(signals.append), _trainer_of(run) as trainer:
        vote = functools.partial(_vote, run, trainer, signals, started)
        report = Silent() if trainer.rank else reporter
        try_saving(run, trainer.mesh, trainer.rank, file_size(run, trainer))
        step, ending = _restore(run, trainer, report, vote)
        if ending:
            return Outcome(step, ending)
        report.begin(step)
        before = _validate(run, trainer) if step == 0 else {}
        report.validated(before)
        if (in_background := run.options.background_save) is None:
            # A callback may count on finding the last step's checkpoint. Only rank 0 knows of any.
            in_background = not trainer.highest(int(bool(report.has_callbacks())))
        with Saver(run, trainer, step, in_background=in_background) as saver:
            return _train(run, trainer, saver, report, vote, step, before)


def evaluate_rank(run: Run, reporter: Reporter) -> Record:
    with handling_stop_signals(abandon), _trainer_of(run) as trainer:
        report = Silent() if trainer.rank else reporter
        if run.reference:
            load_reference(run, trainer, functools.partial(report.progress, _LOADING_REFERENCE))
            for dataset in run.validation.values():
                batches = dataset.in_batches(run.options.batch)
                values = (trainer.logprobs(dataset, rows).items() for rows in batches)
                trainer.references[dataset] = {row: x for each in values for row, x in each}
        restore(run, trainer, None, functools.partial(report.progress, _LOADING))
        return _validate(
            run, trainer, functools.partial(report.progress, "Evaluating", unit="batches")
        )


@contextlib.contextmanager
def _trainer_of(run: Run) -> Iterator[Trainer]:
    """This may be the user's own process, whose settings must neither matter nor change."""
    on_gpu, had_cudnn = run.device_type == "cuda", torch.backends.cuda.cudnn_sdp_enabled()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    # cuDNN plans anew for each shape, and nearly every document has a length of its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield Trainer(run.spec, dist.get_rank(), device)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)


def _restore(
    run: Run, trainer: Trainer, report: Reporter | Silent, vote: _Vote
) -> tuple[int, Ending | None]:
    """The steps already done, and what stopped the reference's pass if anything did."""
    stored, ending, has_weights = find_stored(run, trainer), None, False
    step = stored.state["step"] if stored else 0

    def load() -> None:
        nonlocal has_weights
        has_weights = stored is None and run.reference is run.source
        doing = _LOADING if has_weights else _LOADING_REFERENCE
        load_reference(run, trainer, functools.partial(report.progress, doing))

    def goes_on(done: int, total: int) -> bool:
        nonlocal ending
        report.progress("Scoring with the reference", done, total, unit="batches")
        ending = vote(None) if done < total else None
        return ending is None

    if run.reference and step < run.steps:
        keep_reference(run, trainer, step, load, goes_on)
    if not (ending or has_weights):
        restore(run, trainer, stored, functools.partial(report.progress, _LOADING))
    return step, ending


def _train(
    run: Run,
    trainer: Trainer,
    saver: Saver,
    report: Reporter | Silent,
    vote: _Vote,
    step: int,
    before_training: Record,
) -> Outcome:
    """The steps after `step`."""
    lowest, _ = on_first_rank(trainer.mesh, lambda: best_checkpoint(run)) or (math.inf, 0)
    ending = _planned_ending(run, step)
    while ending is None:
        step += 1
        try:
            record = trainer.train_step(run.dataset, step)
        except RunFailed:
            saver.finish()  # All ranks have seen the same loss, and the run will go on from here.
            raise
        saver.advance()
        if step == 1:
            record |= {f"initial_{name}": value for name, value in before_training.items()}
        if step % run.options.eval_every == 0 or step == run.steps:
            record |= _validate(run, trainer)
            saver.advance()
        ending, loss = vote(report.step(record)), record.get("eval_loss")
        ending = Ending.FINISHED if step == run.steps else ending or _planned_ending(run, step)
        is_best = run.options.keep_best and loss is not None and loss < lowest
        lowest = record["eval_loss"] if is_best else lowest
        if ending or is_best or step % run.options.save_every == 0:
            report.sync()
            saver.save(step, loss, is_best, waits=ending is not None)
    return Outcome(step, ending)


def _validate(run: Run, trainer: Trainer, progress: Progress | None = None) -> Record:
    """Over all the sets together, and of each if there are several."""
    tallies = {name: trainer.evaluate(each, progress) for name, each in run.validation.items()}
    together = Tally().add(*(tally.sums for tally in tallies.values()))
    record = {f"eval_{metric}": value for metric, value in together.means().items()}
    for name, tally in tallies.items() if len(tallies) > 1 else ():
        record |= {f"eval_{metric}/{name}": value for metric, value in tally.means().items()}
    return record


def _planned_ending(run: Run, step: int) -> Ending | None:
    if step == run.steps:
        return Ending.FINISHED
    return Ending.STOP_AT if run.options.stop_at and step >= run.options.stop_at else None


def _vote(
    run: Run, trainer: Trainer, signals: list[int], started: float, asked: Ending | None
) -> Ending | None:
    """Signals and clocks differ between ranks, so they vote, and all stop after the same step."""
    limit = run.options.time_limit
    is_late = limit is not None and time.time() - started >= limit
    reasons = [asked, Ending.SIGNAL if signals else None, Ending.TIME_LIMIT if is_late else None]
    highest = trainer.highest(max(reason or 0 for reason in reasons))
    return Ending(highest) if highest else None
