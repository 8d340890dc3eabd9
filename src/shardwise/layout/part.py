"""The elements of a logical tensor that one rank holds, and where it keeps them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardwise.layout.box import Box


@dataclass(frozen=True, slots=True)
class Part:
    """Along dimension d, the local tensor is the global index ranges `spans[d]`, end to end.

    No span is empty and no two touch, so equal parts compare equal.
    """

    shape: tuple[int, ...]
    spans: tuple[tuple[range, ...], ...]

    @staticmethod
    def of(shape: Sequence[int], spans: Iterable[Iterable[range]]) -> "Part":
        return Part(tuple(shape), tuple(map(_joined, spans)))

    @staticmethod
    def whole(shape: Sequence[int]) -> "Part":
        return Part.of(shape, ([range(size)] for size in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.spans)

    def narrow(self, dim: int, start: int, length: int) -> "Part":
        """The part that `local.narrow(dim, start, length)` holds."""
        narrowed = [
            span[max(start - offset, 0) : max(start + length - offset, 0)]
            for span, offset in _with_offsets(self.spans[dim])
        ]
        return Part.of(self.shape, (*self.spans[:dim], narrowed, *self.spans[dim + 1 :]))

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Each block as (its box in the logical tensor, its box in the local one)."""
        for block in itertools.product(*map(_with_offsets, self.spans)):
            shape = tuple(len(span) for span, _ in block)
            yield (
                Box(tuple(span.start for span, _ in block), shape),
                Box(tuple(offset for _, offset in block), shape),
            )


def _with_offsets(spans: Sequence[range]) -> list[tuple[range, int]]:
    return list(zip(spans, itertools.accumulate(map(len, spans), initial=0), strict=False))


def _joined(spans: Iterable[range]) -> tuple[range, ...]:
    joined: list[range] = []
    for span in filter(None, spans):
        if joined and joined[-1].stop == span.start:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return tuple(joined)
