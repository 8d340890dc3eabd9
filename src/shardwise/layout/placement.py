"""What one mesh axis does to a tensor: split it, copy it, or hold terms of it."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardwise.errors import UsageError

REDUCTIONS = ("sum", "max", "min")


def even_share(units: int, parts: int, index: int) -> range:
    """The units that part `index` gets. The first parts take the extra: 5 on 4 is 2, 1, 1, 1."""
    each, extra = divmod(units, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of `size` elements of a dimension, cut only between multiples of `unit`."""

    size: int
    unit: int = 1

    def __post_init__(self) -> None:
        if self.size < 0 or self.unit < 1 or self.size % self.unit:
            raise UsageError(
                f"Segment(size={self.size}, unit={self.unit}): the unit must be at least 1, "
                "and the size a whole number of units."
            )

    @property
    def units(self) -> int:
        return self.size // self.unit


@dataclass(frozen=True, slots=True, init=False)
class Shard:
    """Dimension `dim` is split. Each rank holds its share of every segment, in order."""

    dim: int
    segments: tuple[Segment, ...] | None

    def __init__(self, dim: int, *, segments: Iterable[Segment] | None = None) -> None:
        listed = None if segments is None else tuple(segments)
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise UsageError(f"Shard takes the number of a tensor dimension, not {dim!r}.")
        if listed is not None and not all(isinstance(segment, Segment) for segment in listed):
            raise UsageError(f"segments={listed!r} must hold Segment(size, unit) objects.")
        object.__setattr__(self, "dim", dim)
        object.__setattr__(self, "segments", listed)

    def __repr__(self) -> str:
        if self.segments is None:
            return f"Shard({self.dim})"
        return f"Shard({self.dim}, segments={list(self.segments)})"


@dataclass(frozen=True, slots=True)
class Replicate:
    """Every rank holds the same values."""


@dataclass(frozen=True, slots=True)
class Partial:
    """The value is the sum, max or min of what the ranks hold, not yet reduced."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in REDUCTIONS:
            raise UsageError(f"Partial(op={self.op!r}): op must be one of {', '.join(REDUCTIONS)}.")


Placement = Shard | Replicate | Partial
