"""A run's ranks, where this process is one of them."""

import atexit
import contextlib
import datetime
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwise.errors import UsageError
from shardwise.tensor.comm.together import together
from shardwise.train.faults import RunFailed
from shardwise.train.job.processes.diagnosis import Diagnosis
from shardwise.train.job.processes.long_work import Share, lead
from shardwise.train.job.processes.watch import Watch
from shardwise.train.job.processes.worker import expandable_segments, join_group
from shardwise.train.job.report.reporter import Reporter
from shardwise.train.job.run import Run

T = TypeVar("T")

_EXIT_SECONDS = 30


class JoinedRanks:
    def __init__(self, run: Run, watch: Watch) -> None:
        self._run, self._watch = run, watch
        watch.diagnosis = replace(Diagnosis.of(run.spec), suspects=watch.diagnosis.suspects)
        self._rank = dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])
        with self._explaining():
            # The group stays, for the script's next run.
            if dist.is_initialized():
                self._adopt_group()
            else:
                self._join()
            _check_ranks_agree(run)

    def once(self, work: Callable[[Share], T]) -> T:
        with self._explaining():
            return lead(work, self._watch.diagnosis)

    def each(self, work: Callable[[Reporter], T], reporter: Reporter) -> T:
        with self._explaining(), expandable_segments(self._run.device_type):
            return work(reporter)

    def _join(self) -> None:
        run = self._run
        place: dict[str, Any] = {}
        if (store := self._watch.store) is not None:
            store.set_timeout(datetime.timedelta(seconds=run.options.timeout))
            place = {"store": store, "rank": self._rank, "world_size": run.spec.dims.mesh.size}
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        join_group(run.device_type, local_rank, run.options.timeout, **place)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    def _adopt_group(self) -> None:
        device_type = self._run.device_type
        if not all(f"{each}:" in dist.get_backend_config() for each in ("cpu", device_type)):
            raise UsageError(
                f"The process group has only {dist.get_backend_config()}, but a run sends from the "
                'CPU too. Start it with "cpu:gloo,cuda:nccl", or leave that to Shardwise.'
            )
        if device_type == "cuda" and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            shown = self._watch.explained(error, self._rank)
            if isinstance(shown, RunFailed):
                # Destroying a group waits for its collectives, and a lost rank ends none.
                atexit.register(signal.alarm, _EXIT_SECONDS)
            raise shown from None


def _check_ranks_agree(run: Run) -> None:
    def mine() -> dict[str, object]:
        sets = [each.fingerprint for each in run.validation.values()]
        return run.settings() | {"eval_data": sets}

    first, *others = together(run.spec.dims.mesh, mine)
    for rank, settings in enumerate(others, 1):
        if different := [name for name in first if settings.get(name) != first[name]]:
            raise UsageError(
                f"Ranks 0 and {rank} differ in {', '.join(different)}. Give every machine the same "
                "command and files, and --date if their clocks differ."
            )
