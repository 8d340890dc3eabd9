"""The vocabulary of rules: dimensions are made of factors, which an op's tensors share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwise.errors import UsageError

Reduction = Literal["sum", "max", "min", "hook"]


@dataclass(frozen=True, eq=False, slots=True)
class Factor:
    """One loop of an op. Splitting it splits every dimension that it appears in.

    A factor that an output lacks can be split only if `reduce` says how the ranks' results
    combine. That output is then pending, except with "hook": the rule's hook combines them.
    `pieces` are the sizes of consecutive stretches that appear as dimensions of their own.
    """

    size: int
    whole: bool = False
    reduce: Reduction | None = None
    pieces: tuple[int, ...] = ()


class Piece(NamedTuple):
    """The dimension that is one stretch of a factor, as in a slice, a split or a cat."""

    factor: Factor
    position: int


Dim = Factor | Piece | tuple[Factor, ...]
"""A tuple is a product of factors, outermost first, as in a reshape."""

Dims = Sequence[Dim]


def factors_of(dim: Dim) -> tuple[Factor, ...]:
    if isinstance(dim, Factor):
        return (dim,)
    return (dim.factor,) if isinstance(dim, Piece) else dim


def size_of(dim: Dim) -> int:
    if isinstance(dim, Piece):
        return dim.factor.pieces[dim.position]
    return math.prod(factor.size for factor in factors_of(dim))


def shape_of(dims: Dims) -> tuple[int, ...]:
    return tuple(map(size_of, dims))


def free(shape: Iterable[int]) -> list[Factor]:
    return [Factor(size) for size in shape]


def whole(shape: Iterable[int]) -> list[Factor]:
    return [Factor(size, whole=True) for size in shape]


def whole_along(shape: Sequence[int], dims: Iterable[int]) -> list[Factor]:
    kept = {position(dim, len(shape)) for dim in dims}
    return [Factor(size, whole=dim in kept) for dim, size in enumerate(shape)]


def position(dim: int, ndim: int) -> int:
    """`dim` counted from 0. As in torch, a scalar takes 0 and -1."""
    span = max(ndim, 1)
    if not -span <= dim < span:
        raise IndexError(f"Dimension {dim} is out of range for a tensor of {ndim} dimensions.")
    return dim % span


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    ndim = max(map(len, shapes), default=0)
    padded = [(1,) * (ndim - len(shape)) + tuple(shape) for shape in shapes]
    sizes = [set(column) - {1} or {1} for column in zip(*padded, strict=True)]
    if any(len(options) > 1 for options in sizes):
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise UsageError(f"Shapes {listed} do not broadcast: sizes must be equal, or 1.")
    return tuple(options.pop() for options in sizes)


def broadcast_to(shape: Sequence[int], dims: Dims) -> list[Dim]:
    """The dimensions of an operand that broadcasts to `dims`. A stretched one is never split."""
    padded = [*whole([1] * (len(shape) - len(dims))), *dims]
    return [
        Factor(1, whole=True) if size == 1 and size_of(dim) != 1 else dim
        for size, dim in zip(shape, padded[len(padded) - len(shape) :], strict=True)
    ]
