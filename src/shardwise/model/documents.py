"""The documents packed in the rows that a model is running on, and modules kept to one of them.

Shapes: B rows, S tokens a row.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.ops.attention import attention
from shardwise.ops.attention.packing import Packing
from shardwise.rules.registry import map_tensors

# Padding attends only within pieces this long, so that it costs little and still has a gradient.
_PADDING_PIECE = 32


@dataclass(frozen=True)
class SequenceShard:
    """Which of `count` equal stretches of each row a model runs on. This class is for one only."""

    index: int
    count: int

    def of(self, x: Tensor, dim: int = 1) -> Tensor:
        """Its part of whole rows."""
        length = x.shape[dim] // self.count
        return x.narrow(dim, self.index * length, length) if self.count > 1 else x

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """Whole rows. The gradients that the shards give them add up."""
        return x

    def sum(self, x: Tensor, cause: str) -> Tensor:
        """Over the shards, all of which must use the sum alike."""
        return x

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing, rows: int, **options: Any
    ) -> Tensor:
        return attention(q, k, v, packing, **options)


WHOLE_ROWS = SequenceShard(0, 1)


class Documents:
    """For each row, the lengths of its documents and then that of its padding, which may be 0."""

    def __init__(self, rows: Sequence[Sequence[int]], shard: SequenceShard = WHOLE_ROWS) -> None:
        self.rows, self.shard = rows, shard
        self._packings: dict[int | None, Packing] = {}

    def packing(self, chunk: int | None = None) -> Packing:
        """All that attends by itself, over all rows end to end, in pieces of at most `chunk`."""
        if chunk not in self._packings:
            lengths = [
                length
                for *documents, padding in self.rows
                for length in (*documents, *_pieces(padding, _PADDING_PIECE))
            ]
            pieces = (piece for n in lengths if n for piece in _pieces(n, chunk or n))
            self._packings[chunk] = Packing(tuple(pieces))
        return self._packings[chunk]


current: ContextVar[Documents] = ContextVar("documents")
"""Not an argument, because not every model hands its arguments down to its layers."""


@contextlib.contextmanager
def running_on(documents: Documents) -> Iterator[None]:
    token = current.set(documents)
    try:
        yield
    finally:
        current.reset(token)


def _pieces(length: int, most: int) -> list[int]:
    return [min(most, length - start) for start in range(0, length, most)]


def isolate(module: nn.Module) -> None:
    """Makes a module that mixes tokens run on one document at a time."""
    module.forward = functools.partial(_per_document, module.forward)


def _per_document(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    rows = current.get().rows
    shape, outputs = (len(rows), sum(rows[0])), []
    for row, lengths in enumerate(rows):
        edges = itertools.pairwise(itertools.accumulate(filter(None, lengths), initial=0))
        for start, stop in edges:
            cut = functools.partial(_of_document, shape, row, slice(start, stop))
            own_args, own_kwargs = map_tensors(cut, (args, kwargs))
            with running_on(Documents([[stop - start, 0]])):
                outputs.append(forward(*own_args, **own_kwargs))

    if isinstance(outputs[0], Tensor):
        return _joined(shape, outputs, outputs)
    hidden = [output[0] for output in outputs]
    return type(outputs[0])(_joined(shape, parts, hidden) for parts in zip(*outputs, strict=True))


def _joined(shape: tuple[int, int], parts: Sequence[Any], hidden: Sequence[Tensor]) -> Any:
    """One result for whole rows. Some, such as attention weights, have no such form."""
    if not isinstance(parts[0], Tensor):
        return None
    if parts[0].ndim == 1:  # a bias that the caller adds
        return parts[0]
    if any((x.shape, x.dtype) != (h.shape, h.dtype) for x, h in zip(parts, hidden, strict=True)):
        return None
    return torch.cat(list(parts), dim=1).reshape(*shape, *parts[0].shape[2:])


def _of_document(shape: tuple[int, int], row: int, span: slice, x: Tensor) -> Tensor:
    """Its part of a mask [B, heads, S, S] or of a tensor [B, S, ...]. B may be broadcast."""
    rows, length = shape
    if x.ndim < 2 or len(x) not in (1, rows):
        return x
    its = slice(row, row + 1) if len(x) == rows else slice(None)
    if x.shape[2:] == (length, length):
        return x[its, :, span, span]
    return x[its, span] if x.shape[1] == length else x
