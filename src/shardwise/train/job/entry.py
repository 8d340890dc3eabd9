"""A run from its options to its result, on our own processes or on torchrun's."""

import contextlib
import functools
import gc
import tempfile
import time
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from shardwise.console import remark, say, warn
from shardwise.data import DataOptions
from shardwise.errors import UsageError
from shardwise.train.faults import RunFailed
from shardwise.train.job.best import best_checkpoint, export_best
from shardwise.train.job.checkpoints.restoring import newest_state
from shardwise.train.job.export.results import (
    adopt_earlier_results,
    draw_picture,
    export,
    is_exported,
    needs_own_base,
)
from shardwise.train.job.inputs.datasets import InMemory
from shardwise.train.job.loop import evaluate_rank, train_rank
from shardwise.train.job.metrics import read_metrics
from shardwise.train.job.processes.diagnosis import Diagnosis
from shardwise.train.job.processes.launch import launch
from shardwise.train.job.processes.long_work import Count, Job, Share, Status, do_share, results_of
from shardwise.train.job.processes.torchrun import JoinedRanks
from shardwise.train.job.processes.watch import Watch, launched_world_size
from shardwise.train.job.processes.worker import Served
from shardwise.train.job.report.reporter import Callback, Reporter
from shardwise.train.job.run import Run
from shardwise.train.job.settings import check_unchanged
from shardwise.train.job.setup import prepare_run
from shardwise.train.job.stopping import Ending, Outcome, abandon, handling_stop_signals
from shardwise.train.job.summary import remark_on_validation, summarize
from shardwise.train.options import TrainOptions
from shardwise.train.own_code import pickled_by_value
from shardwise.train.result import TrainResult
from shardwise.train.trainer import Record

T = TypeVar("T")

# How each is told, and how to go on.
_STOPS = {
    Ending.STOP_AT: ("as --stop-at asks", "without --stop-at"),
    Ending.TIME_LIMIT: ("at the time limit", "again"),
    Ending.CALLBACK: ("as a callback asks", "again"),
    Ending.SIGNAL: ("on a signal", "again"),
    Ending.CALLBACK_RAISED: ("because a callback raised", "again"),
}
_EXPORTED = (Ending.FINISHED, Ending.CALLBACK)


def train(
    options: TrainOptions,
    data_options: DataOptions,
    in_memory: InMemory,
    callbacks: Sequence[Callback],
    watch: Watch,
) -> TrainResult:
    """Trains or resumes. Raises UsageError, RunFailed, or KeyboardInterrupt after a signal."""
    started = time.time()
    try:
        with _in_users_process(), contextlib.ExitStack() as held:
            run, ranks = _prepare(options, data_options, in_memory, watch)
            reporter = Reporter(run, callbacks, watch.step_ended)

            def begin(_share: Share) -> bool:
                held.enter_context(run.folder.locked())
                return _begin(run)

            outcome = Outcome(run.steps, Ending.FINISHED)
            if ranks.once(begin):
                with reporter, watch.expecting_steps():
                    outcome = ranks.each(functools.partial(train_rank, run, started), reporter)
                ranks.once(lambda share: _conclude(run, outcome, share))
            result = ranks.once(lambda _: _result(run, outcome))
            watch.close()
    except KeyboardInterrupt as interrupt:
        if interrupt.args:
            remark(str(interrupt))
        say("Stopped. Run the same command again to go on from the last checkpoint.")
        raise
    if reporter.error:
        raise reporter.error
    if outcome.ending == Ending.CALLBACK_RAISED:
        raise RunFailed("A callback raised on rank 0. The step was saved.")
    if outcome.ending == Ending.SIGNAL:
        raise KeyboardInterrupt
    return result


def evaluate(
    options: TrainOptions, data_options: DataOptions, in_memory: InMemory, watch: Watch
) -> Record:
    with _in_users_process():
        run, ranks = _prepare(options, data_options, in_memory, watch)
        ranks.once(lambda _: remark_on_validation(run))
        with Reporter(run) as reporter:
            return ranks.each(functools.partial(evaluate_rank, run), reporter)


def _prepare(
    options: TrainOptions, data_options: DataOptions, in_memory: InMemory, watch: Watch
) -> tuple[Run, "JoinedRanks | _StartedRanks"]:
    world_size = launched_world_size()
    with watch.preparing():
        run = prepare_run(options, data_options, world_size, in_memory)
    return run, JoinedRanks(run, watch) if world_size else _StartedRanks(run)


