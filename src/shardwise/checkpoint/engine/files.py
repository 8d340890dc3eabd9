"""Stretches of files, and the tensors that lie in them.

Every read opens its file and closes it again, and nothing is mapped. So neither open files nor
resident memory grow with the checkpoint.
"""

import io
import itertools
import math
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch

from shardwise.checkpoint.engine.lazy import LazyTensor, Leaf, along, bytes_of
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.errors import UsageError
from shardwise.layout import Box

try:
    from zlib_ng.zlib_ng import crc32 as _crc32
except ImportError:  # A bare checkout, as in `make gpu-check`. The same sums, more slowly.
    from zlib import crc32 as _crc32  # type: ignore[assignment, unused-ignore]

METADATA_LIMIT = 100_000_000
"""The largest header, index or configuration that is read, in bytes."""
MAX_DIMENSIONS = 8
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK_BYTES = 1 << 20
_BUFFER_BYTES = 1 << 25
# Skipping less than a page saves the disk nothing, and costs a system call.
_SKIPPED_GAP_BYTES = 4096
_TILE = 240


@dataclass(frozen=True, slots=True)
class Extent:
    """A file, or a stretch of one such as an archive's member. `label` names it in messages."""

    path: Path
    offset: int
    size: int
    label: str

    @staticmethod
    def of(path: Path) -> "Extent":
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            raise _unreadable(str(path), error) from error
        if not stat.S_ISREG(status.st_mode):
            raise DamagedCheckpoint.because(f"{path} is not a file")
        return Extent(path, 0, status.st_size, str(path))

    def within(self, offset: int, size: int, label: str | None = None) -> "Extent":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DamagedCheckpoint.because(
                f"{self.label} is truncated: it has {self.size:,} bytes, "
                f"but declares data from byte {offset:,} to {offset + size:,}"
            )
        return Extent(self.path, self.offset + offset, size, label or self.label)

    def read(self, limit: int = METADATA_LIMIT) -> bytes:
        if self.size > limit:
            raise DamagedCheckpoint(
                f"{self.label} declares {self.size:,} bytes of metadata, above the limit of "
                f"{limit:,}. It is damaged, or not a checkpoint."
            )
        data = bytearray(self.size)
        self.read_runs([0], self.size, memoryview(data))
        return bytes(data)

    def read_runs(self, starts: Iterable[int], length: int, out: memoryview) -> None:
        """Lay the `length` bytes at each start end to end in `out`."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                for index, start in enumerate(starts):
                    rest, position = out[index * length : (index + 1) * length], self.offset + start
                    while (count := os.preadv(descriptor, [rest], position)) < len(rest):
                        if not count:
                            raise DamagedCheckpoint.because(f"{self.label} is truncated")
                        rest, position = rest[count:], position + count
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unreadable(self.label, error) from error

    def stream(self) -> Iterator[memoryview]:
        """The bytes in order. Each piece is overwritten by the next."""
        buffer = bytes_of(
            torch.empty(min(self.size, _BLOCK_BYTES), dtype=torch.uint8, device="cpu")
        )
        for start in range(0, self.size, _BLOCK_BYTES):
            block = buffer[: self.size - start]
            self.read_runs([start], len(block), block)
            yield block

    def open(self) -> "_Reader":
        """A file object for the standard library's parsers, under the same limit as `read`."""
        return _Reader(self)


class Listing(dict[str, Extent]):
    """The files of a folder or an archive, by their relative paths. A missing one is refused."""

    def __init__(self, label: str, files: Iterable[tuple[str, Extent]]) -> None:
        super().__init__(files)
        self.label = label

    @staticmethod
    def of(folder: Path) -> "Listing":
        paths = (
            Path(root, name)
            for root, _, names in os.walk(folder, followlinks=True)
            for name in names
        )
        files = ((path.relative_to(folder).as_posix(), path) for path in paths if path.is_file())
        return Listing(str(folder), ((name, Extent.of(path)) for name, path in files))

    def under(self, folder: str) -> "Listing":
        inner = ((name.partition("/"), file) for name, file in self.items())
        return Listing(
            f"{self.label}/{folder}", ((p[2], file) for p, file in inner if p[0] == folder)
        )

    def __missing__(self, name: str) -> Extent:
        raise DamagedCheckpoint.because(f"{name} is missing from {self.label}")


def _unreadable(label: str, error: Exception) -> UsageError:
    if isinstance(error, FileNotFoundError | NotADirectoryError | ValueError):
        return DamagedCheckpoint.because(f"{label} is missing")
    return UsageError(f"Cannot read {label}: {getattr(error, 'strerror', error)}.")


class _Reader(io.BufferedIOBase):
    def __init__(self, extent: Extent) -> None:
        self.extent, self.position = extent, 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self.position, self.extent.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self.position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = min(self.position, self.extent.size)
        left = self.extent.size - start
        data = self.extent.within(
            start, left if size is None or size < 0 else min(size, left)
        ).read()
        self.position += len(data)
        return data


def inner_name(name: str, where: str) -> str:
    """A path that an archive or an index gives, without `./`. It must not lead outside."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise DamagedCheckpoint(
            f"{where} names {name!r}, which points outside the checkpoint. "
            "Only relative paths without '..' are read."
        )
    return str(path)


def crc32(blocks: Iterable[bytes | memoryview], checksum: int = 0) -> int:
    """zlib-ng computes it with carry-less multiplication, many times as fast as zlib."""
    for block in blocks:
        checksum = _crc32(block, checksum)
    return checksum


class Once:
    """A check that runs when its data is first read, and not again once it has passed."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check: Callable[[], None] | None = check
        self._lock = threading.Lock()

    def __call__(self) -> None:
        with self._lock:
            if self._check:
                self._check()
                self._check = None


