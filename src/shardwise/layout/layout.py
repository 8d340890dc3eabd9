"""A tensor's shape with its placements on a mesh."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwise.errors import UsageError
from shardwise.layout.mesh import Mesh
from shardwise.layout.part import Part
from shardwise.layout.placement import Partial, Placement, Replicate, Segment, Shard, even_share


@dataclass(frozen=True, slots=True, init=False)
class Layout:
    """Checked, and in one spelling: dimensions count from 0, and plain segments are None.

    Several axes may split one dimension. They share its segments, and each deals the units that
    the axes before it left to the rank.
    """

    shape: tuple[int, ...]
    mesh: Mesh
    placements: tuple[Placement, ...]

    def __init__(self, shape: Iterable[int], mesh: Mesh, placements: Iterable[Placement]) -> None:
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "mesh", mesh)
        object.__setattr__(self, "placements", _canonical(self.shape, mesh, placements))

    @staticmethod
    def replicated(shape: Iterable[int], mesh: Mesh) -> "Layout":
        return Layout(shape, mesh, [Replicate()] * mesh.ndim)

    def axes_of(self, dim: int) -> tuple[int, ...]:
        """The mesh axes that split a dimension, outermost first."""
        return tuple(
            axis
            for axis, placement in enumerate(self.placements)
            if isinstance(placement, Shard) and placement.dim == dim
        )

    def segments_of(self, dim: int) -> tuple[Segment, ...]:
        for placement in self.placements:
            if isinstance(placement, Shard) and placement.dim == dim and placement.segments:
                return placement.segments
        return (Segment(self.shape[dim]),)

    def part(self, rank: int) -> Part:
        """What a global rank holds."""
        coordinate = self.mesh.coordinate(rank)
        spans = (self._spans(dim, coordinate) for dim in range(len(self.shape)))
        return Part.of(self.shape, spans)

    def is_first_copy(self, rank: int) -> bool:
        """True on exactly one of the ranks that replicate a part: the one to count or save it."""
        return all(
            index == 0 or not isinstance(placement, Replicate)
            for index, placement in zip(self.mesh.coordinate(rank), self.placements, strict=True)
        )

    def _spans(self, dim: int, coordinate: Sequence[int]) -> list[range]:
        axes = self.axes_of(dim)
        spans, offset = [], 0
        for segment in self.segments_of(dim):
            span = range(offset, offset + segment.size)
            for axis in axes:
                share = even_share(
                    len(span) // segment.unit, self.mesh.shape[axis], coordinate[axis]
                )
                span = span[share.start * segment.unit : share.stop * segment.unit]
            spans.append(span)
            offset += segment.size
        return spans


def _canonical(
    shape: tuple[int, ...], mesh: Mesh, placements: Iterable[Placement]
) -> tuple[Placement, ...]:
    listed = tuple(placements) if isinstance(placements, Iterable) else None
    if listed is None or len(listed) != mesh.ndim:
        raise UsageError(
            f"{mesh} needs a list of {mesh.ndim} placements, one per axis, but got {placements!r}."
        )
    segments: dict[int, tuple[Segment, ...]] = {}
    for placement in listed:
        if not isinstance(placement, Shard | Replicate | Partial):
            raise UsageError(
                f"{placement!r} is not one of Shardwise's Shard, Replicate or Partial."
            )
        if isinstance(placement, Shard) and (own := _checked_segments(placement, shape)):
            dim = placement.dim % len(shape)
            if segments.setdefault(dim, own) != own:
                raise UsageError(
                    f"Dimension {dim} is given two lists of segments, {list(segments[dim])} and "
                    f"{list(own)}. Axes that split one dimension must share its segments."
                )
    return tuple(
        Shard(placement.dim % len(shape), segments=segments.get(placement.dim % len(shape)))
        if isinstance(placement, Shard)
        else placement
        for placement in listed
    )


def _checked_segments(shard: Shard, shape: tuple[int, ...]) -> tuple[Segment, ...] | None:
    """The shard's non-empty segments, or None if they say no more than a plain split."""
    if not -len(shape) <= shard.dim < len(shape):
        raise UsageError(f"{shard} names a dimension that a tensor of shape {shape} does not have.")
    if shard.segments is None:
        return None
    size, covered = shape[shard.dim], sum(segment.size for segment in shard.segments)
    if covered != size:
        raise UsageError(
            f"The segments of {shard} add up to {covered}, but that dimension of shape {shape} "
            f"has size {size}."
        )
    segments = tuple(segment for segment in shard.segments if segment.size)
    return None if segments in ((), (Segment(size),)) else segments