class _StartedRanks:
    """A run's ranks, where this process starts them for each piece of work."""

    def __init__(self, run: Run) -> None:
        self._run, self._size = run, run.spec.dims.mesh.size
        self._diagnosis = Diagnosis.of(run.spec)

    def once(self, work: Callable[[Share], T]) -> T:
        return work(self._share)

    def each(self, work: Callable[[Reporter], T], reporter: Reporter) -> T:
        run, size = self._run, self._size
        work_alone = functools.partial(work, reporter if size == 1 else cast(Reporter, Served()))
        how: dict[str, Any] = {"served": reporter, "memory_advice": self._diagnosis.memory_advice}
        with pickled_by_value(run.options.own_objective):
            return launch(
                work_alone, size, device_type=run.device_type, timeout=run.options.timeout, **how
            )

    def _share(self, job: Job[T], count: Count, useful: int) -> list[T]:
        if (size := min(useful, self._size)) <= 1:
            return [job(0, 1, count)]
        work = functools.partial(_do_share, job, self._diagnosis)
        timeout, served = self._diagnosis.timeout, types.SimpleNamespace(count=count)
        return results_of(launch(work, size, device_type="cpu", timeout=timeout, served=served))


def _do_share(job: Job[Any], diagnosis: Diagnosis) -> list[Status]:
    with handling_stop_signals(abandon):
        return do_share(job, diagnosis, Served().count)


@contextlib.contextmanager
def _in_users_process() -> Iterator[None]:
    """Puts torch as a fresh worker has it, and gives the GPU's memory back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(_free_gpu_memory)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        modes = [
            handling_stop_signals(abandon),
            torch.inference_mode(False),
            torch.enable_grad(),
            *(torch.autocast(each, enabled=False) for each in ("cpu", "cuda")),
            # This mode slows every call, so it is entered only to undo another.
            *[torch.device("cpu")] * (torch.get_default_device().type != "cpu"),
        ]
        for mode in modes:
            stack.enter_context(mode)  # type: ignore[arg-type]
        yield


def _free_gpu_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _begin(run: Run) -> bool:
    """With the folder locked: checks what is in it, and says whether there is work left."""
    folder, state = run.folder, newest_state(run.folder)
    changes = check_unchanged(run, state) if state else []
    folder.check_own()
    adopt_earlier_results(folder)
    if state and state["step"] == run.steps and is_exported(run, _exported_step(run, run.steps)):
        path = folder.model if run.options.merges else folder.adapter
        say(f"This run is finished: its {run.steps} steps are done, and {path} holds it.")
        return False
    adapter = run.source.changes.adapter
    needed = {
        "--model": adapter.folder if adapter else run.source.weights if run.spec.frozen else None,
        "The adapter's base": run.source.weights if adapter else None,
        "The reference": run.reference and run.reference.weights,
    }
    for path in (folder.model, folder.adapter, *[folder.base] * needs_own_base(run)):
        for what, place in needed.items():
            if place and place.resolve().is_relative_to(path.resolve()):
                raise UsageError(
                    f"{what} lies in {path}, where this run exports to. Choose another --out."
                )
        if path.exists() and not folder.saved_steps():
            raise UsageError(
                f"{path} exists, and {folder.root} has no checkpoint to go on from, so this run "
                "would replace it. Move it away, or choose another --out."
            )
    summarize(run)
    for change in changes:
        warn(f"Going on although {change}.")
    folder.remove_incomplete()
    return True


def _exported_step(run: Run, last: int) -> int:
    best = best_checkpoint(run)
    return best[1] if best else last


def _conclude(run: Run, outcome: Outcome, share: Share) -> None:
    # Python remembers its folder for temporary files, which may have been cleaned away by now.
    if not Path(tempfile.gettempdir()).is_dir():
        tempfile.tempdir = None
    draw_picture(run.folder)
    if outcome.ending in _STOPS:
        cause, again = _STOPS[outcome.ending]
        saved = f"Saved step {outcome.step} of {run.steps}" if outcome.step else "Took no step yet"
        say(f"{saved} and stopped {cause}. Run it {again} to go on.")
    if outcome.ending in _EXPORTED:
        export_best(run, outcome.step, lambda step: export(run, step, outcome.step, share))


def _result(run: Run, outcome: Outcome) -> TrainResult:
    folder, is_exported, best = run.folder, outcome.ending in _EXPORTED, best_checkpoint(run)
    return TrainResult(
        metrics=[each for each in read_metrics(folder.metrics) if each["step"] <= outcome.step],
        model=folder.model if is_exported and run.options.merges else None,
        adapter=folder.adapter if is_exported and run.spec.lora else None,
        step=outcome.step,
        best_step=best[1] if best else None,
        stopped=None if outcome.ending == Ending.FINISHED else outcome.ending.name.lower(),
    )