def checksum_of(extent: Extent, expected: int, what: str) -> Once:
    def check() -> None:
        if crc32(extent.stream()) != expected:
            raise DamagedCheckpoint.because(f"{what} in {extent.label} fails its checksum")

    return Once(check)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class FileTensor(Leaf):
    """A strided view whose first element is the first of `extent`."""

    def __init__(
        self,
        name: str,
        extent: Extent,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        check: Once | None = None,
    ) -> None:
        self.name, self.extent, self.dtype, self.check = name, extent, dtype, check
        self.shape = checked_sizes(shape, f"{name} in {extent.label}")
        self.strides = row_major(shape) if strides is None else checked_sizes(strides, extent.label)
        # Counting elements too refuses a huge shape that strides of 0 fold onto a few bytes.
        needed = max(_span(self.shape, self.strides) * dtype.itemsize, self.nbytes)
        if needed > extent.size:
            raise DamagedCheckpoint.because(
                f"{name} in {extent.label} declares shape {list(self.shape)}, which needs "
                f"{needed:,} bytes, but the limit is the {extent.size:,} that are stored for it"
            )

    def reshape(self, shape: Sequence[int]) -> LazyTensor:
        wanted = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        if any(size > 1 and stride != dense for size, stride, dense in wanted):
            raise UsageError(
                f"{self.name} in {self.extent.label} must be contiguous, but has strides "
                f"{list(self.strides)}. Save it again after `.contiguous()`."
            )
        return FileTensor(self.name, self.extent, self.dtype, shape, check=self.check)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        if self.check:
            self.check()
        item = self.dtype.itemsize
        outer, run = self._runs(box)
        count = math.prod(box.shape[dim] for dim in outer)
        if count * run * item > _BUFFER_BYTES:
            return self._fill_by_halves(box, out)

        first = sum(map(int.__mul__, box.start, self.strides)) * item
        steps = ([i * self.strides[dim] * item for i in range(box.shape[dim])] for dim in outer)
        starts = map(sum, itertools.product([first], *steps))
        strides = list(self.strides)
        for dim, stride in zip(outer, row_major([box.shape[dim] for dim in outer]), strict=True):
            strides[dim] = stride * run
        alike = all(
            n == 1 or a == b for n, a, b in zip(box.shape, strides, out.stride(), strict=True)
        )
        if alike and out.dtype == self.dtype and out.is_contiguous():
            return self.extent.read_runs(starts, run * item, bytes_of(out))
        buffer = torch.empty(count * run, dtype=self.dtype, device="cpu")
        self.extent.read_runs(starts, run * item, bytes_of(buffer))
        _copy(buffer.as_strided(box.shape, strides), out)
        return None

    def _runs(self, box: Box) -> tuple[list[int], int]:
        """The dimensions that take a read per index, outermost first, and a read's elements."""
        outer = [dim for dim, size in enumerate(box.shape) if size > 1]
        outer.sort(key=self.strides.__getitem__, reverse=True)
        run = 1
        while outer and (self.strides[outer[-1]] - run) * self.dtype.itemsize < _SKIPPED_GAP_BYTES:
            dim = outer.pop()
            run += (box.shape[dim] - 1) * self.strides[dim]
        return outer, run

    def _fill_by_halves(self, box: Box, out: torch.Tensor) -> None:
        dim = max(range(len(box.shape)), key=lambda dim: (box.shape[dim] - 1) * self.strides[dim])
        half = box.shape[dim] // 2
        for start, length in ((0, half), (half, box.shape[dim] - half)):
            inner = along(box, dim, box.start[dim] + start, length)
            self.fill(inner, out.narrow(dim, start, length))


def _copy(source: torch.Tensor, out: torch.Tensor) -> None:
    if source.dtype != out.dtype or out.dtype.itemsize not in _INTEGERS:
        out.copy_(source)
        return
    # torch would start a team of threads for each of ours, and they would spin against each other.
    bits = _INTEGERS[out.dtype.itemsize]
    values, target = source.view(bits).numpy(), out.view(bits).numpy()
    crossed = {_densest(source), _densest(out)}
    if len(crossed) == 1:
        target[...] = values
        return
    # A transpose. Rows a power of two apart evict each other from the cache; a packed tile's don't.
    cuts = [
        [slice(n, n + _TILE) for n in range(0, size, _TILE)] if dim in crossed else [slice(None)]
        for dim, size in enumerate(out.shape)
    ]
    for tile in itertools.product(*cuts):
        target[tile] = values[tile].copy(order="K")


def _densest(tensor: torch.Tensor) -> int:
    """The dimension along which neighbours lie closest."""
    return min((d for d, size in enumerate(tensor.shape) if size > 1), key=tensor.stride, default=0)


def checked_sizes(sizes: Sequence[object], what: str) -> tuple[int, ...]:
    numbers = tuple(size for size in sizes if type(size) is int and 0 <= size < 1 << 63)
    if len(numbers) != len(sizes) or len(sizes) > MAX_DIMENSIONS:
        raise DamagedCheckpoint.because(
            f"{what} declares sizes that are not whole numbers below the limit of 2^63, "
            f"or more than {MAX_DIMENSIONS} of them"
        )
    return numbers
