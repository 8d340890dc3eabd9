"""Memory for the results of the CPU kernels. Large blocks are recycled.

malloc gives a large block back to the operating system when it is freed, and the next one is
faulted in and cleared page by page, which can take as long as the kernel itself. A training step
asks for the same sizes in every layer, so freed blocks are kept for the next results.
"""

import contextlib
import ctypes
import math
import mmap
import platform
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.ops import native

SMALLEST = 8 << 20
MOST_IDLE = 512 << 20
MOST_HELD = 128 << 20  # The system may take idle pages beyond these. Offering them takes time.
_HUGE_PAGE = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.

# Oldest first. Blocks come back from any thread, even in the middle of `_take` by garbage
# collection, so there is no lock, only the deque's atomic operations.
_idle: deque[mmap.mmap] = deque()


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`, except that a recycled result's storage cannot be resized."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if not SMALLEST <= size <= MOST_IDLE or not hasattr(mmap, "MADV_FREE"):
        out = torch.empty(shape, dtype=dtype, device="cpu")
        if size >= 2 * _HUGE_PAGE:
            native.advise_huge_pages(out)
        return out
    # Sizes that vary a little, as with the routing, share blocks. Untouched pages cost nothing.
    granule = max(_HUGE_PAGE, (1 << size.bit_length()) // 16)
    block = _take(-(-size // granule) * granule)
    # The storage holds the only reference to the lease, which so ends with the last view.
    lease = memoryview(block)
    weakref.finalize(lease, _give_back, block).atexit = False
    # Not a view: autograd forbids writing to a view that was made inside an op.
    return torch.frombuffer(lease, dtype=dtype, count=count).resize_(shape)


def empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`empty` for a plain, contiguous tensor on the CPU, and torch's own for any other."""
    if type(x) is Tensor and x.is_cpu and x.is_contiguous():
        return empty(x.shape, dtype)
    return torch.empty_like(x, dtype=dtype)


def keep_freed_heap() -> None:
    """Has glibc keep what a training step frees, which the next one would fault in again.

    This holds for the whole process, and covers torch's own results of up to 32 MiB.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def trim_heap() -> None:
    """Gives the pages of the heap's holes back. glibc often fails to reuse an aligned block."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def idle_bytes() -> int:
    return sum(map(len, _idle.copy()))


def release(keep: int = 0) -> None:
    """Give the oldest idle blocks back to the operating system, until at most `keep` bytes stay."""
    with contextlib.suppress(IndexError):
        while idle_bytes() > keep:
            _idle.popleft()


def _take(size: int) -> mmap.mmap:
    for block in reversed(_idle.copy()):
        if len(block) == size:
            with contextlib.suppress(ValueError):  # Another thread was first.
                _idle.remove(block)
                return block
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Could not allocate {size:,} bytes for a kernel's result.") from error
    _advise(block, "MADV_HUGEPAGE")
    return block


def _give_back(block: mmap.mmap) -> None:
    if idle_bytes() + len(block) > MOST_HELD:
        _advise(block, "MADV_FREE")
    _idle.append(block)
    release(keep=MOST_IDLE)


def _advise(block: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Not every system knows every advice.
        block.madvise(getattr(mmap, advice))
