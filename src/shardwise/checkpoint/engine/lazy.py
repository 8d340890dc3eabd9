"""Tensors that are described, not held.

A description is a tree. Its inner nodes only rearrange (cut, join, stack, transpose) and its leaves
produce values. `route` walks the tree once for both directions of a conversion: with a buffer it
says which leaf fills which part of the buffer, and with a stored tensor it says which part of the
file holds which box of a leaf.
"""

import bisect
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from shardwise.errors import UsageError
from shardwise.layout import Box, Part

CHUNK_ELEMENTS = 1 << 21
"""The most that is loaded at once. Small enough to stay in cache between a read and a write."""
_BAND_BYTES = 1 << 25

Other = TypeVar("Other", torch.Tensor, "LazyTensor")
Routes = Iterator[tuple["Leaf", Box, Other]]


def chunks(box: Box, most: int | None = None) -> Iterator[Box]:
    """Boxes that follow one another in row-major order, of CHUNK_ELEMENTS or `most` at most."""
    most = most or CHUNK_ELEMENTS
    if box.numel <= most:
        if box.numel:
            yield box
        return
    dim = next(dim for dim, size in enumerate(box.shape) if size > 1)
    step = max(1, most // math.prod(box.shape[dim + 1 :]))
    for start in range(box.start[dim], box.stop[dim], step):
        yield from chunks(along(box, dim, start, min(step, box.stop[dim] - start)), most)


def along(box: Box, dim: int, start: int, length: int) -> Box:
    """`box` with another range in one dimension."""
    return Box(
        (*box.start[:dim], start, *box.start[dim + 1 :]),
        (*box.shape[:dim], length, *box.shape[dim + 1 :]),
    )


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous buffer of our own."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


class LazyTensor(ABC):
    """The methods that torch.Tensor also has mean the same here."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def route(self, box: Box, other: Other) -> Routes[Other]:
        """For `other` of the box's shape: each leaf, its box, and the matching view of `other`."""

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self, box: Box, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values in a box, which the caller keeps small with `chunks`."""
        out = torch.empty(box.shape, dtype=dtype or self.dtype, device="cpu")
        self.load_into(box, out)
        return out

    def rows(self, indices: Iterable[int]) -> torch.Tensor:
        """A few of them, in fp32."""
        picked = (self.narrow(0, index, 1) for index in indices)
        return torch.cat([row.load(row.box, torch.float32) for row in picked])

    def load_into(self, box: Box, out: torch.Tensor) -> None:
        for leaf, inner, view in self.route(box, out):
            leaf.fill(inner, view)

    def stream(self) -> Iterator[memoryview]:
        """The bytes in row-major order. Each piece lasts until the next is asked for."""
        buffers: list[torch.Tensor] = []

        def piece(number: int, chunk: Box) -> memoryview:
            if number < 2:
                size = min(self.box.numel, CHUNK_ELEMENTS)
                buffers.append(torch.empty(size, dtype=self.dtype, device="cpu"))
            out = buffers[number % 2][: chunk.numel].view(chunk.shape)
            self.load_into(chunk, out)
            return bytes_of(out)

        if self.box.numel <= CHUNK_ELEMENTS:
            yield from itertools.starmap(piece, enumerate(chunks(self.box)))
            return
        if self._crosses_its_leaves():
            yield from self._stream_in_bands()
            return
        # One buffer fills while the caller writes the other.
        with ThreadPoolExecutor(1) as reader:
            jobs = (reader.submit(piece, *entry) for entry in enumerate(chunks(self.box)))
            for job, _ in itertools.pairwise(itertools.chain(jobs, [None])):
                assert job
                yield job.result()

    def _crosses_its_leaves(self) -> bool:
        """Whether its rows are a leaf's columns, going by the first leaf."""
        _, _, view = next(self.route(self.box, torch.empty(self.shape, device="meta")))
        return view.stride(-1) != 1

    def _stream_in_bands(self) -> Iterator[memoryview]:
        """Any band of a transpose takes a read for each stored row, so bands are made wide."""
        most = min(self.box.numel, _BAND_BYTES // self.dtype.itemsize)
        buffer = torch.empty(most, dtype=self.dtype, device="cpu")
        for band in chunks(self.box, most):
            out = buffer[: band.numel].view(band.shape)
            for chunk in map(_transposed, chunks(_transposed(band))):
                self.load_into(chunk, out[chunk.relative_to(band).slices])
            yield bytes_of(out)

    def window(self, box: Box) -> "LazyTensor":
        return self if box.shape == self.shape else _Window(self, box)

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        return self.window(along(self.box, dim, start, length))

    def take(self, part: Part) -> "LazyTensor":
        """The local tensor of the rank that holds `part`, which must not be empty."""
        local = self
        for dim, spans in enumerate(part.spans):
            local = cat([local.narrow(dim, span.start, len(span)) for span in spans], dim)
        return local

    def __getitem__(self, index: int | None) -> "LazyTensor":
        """`tensor[i]` drops the first dimension, and `tensor[None]` adds one."""
        return _Unsqueezed(self) if index is None else _Selected(self, index)

    @property
    def mT(self) -> "LazyTensor":
        return _Transposed(self)

    def reshape(self, shape: Sequence[int]) -> "LazyTensor":
        return _Reshaped(self, tuple(shape))


class Leaf(LazyTensor):
    def route(self, box: Box, other: Other) -> Routes[Other]:
        yield self, box, other

    @abstractmethod
    def fill(self, box: Box, out: torch.Tensor) -> None:
        """Write the values in `box` to `out`, a CPU tensor of any dtype and strides."""


def read_part(name: str, tensor: LazyTensor, part: Part, out: torch.Tensor) -> None:
    """Fill `out`, of any dtype and on any device, with the local tensor of `part`."""
    if (part.shape, part.local_shape) != (tensor.shape, tuple(out.shape)):
        raise UsageError(
            f"{name} is stored with shape {tensor.shape}, but is read as part {part.local_shape} "
            f"of shape {part.shape} into a tensor of shape {tuple(out.shape)}. Check that the "
            "checkpoint belongs to this model."
        )
    for box, local in part.boxes():
        target = out.detach()[local.slices]
        for chunk in chunks(box):
            # Through a buffer of our own, since `bytes_of` pins a tensor's storage for good.
            target[chunk.relative_to(box).slices].copy_(tensor.load(chunk, out.dtype))


def cat(tensors: Iterable[LazyTensor], dim: int = 0) -> LazyTensor:
    parts = list(tensors)
    return parts[0] if len(parts) == 1 else _Concatenated(parts, dim)


def stack(tensors: Iterable[LazyTensor]) -> LazyTensor:
    return cat(tensor[None] for tensor in tensors)


class _Concatenated(LazyTensor):
    def __init__(self, parts: Sequence[LazyTensor], dim: int) -> None:
        self.parts, self.dim = parts, dim
        self.edges = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))
        self.shape = along(parts[0].box, dim, 0, self.edges[-1]).shape
        self.dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})

    def route(self, box: Box, other: Other) -> Routes[Other]:
        start = box.start[self.dim]
        stop = start + box.shape[self.dim]
        first = bisect.bisect_right(self.edges, start) - 1
        for index in range(first, bisect.bisect_left(self.edges, stop)):
            low, high = max(start, self.edges[index]), min(stop, self.edges[index + 1])
            inner = along(box, self.dim, low - self.edges[index], high - low)
            view = other.narrow(self.dim, low - start, high - low)
            yield from self.parts[index].route(inner, view)


