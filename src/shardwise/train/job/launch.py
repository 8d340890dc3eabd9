"""Starts a run's processes on this machine and watches them until all have ended.

Torch's elastic launcher would answer a signal by killing its workers after a fixed time, and
reports whichever failure it polls first. A run needs its signals passed on with no deadline, and
the first cause told apart from the broken connections that follow it.
"""

import contextlib
import datetime
import multiprocessing
import operator
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import FileStore, HashStore  # type: ignore[attr-defined]

from shardwise.console import flush
from shardwise.errors import UsageError
from shardwise.ops.native import claim_thread_pool
from shardwise.train.faults import RunFailed
from shardwise.train.job.stopping import STOP_SIGNALS, handling_stop_signals

T = TypeVar("T")

# Workers fork from one process that has imported these, so the import is paid for once.
PRELOADED = [
    "shardwise.train.job.loop",
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.generation.utils",
]
# A killed rank's exit is seen a moment after its peers report their broken connections.
_SETTLE_SECONDS = 0.5
_MOST_PROCESSES = 64
_to_launcher: Connection


@dataclass(frozen=True)
class _Report:
    rank: int
    time: float
    result: Any = None
    error: BaseException | None = None


@dataclass
class _Worker:
    rank: int
    process: BaseProcess
    pipe: Connection
    report: _Report | None = None


def join_group(device_type: str, local_rank: int, timeout: float, **rendezvous: Any) -> None:
    if device_type == "cuda":
        torch.cuda.set_device(local_rank)
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout), **rendezvous)


def share_cores(ranks: int) -> None:
    """Call before joining a group, since gloo's threads inherit the policy.

    With no core to spare, gloo's reader thread preempts the thread whose lock it needs, and spins.
    A batch thread waits its turn instead.
    """
    if sys.platform == "linux" and ranks >= len(os.sched_getaffinity(0)):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def check_process_count(count: int) -> None:
    if count > (most := max(_MOST_PROCESSES, os.cpu_count() or 1)):
        raise UsageError(
            f"dp x tp x pp is {count:,} processes, past the limit of {most} on this machine. Lower "
            "the degrees, or start the run on several machines with torchrun."
        )


def warm_up() -> None:
    """Starts the workers' imports in the background. No worker starts."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    # A signal sent to the whole process group must reach only processes that can save. Helpers
    # inherit the mask, and workers lift it once their handlers are in place.
    for helper in (resource_tracker, forkserver):
        with _stop_signals_blocked(), _main_hidden():
            helper.ensure_running()


class Served:
    """In a worker, stands for the object that its launcher serves, and waits for each call."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            _to_launcher.send(operator.methodcaller(name, *args, **kwargs))
            return _to_launcher.recv()

        return call


def launch(
    function: Callable[[], T],
    world_size: int,
    *,
    device_type: str,
    timeout: float,
    served: Any = None,
) -> T:
    """Calls `function` on each rank of a new process group, and returns rank 0's result.

    If a rank raises or dies, the others are ended and its cause is raised here.
    """
    if world_size == 1 and dist.is_initialized():
        return function()
    if world_size == 1:
        join_group(device_type, 0, timeout, store=HashStore(), rank=0, world_size=1)
        try:
            return function()
        finally:
            dist.destroy_process_group()
    check_process_count(world_size)
    work = _pickled(function), dict(os.environ), _matmul_precision()
    warm_up()
    context = multiprocessing.get_context("forkserver")
    threads = max(torch.get_num_threads() // world_size, 1)
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        group = (world_size, device_type, timeout, Path(folder, "store"))
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                process = context.Process(target=_work, args=(*work, rank, threads, theirs, *group))
                with _main_hidden():
                    process.start()
                theirs.close()
                workers.append(_Worker(rank, process, ours))
            with handling_stop_signals(lambda _: _ask_to_stop(workers)):
                return _watch(workers, served)
        finally:
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.join()
                worker.pipe.close()
            # Python prints a traceback at exit if this folder has been cleaned away meanwhile.
            with contextlib.suppress(OSError):
                Path(get_temp_dir()).mkdir(0o700, parents=True, exist_ok=True)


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


def _ask_to_stop(workers: list[_Worker]) -> None:
    # Never SIGINT: a terminal has sent them that already, and a second one would not wait.
    for worker in workers:
        if worker.process.pid is not None and worker.report is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.process.pid, signal.SIGTERM)


def _watch(workers: list[_Worker], served: Any) -> Any:
    running = {worker.pipe: worker for worker in workers}
    dead: list[_Worker] = []
    deadline: float | None = None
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
                answer = message(served)
                with contextlib.suppress(ConnectionError):  # The next read shows that it died.
                    worker.pipe.send(answer)
                continue
            worker.report = message
            del running[worker.pipe]
            if deadline is None and (worker.report is None or worker.report.error):
                deadline = time.monotonic() + _SETTLE_SECONDS
    if dead:
        raise RunFailed(_describe_death(dead[0]))
    reports = [worker.report for worker in workers if worker.report]
    for report in sorted(reports, key=lambda report: report.time):
        if report.error:
            raise report.error
    return reports[0].result


def _describe_death(worker: _Worker) -> str:
    worker.process.join(_SETTLE_SECONDS)
    status = worker.process.exitcode
    if status is None or status >= 0:
        return f"Rank {worker.rank} ended with status {status} before its work was done."
    hint = " The system does that when memory runs out." if -status == signal.SIGKILL else ""
    return f"Rank {worker.rank} was killed by {signal.Signals(-status).name}.{hint}"


def _work(
    function: bytes,
    environment: dict[str, str],
    precision: str,
    rank: int,
    threads: int,
    pipe: Connection,
    world_size: int,
    device_type: str,
    timeout: float,
    store: Path,
) -> NoReturn:
    global _to_launcher
    _to_launcher = pipe
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # The server that we were forked from has the environment of the first launch.
    os.environ.clear()
    os.environ.update(environment)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision(precision)
    claim_thread_pool()  # The server that we were forked from has only imported.
    share_cores(world_size)
    try:
        shared = FileStore(str(store), world_size)
        join_group(device_type, rank, timeout, store=shared, rank=rank, world_size=world_size)
        report = _Report(rank, 0.0, result=pickle.loads(function)())
    except KeyboardInterrupt:
        pipe.send(_Report(rank, time.monotonic(), error=KeyboardInterrupt()))
        _end_with_parent()
    except Exception as error:
        report = _Report(rank, time.monotonic(), error=describe_failure(error, rank, timeout))
    flush()
    pipe.send(report)
    # Connections stay open until the launcher ends us, so that peers neither lose messages that
    # are in flight nor bury this rank's cause under errors of their own.
    _end_with_parent()


def describe_failure(error: Exception, rank: int, timeout: float) -> Exception:
    """The error as the user should see it: a traceback only if its cause is not understood."""
    # torch's pipeline wraps what a stage raises.
    if cause := next((x for x in (error, error.__cause__) if isinstance(x, UsageError)), None):
        return UsageError(str(cause))
    if isinstance(error, RunFailed):
        return error
    details = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, RuntimeError) and any(
        words in details.lower() for words in ("timed out", "wait timeout")
    ):
        return RunFailed(
            f"The run stalled: rank {rank} waited {timeout:g} seconds for another rank. "
            "If a step or a save can take that long, raise --timeout."
        )
    return RunFailed(f"Rank {rank} raised {type(error).__name__}: {error}\n\n{details}")


def _end_with_parent() -> NoReturn:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
