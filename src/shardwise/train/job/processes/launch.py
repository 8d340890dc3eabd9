"""Starts a run's processes on this machine and watches them until all have ended.

Torch's elastic launcher would answer a signal by killing its workers after a fixed time, and
reports whichever failure it polls first. A run needs its signals passed on with no deadline, and
the first cause told apart from the broken connections that follow it.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]

from shardwise.errors import UsageError
from shardwise.train.faults import RunFailed
from shardwise.train.job.processes.diagnosis import PLAN_ADVICE, Diagnosis, lack_of_memory
from shardwise.train.job.processes.worker import Report, expandable_segments, join_group, serve
from shardwise.train.job.stopping import STOP_SIGNALS, handling_stop_signals

T = TypeVar("T")

# Workers fork from one process that has imported these, so the import is paid for once.
PRELOADED = [
    "shardwise.train.job.loop",
    "shardwise.train.job.processes.worker",
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.generation.utils",
]
# A killed rank's exit is seen a moment after its peers report their broken connections.
_SETTLE_SECONDS = 0.5
_MOST_PROCESSES = 64


@dataclass
class _Worker:
    rank: int
    process: BaseProcess
    pipe: Connection
    report: Report | None = None


def check_process_count(count: int) -> None:
    if count > (most := max(_MOST_PROCESSES, os.cpu_count() or 1)):
        raise UsageError(
            f"dp x cp x tp x pp is {count:,} processes, past the limit of {most} on this machine. "
            "Lower the degrees, or start the run on several machines with torchrun."
        )


def warm_up() -> None:
    """Starts the workers' imports in the background. No worker starts."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    # A signal sent to the whole process group must reach only processes that can save. Helpers
    # inherit the mask, and workers lift it once their handlers are in place.
    for helper in (resource_tracker, forkserver):
        with _stop_signals_blocked(), _main_hidden(), _cuda_untouched():
            helper.ensure_running()


def launch(
    function: Callable[[], T],
    world_size: int,
    *,
    device_type: str,
    timeout: float,
    served: Any = None,
    memory_advice: str = PLAN_ADVICE,
) -> T:
    """Calls `function` on each rank of a new process group, and returns rank 0's result.

    If a rank raises or dies, the others are ended and its cause is raised here.
    """
    diagnosis = Diagnosis(timeout, memory_advice)
    if world_size == 1:
        return _in_this_process(function, device_type, diagnosis)
    check_process_count(world_size)
    work = _pickled(function), dict(os.environ), _matmul_precision()
    warm_up()
    context = multiprocessing.get_context("forkserver")
    threads = max(torch.get_num_threads() // world_size, 1)
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        group = (world_size, device_type, diagnosis, Path(folder, "store"))
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                process = context.Process(target=serve, args=(*work, rank, threads, theirs, *group))
                with _main_hidden():
                    process.start()
                theirs.close()
                workers.append(_Worker(rank, process, ours))
            with handling_stop_signals(lambda _: _ask_to_stop(workers)):
                return _watch(workers, served, diagnosis)
        finally:
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.join()
                worker.pipe.close()
            # Python prints a traceback at exit if this folder has been cleaned away meanwhile.
            with contextlib.suppress(OSError):
                Path(get_temp_dir()).mkdir(0o700, parents=True, exist_ok=True)


def _in_this_process(function: Callable[[], T], device_type: str, diagnosis: Diagnosis) -> T:
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            join_group(device_type, 0, diagnosis.timeout, store=HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        try:
            with expandable_segments(device_type):
                return function()
        except Exception as error:
            if not lack_of_memory(error):
                raise
            failure = diagnosis.error(error, 0)
    # Outside the handler, or its traceback would keep the run's tensors alive.
    raise failure


def _pickled(function: Callable[[], Any]) -> bytes:
    """By value, where it uses what a script or a notebook defines."""
    import cloudpickle

    try:
        return cloudpickle.dumps(function)
    except Exception as error:  # Each object's own code may raise.
        raise UsageError(
            f"The objective cannot be sent to the run's processes: {error}. Let it use only what "
            "can be pickled, so no open file, lock or connection."
        ) from None


def _matmul_precision() -> str:
    """torch's own getter raises after some ways of setting it."""
    if torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        return "medium"
    return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """A worker would import the user's script, and so start the run again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def _cuda_untouched() -> Iterator[None]:
    """If an import asked the driver whether there is a GPU, no fork could use one. NVML may be."""
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    with contextlib.ExitStack() as stack:
        if name not in os.environ:
            os.environ[name] = "1"
            stack.callback(os.environ.pop, name)
        yield


def _ask_to_stop(workers: list[_Worker]) -> None:
    # Never SIGINT: a terminal has sent them that already, and a second one would not wait.
    for worker in workers:
        if worker.process.pid is not None and worker.report is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.process.pid, signal.SIGTERM)


def _watch(workers: list[_Worker], served: Any, diagnosis: Diagnosis) -> Any:
    running = {worker.pipe: worker for worker in workers}
    dead: list[_Worker] = []
    deadline: float | None = None
    last_served = time.monotonic()
    while running:
        patience = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready = wait(list(running), patience)
        if not ready:
            break
        for worker in [worker for pipe, worker in running.items() if pipe in ready]:
            try:
                message = worker.pipe.recv()
            except (EOFError, ConnectionError):
                message = None
                dead.append(worker)
            if callable(message):
                answer, last_served = message(served), time.monotonic()
                with contextlib.suppress(ConnectionError):  # The next read shows that it died.
                    worker.pipe.send(answer)
                continue
            worker.report = message
            del running[worker.pipe]
            if deadline is None and (worker.report is None or worker.report.error):
                deadline = time.monotonic() + _SETTLE_SECONDS
    if dead:
        quiet, process = time.monotonic() - last_served, dead[0].process
        process.join(_SETTLE_SECONDS)
        raise RunFailed(diagnosis.death(f"rank {dead[0].rank}", process.exitcode or 0, quiet))
    reports = [worker.report for worker in workers if worker.report]
    for report in sorted(reports, key=lambda report: report.time):
        if report.error:
            raise report.error
    return reports[0].result


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
