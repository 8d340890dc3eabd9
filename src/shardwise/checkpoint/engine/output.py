"""Writing a planned set of files."""

import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from shardwise.checkpoint.engine.files import Extent, crc32

Progress = Callable[[int, int], None]
"""Called with the bytes written so far and the bytes in all, from any thread."""

WRITERS = 4
"""The files that a process writes at a time."""
_WRITEBACK_BYTES = 1 << 25


@dataclass(frozen=True)
class Content:
    """A file to be. `size` leaves out headers. A `last` one is written after all the others."""

    size: int
    write: Callable[[IO[bytes]], None]
    last: bool = False

    @staticmethod
    def of(data: bytes | Extent) -> "Content":
        if isinstance(data, Extent):
            return Content(data.size, lambda file: write_blocks(file, data.stream()))
        return Content(len(data), lambda file: write_blocks(file, [data]))


def write_blocks(file: IO[bytes], blocks: Iterable[bytes | memoryview]) -> None:
    for block in blocks:
        file.write(block)


def write_checksummed(file: IO[bytes], blocks: Iterable[bytes | memoryview]) -> int:
    """Returns the CRC-32 of what it wrote."""

    def written() -> Iterator[bytes | memoryview]:
        for block in blocks:
            file.write(block)
            yield block

    return crc32(written())


def write_files(files: Mapping[Path, Content], progress: Progress | None = None) -> None:
    """A few at a time, each on disk before this returns. One's failure stops the others."""
    meter = _Meter(sum(content.size for content in files.values()), progress)
    pool = ThreadPoolExecutor(min(WRITERS, os.cpu_count() or 1))
    try:
        for last in (False, True):
            due = [(path, content) for path, content in files.items() if content.last == last]
            for job in as_completed([pool.submit(write_file, *entry, meter.add) for entry in due]):
                job.result()
    finally:
        meter.stopped = True
        pool.shutdown(cancel_futures=True)


def write_file(path: Path, content: Content, count: Callable[[int], None] | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with io.BufferedWriter(_Sink(path, count)) as file:
        content.write(file)
        file.flush()
        os.fsync(file.fileno())


class _Meter:
    def __init__(self, total: int, progress: Progress | None) -> None:
        self.total, self.progress = total, progress
        self.done, self.stopped, self.lock = 0, False, threading.Lock()

    def add(self, count: int) -> None:
        if self.stopped:
            raise InterruptedError
        with self.lock:
            self.done += count
            if self.progress:
                self.progress(min(self.done, self.total), self.total)


class _Sink(io.FileIO):
    def __init__(self, path: Path, count: Callable[[int], None] | None) -> None:
        super().__init__(path, "w")
        self.count, self.unsent = count, 0

    def write(self, data: Any) -> int:
        written = super().write(data)
        self.unsent += written
        if self.unsent >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # Starts the disk on what is written so far, so that the final sync has little to wait
            # for, and frees the pages that have arrived, so that they do not evict the source's.
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self.unsent = 0
        if self.count:
            self.count(written)
        return written
