"""Real gloo processes on loopback, started once and reused.

    def body(size):                      # at the top level of a test module; runs on every rank
        return dist.get_rank() * size

    assert run(2, body, 10) == [0, 10]

Each call has a default process group of exactly `world_size` ranks and `torch.manual_seed(0)`.
"""

import atexit
import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import uuid
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise.train.job.processes.launch import PRELOADED
from shardwise.train.job.processes.worker import share_cores

MAX_WORLD_SIZE = 8
# A process has one fork server, which this pool and the trainer's launcher share.
_PRELOAD = [*PRELOADED, "pytest"]
_GRACE_SECONDS = 2


class RankFailure(AssertionError):
    """A rank raised, died or hung. The message has each rank's traceback."""


def run(world_size, function, *args, timeout=300, **kwargs):
    """`function(*args, **kwargs)` on each of `world_size` ranks; their results in rank order."""
    assert 1 <= world_size <= MAX_WORLD_SIZE
    global _pool
    _pool = _pool or _Pool()
    try:
        return _pool.run(world_size, _dumps((function, args, kwargs)), timeout)
    except BaseException:
        # The survivors may be inside a collective that will never end.
        close()
        raise


@atexit.register
def close():
    global _pool
    if _pool:
        _pool.close()
    _pool = None


class _Pool:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(_PRELOAD)
        self.folder = tempfile.TemporaryDirectory(prefix="shardwise-pool-")
        self.processes, self.pipes = [], []
        self.world_size, self.store = 0, None

    def run(self, world_size, job, timeout):
        while len(self.processes) < world_size:
            self._grow()
        if world_size != self.world_size:
            self.world_size, self.store = world_size, f"{self.folder.name}/{uuid.uuid4().hex}"
        for pipe in self.pipes[:world_size]:
            pipe.send((world_size, self.store, job))
        replies = self._collect(world_size, timeout)
        if len(replies) < world_size or any(kind == "error" for kind, _ in replies.values()):
            raise RankFailure(self._report(world_size, replies))
        if any(kind == "result without a group" for kind, _ in replies.values()):
            self.world_size = 0
        return [pickle.loads(replies[rank][1]) for rank in range(world_size)]

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.folder.cleanup()

    def _grow(self):
        rank = len(self.processes)
        ours, theirs = self.context.Pipe()
        process = self.context.Process(
            target=_serve, args=(rank, theirs, self._stack_file(rank), sys.path), daemon=True
        )
        process.start()
        theirs.close()
        self.processes.append(process)
        self.pipes.append(ours)

    def _collect(self, world_size, timeout):
        replies, deadline = {}, time.monotonic() + timeout
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes[:world_size])}
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    replies[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    replies[rank] = ("error", f"died\n{self._stack_file(rank).read_text()}")
                if replies[rank][0] == "error":
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return replies

    def _report(self, world_size, replies):
        errors = {rank: text for rank, (kind, text) in replies.items() if kind == "error"}
        lines = [f"rank {rank}: {text}" for rank, text in errors.items()]
        silent = [rank for rank in range(world_size) if rank not in replies]
        for rank in silent:
            os.kill(self.processes[rank].pid, signal.SIGUSR1)
        time.sleep(1 if silent else 0)
        lines += [f"rank {rank} hangs:\n{self._stack_file(rank).read_text()}" for rank in silent]
        return "\n".join(lines)

    def _stack_file(self, rank):
        return Path(self.folder.name, f"stack-{rank}")


_pool = None


def _serve(rank, pipe, stack_file, path):
    sys.path[:] = path
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    share_cores(MAX_WORLD_SIZE)
    stack = stack_file.open("w")
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    gc.freeze()
    joined = None
    while True:
        try:
            world_size, store, job = pipe.recv()
        except EOFError:
            return
        try:
            if store != joined:
                if dist.is_initialized():
                    dist.destroy_process_group()
                dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
                dist.barrier()  # A job may close the group while a peer is still connecting.
                joined = store
            function, args, kwargs = pickle.loads(job)
            torch.manual_seed(0)
            result = _dumps(function(*args, **kwargs))
            pipe.send(("result" if dist.is_initialized() else "result without a group", result))
        except BaseException:
            pipe.send(("error", traceback.format_exc()))


class _Pickler(pickle.Pickler):
    """Sends tensors by value, and without their autograd history."""

    def reducer_override(self, value):
        if type(value) is torch.Tensor and not value.is_leaf:
            return value.detach().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _dumps(value):
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
