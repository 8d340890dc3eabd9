"""A copy of a rank's weights and moments in the host's memory, to write while training goes on."""

import collections
import contextlib
import itertools
import mmap
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from rich.filesize import decimal

from shardwise.checkpoint import Piece
from shardwise.checkpoint.engine.computed import InMemory
from shardwise.checkpoint.engine.lazy import bytes_of
from shardwise.layout import Mesh
from shardwise.tensor.comm.together import together
from shardwise.train.throughput import peak_memory

_ALIGNMENT = 64
# Checksummed while the write has left it in the cache. The GIL is free during both.
_BLOCK_BYTES = 4 << 20


class Snapshot:
    """One block of memory, which every save reuses. `close` frees it.

    torch's own pinned allocator would round it up to a power of two, and keep it after the run.
    """

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        self._device, self._is_closed = device, False
        sizes = (-(-piece.tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for piece in pieces)
        *self._starts, size = itertools.accumulate(sizes, initial=0)
        block = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
            block.madvise(mmap.MADV_HUGEPAGE)
        self._memory = torch.frombuffer(block, dtype=torch.uint8)
        if device.type == "cuda":
            # Now, so that a refusal costs one step. In this thread, since it can hold up NCCL.
            place = self._memory.data_ptr(), self._memory.nbytes
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(*place, 0))
        # The first touch of a page costs many times a copy into it.
        self._toucher = threading.Thread(target=self._touch, name="shardwise-snapshot")
        self._toucher.start()

    def take(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The copies, which last until the next are taken. Writing them needs no device."""
        self._toucher.join()
        on_gpu, copies = self._device.type == "cuda", []
        for piece, start in zip(pieces, self._starts, strict=True):
            tensor = piece.tensor
            assert isinstance(tensor, torch.Tensor)
            copy = self._memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copies.append(replace(piece, tensor=_Copy(copy.copy_(tensor, non_blocking=True))))
        if on_gpu:
            torch.cuda.current_stream(self._device).synchronize()
        return copies

    def close(self) -> None:
        self._is_closed = True
        self._toucher.join()
        if self._device.type == "cuda":
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())
        del self._memory

    def _touch(self) -> None:
        # Through NumPy, since torch would start a second team of threads.
        memory = self._memory.numpy()
        for start in range(0, len(memory), _BLOCK_BYTES):
            if self._is_closed:
                return
            memory[start : start + _BLOCK_BYTES : mmap.PAGESIZE] = 0


class _Copy(InMemory):
    """Its bytes go to the file from where they lie."""

    def stream(self) -> Iterator[memoryview]:
        data = bytes_of(self.tensor)
        return (data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES))


def lack_of_room(mesh: Mesh, size: int) -> str | None:
    """Why there can be no snapshot, if so. All ranks call this after a step, each with its size.

    A snapshot takes only spare memory, so it never decides whether a layout fits.
    """
    own = socket.gethostname(), peak_memory(torch.device("cpu")) + size, host_memory()
    ranks, needs = together(mesh, lambda: own), collections.Counter[str]()
    for host, need, _ in ranks:
        needs[host] += need
    for host, _, memory in ranks:
        if 2 * needs[host] > memory:
            return (
                f"with a copy of its state, the run would take {decimal(needs[host])} on {host}, "
                f"over half of the {decimal(memory)} that it may use"
            )
    return None


def host_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or the limit that Slurm or a container has set through a cgroup."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controller, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"  # Version 1, or 2.
        for group in (inner := Path(path.lstrip("/")), *inner.parents):
            with contextlib.suppress(OSError, ValueError):  # There is none, or it says "max".
                limits.append(int((root / "sys/fs/cgroup" / controller / group / name).read_text()))
    return min(limits)
