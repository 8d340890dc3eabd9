"""A rectangular block of a tensor's indices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Box:
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.start, self.shape, strict=True))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """`tensor[box.slices]` is the block."""
        return tuple(map(slice, self.start, self.stop))

    def intersect(self, other: "Box") -> "Box | None":
        """The common block, or None if there is no common element."""
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self.stop, other.stop)
        shape = tuple(high - low for low, high in zip(start, stop, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def relative_to(self, outer: "Box") -> "Box":
        """The same block, counted from the corner of `outer`."""
        start = tuple(mine - theirs for mine, theirs in zip(self.start, outer.start, strict=True))
        return Box(start, self.shape)
