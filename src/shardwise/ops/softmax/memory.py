"""Recycles the memory of large CPU results.

malloc gives a large block back to the operating system when it is freed, and the next one is
faulted in and cleared page by page, which takes about as long as the softmax itself. A training
step asks for the same size in every layer, so a freed block is kept for the next result.
"""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.ops import native

SMALLEST = 16 << 20
LARGEST = 256 << 20
_HUGE_PAGE = 2 << 20

# A forward and a backward result. Blocks come back from any thread, even in the middle of `_take`
# by garbage collection, so there is no lock, only the deque's atomic operations.
_idle: deque[mmap.mmap] = deque(maxlen=2)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`, except that a large result's storage cannot be resized."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if not SMALLEST <= size <= LARGEST or not hasattr(mmap, "MADV_FREE"):
        return native.empty(shape, dtype)
    block = _take(-(-size // _HUGE_PAGE) * _HUGE_PAGE)
    # The storage holds the only reference to the lease, which so ends with the last view.
    lease = memoryview(block)
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype, count=count).view(*shape)


def release() -> None:
    """Give the idle blocks back to the operating system."""
    _idle.clear()


def _take(size: int) -> mmap.mmap:
    # Blocks of another size are dropped on the way: the workload has moved on.
    with contextlib.suppress(IndexError):
        while len(block := _idle.pop()) != size:
            pass
        return block
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    _advise(block, "MADV_HUGEPAGE")
    return block


def _give_back(block: mmap.mmap) -> None:
    _advise(block, "MADV_FREE")  # The system may take the pages if it runs short.
    _idle.append(block)


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Not every system knows every advice.
        block.madvise(getattr(mmap, advice))
