"""Locks between processes. The system drops one with its process, so it cannot go stale."""

import contextlib
import errno
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from shardwise.console import warn

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(path: Path, when_held: Callable[[str], None]) -> Iterator[None]:
    """If another process has the lock, `when_held` is told which. Unless it raises, this waits."""
    lock = FileLock(path, fallback_to_soft=False, on_acquired=_sign)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(lock.acquire(blocking=False))
        except Timeout:
            when_held(path.read_text(errors="replace")[:200] or "another process")
            held.enter_context(lock.acquire())
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            warn(f"{path.parent} is on a file system without locks. Use it from one process.")
        yield


def _sign(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # A full disk shows itself where it can be explained.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