class _Window(LazyTensor):
    def __init__(self, base: LazyTensor, box: Box) -> None:
        self.base, self.corner, self.shape, self.dtype = base, box.start, box.shape, base.dtype

    def route(self, box: Box, other: Other) -> Routes[Other]:
        start = tuple(map(int.__add__, self.corner, box.start))
        return self.base.route(Box(start, box.shape), other)


class _Selected(LazyTensor):
    def __init__(self, base: LazyTensor, index: int) -> None:
        self.base, self.index, self.shape, self.dtype = base, index, base.shape[1:], base.dtype

    def route(self, box: Box, other: Other) -> Routes[Other]:
        return self.base.route(Box((self.index, *box.start), (1, *box.shape)), other[None])


class _Unsqueezed(LazyTensor):
    def __init__(self, base: LazyTensor) -> None:
        self.base, self.shape, self.dtype = base, (1, *base.shape), base.dtype

    def route(self, box: Box, other: Other) -> Routes[Other]:
        return self.base.route(Box(box.start[1:], box.shape[1:]), other[0])


class _Transposed(LazyTensor):
    def __init__(self, base: LazyTensor) -> None:
        self.base, self.shape, self.dtype = base, _swapped(base.shape), base.dtype

    def route(self, box: Box, other: Other) -> Routes[Other]:
        return self.base.route(_transposed(box), other.mT)


def _transposed(box: Box) -> Box:
    return Box(_swapped(box.start), _swapped(box.shape))


def _swapped(values: tuple[int, ...]) -> tuple[int, ...]:
    return (*values[:-2], values[-1], values[-2])


class _Reshaped(LazyTensor):
    """A box of it is no box of its base, so it can only be streamed or matched whole."""

    def __init__(self, base: LazyTensor, shape: tuple[int, ...]) -> None:
        self.base, self.shape, self.dtype = base, shape, base.dtype

    def route(self, box: Box, other: Other) -> Routes[Other]:
        assert box == self.box and isinstance(other, LazyTensor)
        return self.base.route(self.base.box, other.reshape(self.base.shape))

    def stream(self) -> Iterator[memoryview]:
        return self.base.stream()
