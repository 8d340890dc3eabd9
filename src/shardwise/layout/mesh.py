"""Ranks arranged on named axes."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from shardwise.errors import UsageError, did_you_mean


class Mesh:
    """A grid of ranks with named axes, in row-major order: `Mesh(dp=2, tp=3)`.

    `ranks` lists the global ranks that fill the grid (by default 0, 1, ...). `device` is the
    device type of its tensors, or None to follow the tensors. A mesh is a value: it needs no
    process until data moves.
    """

    __slots__ = ("_hash", "device", "names", "ranks", "shape")

    def __init__(
        self, *, device: str | None = None, ranks: Iterable[int] | None = None, **axes: int
    ) -> None:
        if not axes:
            raise UsageError("A mesh needs at least one named axis, as in Mesh(tp=2).")
        for name, size in axes.items():
            if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
                raise UsageError(f"Mesh axis {name}={size!r} must be a whole number, at least 1.")
        self.names = tuple(axes)
        self.shape = tuple(operator.index(size) for size in axes.values())
        self.device = None if device is None else str(device)
        size = math.prod(self.shape)
        self.ranks = tuple(range(size) if ranks is None else map(operator.index, ranks))
        if len(self.ranks) != size or len(set(self.ranks)) != size or min(self.ranks) < 0:
            raise UsageError(
                f"A mesh of shape {self.shape} needs {size} different ranks, none negative, "
                f"but got {list(self.ranks)}."
            )
        # Meshes key the rule cache, so the hash is on the path of every op. Strings stay out of
        # it, because their hashes differ between the processes that a mesh is pickled to.
        self._hash = hash((self.shape, self.ranks))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def axis(self, name: str | int) -> int:
        """The position of an axis, given by name or position."""
        if isinstance(name, int) and -self.ndim <= name < self.ndim:
            return name % self.ndim
        if name not in self.names:
            raise UsageError(f"{self} has no axis {name!r}.{did_you_mean(str(name), self.names)}")
        return self.names.index(name)

    def degree(self, name: str) -> int:
        """The size of the named axis; 1 if the mesh has no such axis."""
        return self.shape[self.names.index(name)] if name in self.names else 1

    def coordinate(self, rank: int) -> tuple[int, ...]:
        """Where a global rank sits on each axis."""
        if rank not in self.ranks:
            raise UsageError(f"Rank {rank} is not in {self}.")
        position = self.ranks.index(rank)
        coordinate = []
        for size in reversed(self.shape):
            position, index = divmod(position, size)
            coordinate.append(index)
        return tuple(reversed(coordinate))

    def rank_at(self, coordinate: Sequence[int]) -> int:
        position = 0
        for index, size in zip(coordinate, self.shape, strict=True):
            position = position * size + index
        return self.ranks[position]

    def submesh(self, rank: int, *axes: str | int) -> "Mesh":
        """The slice of this mesh that runs along `axes` through `rank`."""
        kept = sorted({self.axis(axis) for axis in axes})
        indices = [
            range(self.shape[axis]) if axis in kept else (index,)
            for axis, index in enumerate(self.coordinate(rank))
        ]
        ranks = [self.rank_at(coordinate) for coordinate in itertools.product(*indices)]
        sizes = {self.names[axis]: self.shape[axis] for axis in kept}
        return Mesh(device=self.device, ranks=ranks, **sizes)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Mesh)
            and (self.names, self.shape, self.ranks, self.device)
            == (other.names, other.shape, other.ranks, other.device)
        )

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        arguments = [f"{name}={size}" for name, size in zip(self.names, self.shape, strict=True)]
        if self.ranks != tuple(range(self.size)):
            arguments.append(f"ranks={list(self.ranks)}")
        if self.device is not None:
            arguments.append(f"device={self.device!r}")
        return f"Mesh({', '.join(arguments)})"
