"""Which rank gathers each matrix of a stage whole, and when. Arithmetic alone."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardwise.layout import Part

# The most that a rank gathers at once, unless one matrix is larger.
_ROUND_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Piece:
    """What one rank holds of a unit."""

    rank: int
    rows: slice
    """Of its local tensor."""
    part: Part
    """Of the unit."""
    is_first_copy: bool

    @property
    def size(self) -> int:
        return math.prod(self.part.local_shape)


@dataclass(frozen=True)
class Unit:
    """A matrix, or a run of experts that the same ranks hold. Its owner orthogonalises it."""

    name: str
    owner: int
    pieces: tuple[Piece, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pieces[0].part.shape


Holding = Mapping[str, tuple[Part, bool]]
"""A rank's part of each weight, and whether it is the first copy of that part."""


def assign_units(holdings: Sequence[Holding]) -> Iterator[Unit]:
    """The same on every rank. Each goes to that of its holders which has the least work so far."""
    work, runs = collections.Counter[int](), []
    for name in sorted({name for holding in holdings for name in holding}):
        holders = [(rank, *its[name]) for rank, its in enumerate(holdings) if name in its]
        runs += [(name, pieces) for pieces in _runs(holders)]
    # Those with the least choice go first, and the others even out what is left.
    for name, pieces in sorted(runs, key=lambda run: len(run[1])):
        owner, shape = (
            min((piece.rank for piece in pieces), key=work.__getitem__),
            pieces[0].part.shape,
        )
        work[owner] += math.prod(shape) * min(shape[-2:])
        yield Unit(name, owner, pieces)


def _runs(holders: list[tuple[int, Part, bool]]) -> Iterator[tuple[Piece, ...]]:
    shape = holders[0][1].shape
    if len(shape) == 2:
        yield tuple(Piece(rank, slice(None), part, is_first) for rank, part, is_first in holders)
        return
    spans = (span for _, part, _ in holders for span in part.spans[0])
    edges = sorted({edge for span in spans for edge in (span.start, span.stop)})
    for start, stop in itertools.pairwise(edges):
        own = [each for each in holders if any(start in span for span in each[1].spans[0])]
        most = max(_ROUND_ELEMENTS // math.prod(shape[1:]), 1)
        length = min(math.ceil((stop - start) / len(own)), most)
        for first in range(start, stop, length):
            experts = range(first, min(first + length, stop))
            yield tuple(_of_experts(experts, *holder) for holder in own)


def _of_experts(experts: range, rank: int, part: Part, is_first_copy: bool) -> Piece:
    before = sum(len(span[: max(experts.start - span.start, 0)]) for span in part.spans[0])
    own = Part.of((len(experts), *part.shape[1:]), [[range(len(experts))], *part.spans[1:]])
    return Piece(rank, slice(before, before + len(experts)), own, is_first_copy)


def in_rounds(units: Sequence[Unit]) -> list[list[Unit]]:
    """Each owner takes its units in order, as many in a round as the limit allows."""
    rounds, places = collections.defaultdict[int, list[Unit]](list), dict[int, tuple[int, int]]()
    for unit in units:
        (number, filled), size = places.get(unit.owner, (0, 0)), math.prod(unit.shape)
        is_full = filled and filled + size > _ROUND_ELEMENTS
        places[unit.owner] = (number + 1, size) if is_full else (number, filled + size)
        rounds[places[unit.owner][0]].append(unit)
    return list(rounds.values())
