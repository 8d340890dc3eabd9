"""A process that the launcher has started: joining its group, working, and reporting back."""

import contextlib
import datetime
import multiprocessing
import operator
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from shardwise import compat
from shardwise.console import flush
from shardwise.ops.native import claim_thread_pool
from shardwise.train.job.processes.diagnosis import Diagnosis

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_to_launcher: Connection


@dataclass(frozen=True)
class Report:
    rank: int
    time: float
    result: Any = None
    error: BaseException | None = None


class Served:
    """In a worker, stands for the object that its launcher serves, and waits for each call."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            _to_launcher.send(operator.methodcaller(name, *args, **kwargs))
            return _to_launcher.recv()

        return call


def join_group(device_type: str, local_rank: int, timeout: float, **rendezvous: Any) -> None:
    if device_type == "cuda":
        torch.cuda.set_device(local_rank)
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout), **rendezvous)


@contextlib.contextmanager
def expandable_segments(device_type: str) -> Iterator[None]:
    """Buffers change size with every batch and routing, which would fragment fixed segments.

    A user who has configured the allocator keeps that.
    """
    with contextlib.ExitStack() as stack:
        if device_type == "cuda" and not any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
            compat.configure_allocator("expandable_segments:True")
            stack.callback(compat.configure_allocator, "expandable_segments:False")
        yield


def share_cores(ranks: int) -> None:
    """Call before joining a group, since gloo's threads inherit the policy.

    With no core to spare, gloo's reader thread preempts the thread whose lock it needs, and spins.
    A batch thread waits its turn instead.
    """
    if sys.platform == "linux" and ranks >= len(os.sched_getaffinity(0)):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def serve(
    function: bytes,
    environment: dict[str, str],
    precision: str,
    rank: int,
    threads: int,
    pipe: Connection,
    world_size: int,
    device_type: str,
    diagnosis: Diagnosis,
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
        place = {"store": shared, "rank": rank, "world_size": world_size}
        join_group(device_type, rank, diagnosis.timeout, **place)
        with expandable_segments(device_type):
            report = Report(rank, 0.0, result=pickle.loads(function)())
    except KeyboardInterrupt:
        pipe.send(Report(rank, time.monotonic(), error=KeyboardInterrupt()))
        _end_with_parent()
    except Exception as error:
        report = Report(rank, time.monotonic(), error=diagnosis.error(error, rank))
    flush()
    pipe.send(report)
    # Connections stay open until the launcher ends us, so that peers neither lose messages that
    # are in flight nor bury this rank's cause under errors of their own.
    _end_with_parent()


def _end_with_parent() -> NoReturn:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
