"""A run from its options to its exit status, on our own processes or on torchrun's."""

import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from shardwise.console import say, warn
from shardwise.data import DataOptions
from shardwise.errors import UsageError
from shardwise.tensor.comm.together import on_first_rank, together
from shardwise.train.job.export.results import (
    adopt_earlier_results,
    draw_picture,
    export,
    is_exported,
    needs_own_base,
)
from shardwise.train.job.launch import describe_failure, join_group, launch
from shardwise.train.job.loop import Ending, Outcome, train_rank
from shardwise.train.job.run import Run
from shardwise.train.job.saving import check_unchanged, newest_state
from shardwise.train.job.setup import prepare_run
from shardwise.train.job.stopping import RUN_AGAIN, handling_stop_signals
from shardwise.train.job.summary import summarize
from shardwise.train.options import TrainOptions


def train(options: TrainOptions, data_options: DataOptions) -> int:
    """Trains or resumes, and returns the exit status. Raises UsageError or RunFailed."""
    started = time.time()
    try:
        with handling_stop_signals(_abandon):
            run = prepare_run(options, data_options, _torchrun_world_size())
            if _torchrun_world_size():
                return _join_torchrun(run, started)
            return _start_processes(run, started)
    except KeyboardInterrupt:
        say("Stopped. Run the same command again to go on from the last checkpoint.")
        return RUN_AGAIN


def _abandon(_signal: int) -> NoReturn:
    """Outside the loop there is nothing to save: every write is whole or absent."""
    raise KeyboardInterrupt


def _torchrun_world_size() -> int | None:
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if is_launched else None


def _start_processes(run: Run, started: float) -> int:
    with run.folder.locked():
        if not _begin(run):
            return 0
        outcome = launch(
            functools.partial(train_rank, run, started),
            run.spec.dims.mesh.size,
            device_type=run.device_type,
            timeout=run.options.timeout,
        )
        _conclude(run, outcome)
    return _exit_status(outcome)


def _join_torchrun(run: Run, started: float) -> int:
    mesh, rank = run.spec.dims.mesh, int(os.environ["RANK"])
    join_group(run.device_type, int(os.environ.get("LOCAL_RANK", 0)), run.options.timeout)
    with contextlib.ExitStack() as held:

        def begin() -> bool:
            held.enter_context(run.folder.locked())
            return _begin(run)

        try:
            _check_ranks_agree(run)
            if not on_first_rank(mesh, begin):
                return 0
            outcome = train_rank(run, started)
            if outcome.ending != Ending.FINISHED:
                # Torchrun answers the first non-zero exit by ending every other rank.
                on_first_rank(mesh, lambda: _conclude(run, outcome))
        except Exception as error:
            raise describe_failure(error, rank, run.options.timeout) from None
        dist.destroy_process_group()
        if rank == 0 and outcome.ending == Ending.FINISHED:
            _conclude(run, outcome)
    return _exit_status(outcome)


def _check_ranks_agree(run: Run) -> None:
    first, *others = together(run.spec.dims.mesh, run.settings)
    for rank, settings in enumerate(others, 1):
        if different := [name for name in first if settings[name] != first[name]]:
            raise UsageError(
                f"Ranks 0 and {rank} differ in {', '.join(different)}. Give every machine the same "
                "command and files, and --date if their clocks differ."
            )


def _begin(run: Run) -> bool:
    """With the folder locked: checks what is in it, and says whether there is work left."""
    folder, state = run.folder, newest_state(run.folder)
    changes = check_unchanged(run, state) if state else []
    folder.check_own()
    adopt_earlier_results(folder)
    if state and state["step"] == run.steps and is_exported(run):
        say(f"This run is finished: its {run.steps} steps are done, and {folder.model} holds it.")
        return False
    frozen = run.source.weights if run.spec.lora else None
    for path in (folder.model, folder.adapter, *[folder.base] * needs_own_base(run)):
        if frozen and frozen.is_relative_to(path.resolve()):
            raise UsageError(
                f"--model lies in {path}, where this run exports to. Choose another --out."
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


def _conclude(run: Run, outcome: Outcome) -> None:
    # Python remembers its folder for temporary files, which may have been cleaned away by now.
    if not Path(tempfile.gettempdir()).is_dir():
        tempfile.tempdir = None
    draw_picture(run.folder)
    if outcome.ending == Ending.FINISHED:
        export(run)
        return
    cause, again = {
        Ending.STOP_AT: ("as --stop-at asks", "without --stop-at"),
        Ending.TIME_LIMIT: ("at the time limit", "again"),
        Ending.SIGNAL: ("on a signal", "again"),
    }[outcome.ending]
    say(f"Saved step {outcome.step} of {run.steps} and stopped {cause}. Run it {again} to go on.")


def _exit_status(outcome: Outcome) -> int:
    return 0 if outcome.ending in (Ending.FINISHED, Ending.STOP_AT) else RUN_AGAIN
