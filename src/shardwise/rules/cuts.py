"""Arithmetic on how one dimension is cut: its segments, and the sizes of the axes that split it."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from shardwise.layout import Layout, Mesh, Segment, Shard

Segments = tuple[Segment, ...]
Degrees = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def shares(segments: Segments, degrees: Degrees) -> tuple[tuple[range, ...], ...]:
    """The indices that each rank holds, for ranks in row-major order over the axes."""
    sizes = {f"axis{index}": degree for index, degree in enumerate(degrees or (1,))}
    mesh = Mesh(device=None, ranks=None, **sizes)
    layout = Layout([length(segments)], mesh, [Shard(0, segments=segments)] * mesh.ndim)
    return tuple(layout.part(rank).spans[0] for rank in mesh.ranks)


def share(
    segments: Segments, axes: Sequence[int], mesh: Mesh, coordinate: Sequence[int]
) -> tuple[range, ...]:
    """The indices that the rank at `coordinate` holds when `axes` split them, outermost first."""
    index = 0
    for axis in axes:
        index = index * mesh.shape[axis] + coordinate[axis]
    return shares(segments, degrees_of(axes, mesh))[index]


def degrees_of(axes: Sequence[int], mesh: Mesh) -> Degrees:
    return tuple(mesh.shape[axis] for axis in axes)


def length(segments: Segments) -> int:
    return sum(segment.size for segment in segments)


def same_cuts(first: Segments, second: Segments, degrees: Degrees) -> bool:
    return first == second or shares(first, degrees) == shares(second, degrees)


def simplified(segments: Segments, degrees: Degrees) -> Segments:
    """A plain split, if on these axes it gives every rank the same indices."""
    plain = (Segment(length(segments)),)
    return plain if same_cuts(segments, plain, degrees) else segments


def nested(segments: Segments, outer: int, inner: int) -> Segments:
    """A factor's segments as those of the dimension `outer x factor x inner`."""
    return tuple(Segment(each.size * inner, each.unit * inner) for each in segments) * outer


def unnested(segments: Segments, outer: int, inner: int) -> Segments | None:
    """The inverse of `nested`, with larger units if it must. None if the segments do not fit."""
    period = segments[: len(segments) // outer]
    if period * outer != segments or any(segment.size % inner for segment in period):
        return None
    return tuple(
        Segment(segment.size // inner, math.lcm(segment.unit, inner) // inner) for segment in period
    )


def by_piece(segments: Segments, pieces: Sequence[int]) -> list[Segments]:
    """The segments within each consecutive piece. One that straddles a border is cut there."""
    borders = itertools.pairwise(itertools.accumulate(pieces, initial=0))
    return [tuple(_within(segments, start, stop)) for start, stop in borders]


def _within(segments: Segments, start: int, stop: int) -> Iterator[Segment]:
    offset = 0
    for segment in segments:
        low, high = max(start - offset, 0), min(stop - offset, segment.size)
        if low < high:
            yield Segment(high - low, math.gcd(segment.unit, low, high))
        offset += segment.size
