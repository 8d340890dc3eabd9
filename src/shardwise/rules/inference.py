"""The one algorithm: tensors claim mesh axes for factors, and every layout follows from that."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate, Segment, Shard
from shardwise.rules import cuts
from shardwise.rules.cuts import Segments
from shardwise.rules.factors import Dim, Dims, Factor, Piece, factors_of, shape_of

# Splitting an inner factor of a dimension costs one segment per index of the outer ones.
_MOST_SEGMENTS = 4096


@dataclass(frozen=True)
class Signature:
    """A declaration with its operands numbered. An operand's dims are None if any layout does."""

    operands: tuple[Dims | None, ...]
    outputs: tuple[Dims, ...]
    passes: tuple[tuple[frozenset[int], frozenset[str]], ...]
    """Groups of operands, each with the pending reductions that pass through it."""
    addends: frozenset[int]
    unread: frozenset[int]

    @functools.cached_property
    def all_dims(self) -> list[Dim]:
        return [dim for dims in (*self.operands, *self.outputs) for dim in dims or ()]

    @functools.cached_property
    def splittable(self) -> set[Factor]:
        kept = [{f for dim in dims for f in factors_of(dim)} for dims in self.outputs]
        return {
            factor
            for dim in self.all_dims
            for factor in factors_of(dim)
            if not factor.whole and (factor.reduce or all(factor in each for each in kept))
        }


class Assignment:
    """What each mesh axis does in one call: split a factor, carry a pending value, or nothing."""

    def __init__(self, signature: Signature, mesh: Mesh) -> None:
        self.signature, self.mesh = signature, mesh
        self.splits: dict[int, Factor] = {}
        self.pending: dict[int, tuple[frozenset[int], Partial]] = {}
        self._segments: dict[Factor, list[Segments | None]] = {}

    def claim_splits(self, dims: Dims | None, layout: Layout) -> None:
        """Split the factors as `layout` does, where earlier claims allow."""
        for index, dim in enumerate(dims or ()):
            if axes := layout.axes_of(index):
                self._claim(dim, axes, layout.segments_of(index))

    def claim_pending(self, given: Sequence[Layout], order: Sequence[int]) -> None:
        """On each idle axis, let through the first group whose operands are all pending alike."""
        groups = sorted(self.signature.passes, key=lambda each: min(map(order.index, each[0])))
        for axis in self.idle_axes():
            for group, ops in groups:
                first, *others = {given[index].placements[axis] for index in group}
                if not others and isinstance(first, Partial) and first.op in ops:
                    self.pending[axis] = group, first
                    break

    def claim_cause(self, dims: Dims, layout: Layout) -> None:
        """Make an output pending where `layout` is, by a split reduction or a pending operand."""
        kept = {factor for dim in dims for factor in factors_of(dim)}
        factors = [f for dim in self.signature.all_dims for f in factors_of(dim) if f not in kept]
        for axis in self.idle_axes():
            wanted = layout.placements[axis]
            if not isinstance(wanted, Partial):
                continue
            reduced = (f for f in factors if f.reduce == wanted.op and self._may_split(f))
            groups = (group for group, ops in self.signature.passes if wanted.op in ops)
            if factor := next(reduced, None):
                self._split(factor, [axis])
            elif group := next(groups, None):
                self.pending[axis] = group, wanted

    def idle_axes(self) -> list[int]:
        return [a for a in range(self.mesh.ndim) if a not in self.splits and a not in self.pending]

    def axes_of(self, dim: Dim) -> tuple[int, ...]:
        return tuple(sorted(a for a, factor in self.splits.items() if factor in factors_of(dim)))

    def segments_of(self, dim: Dim) -> Segments:
        degrees = cuts.degrees_of(self.axes_of(dim), self.mesh)
        if isinstance(dim, Piece):
            return cuts.simplified(self._by_piece(dim.factor)[dim.position], degrees)
        if isinstance(dim, Factor):
            segments = tuple(segment for piece in self._by_piece(dim) for segment in piece)
            return cuts.simplified(segments, degrees) if dim.pieces else segments
        for factor, outer, inner in _nesting(dim):
            if factor in self._segments:
                nested = cuts.nested(self.segments_of(factor), outer, inner)
                return cuts.simplified(nested, degrees)
        return (Segment(*shape_of([dim])),)

    def operand(self, index: int, given: Layout) -> Layout:
        """The layout that an operand must have, spelled as `given` if that is the same."""
        dims = self.signature.operands[index]
        if dims is None:
            return given
        placements = self._shards(dims)
        for axis in range(self.mesh.ndim):
            group, partial = self.pending.get(axis, ((), None))
            if axis in placements:
                continue
            if partial and index in group:
                placements[axis] = partial
            elif index in self.signature.addends and self._lacking(axis) == Partial():
                placements[axis] = Partial()
            elif index in self.signature.unread and isinstance(given.placements[axis], Partial):
                placements[axis] = given.placements[axis]
            else:
                placements[axis] = Replicate()
        return respelled(self._layout(dims, placements), given)

    def output(self, dims: Dims) -> Layout:
        lacking = {axis: self._lacking(axis) for axis in range(self.mesh.ndim)}
        return self._layout(dims, lacking | self._shards(dims))

    def gradient(self, operand: Layout) -> Layout:
        """The layout in which the local backward pass leaves an operand's gradient."""
        idle = self.idle_axes()
        placements = [
            Partial() if given == Replicate() and axis not in idle else logical
            for axis, (given, logical) in enumerate(
                zip(operand.placements, gradient_layout(operand).placements, strict=True)
            )
        ]
        return Layout(operand.shape, self.mesh, placements)

    def _claim(self, dim: Dim, axes: tuple[int, ...], segments: Segments) -> None:
        if isinstance(dim, Piece) and self.axes_of(dim) == axes:
            pieces = self._segments[dim.factor]
            pieces[dim.position] = pieces[dim.position] or segments
            return
        idle = [axis for axis in axes if axis not in self.splits]
        found = self._factor_to_split(dim, segments, cuts.degrees_of(idle, self.mesh))
        if not idle or found is None:
            return
        factor, segments = found
        self._split(factor, idle)
        if isinstance(dim, Piece):
            self._segments[factor][dim.position] = segments
        elif factor.pieces:
            self._segments[factor] = list(cuts.by_piece(segments, factor.pieces))
        else:
            self._segments[factor] = [segments]

    def _factor_to_split(
        self, dim: Dim, segments: Segments, degrees: cuts.Degrees
    ) -> tuple[Factor, Segments] | None:
        """The factor of `dim` that explains its segments, with no data moved if one does."""
        factors = factors_of(dim)
        if len(factors) == 1:
            return (factors[0], segments) if self._may_split(factors[0]) else None
        options = []
        for factor, outer, inner in _nesting(factors):
            own = cuts.unnested(segments, outer, inner) if self._may_split(factor) else None
            if own is None:
                continue
            again = cuts.nested(own, outer, inner)
            stays = cuts.same_cuts(again, segments, degrees)
            if stays or factor.size > 1:
                merit = (again == segments, stays, factor.size > 1 or again == segments)
                options.append((merit, factor, cuts.simplified(own, degrees)))
        return max(options, key=lambda option: option[0])[1:] if options else None

    def _may_split(self, factor: Factor) -> bool:
        if factor not in self.signature.splittable or factor in self._segments:
            return False
        # A dimension has one list of segments, so only one of its factors can be split.
        return not any(
            other in self._segments or (other is factor and outer > _MOST_SEGMENTS)
            for dim in self.signature.all_dims
            if factor in factors_of(dim)
            for other, outer, _ in _nesting(factors_of(dim))
        )

    def _split(self, factor: Factor, axes: Iterable[int]) -> None:
        self.splits |= dict.fromkeys(axes, factor)
        self._segments[factor] = [None] * (len(factor.pieces) or 1)

    def _by_piece(self, factor: Factor) -> list[Segments]:
        sizes = factor.pieces or (factor.size,)
        known = self._segments.get(factor, [None] * len(sizes))
        return [own or (Segment(size),) for own, size in zip(known, sizes, strict=True)]

    def _shards(self, dims: Dims) -> dict[int, Placement]:
        return {
            axis: Shard(index, segments=self.segments_of(dim))
            for index, dim in enumerate(dims)
            for axis in self.axes_of(dim)
        }

    def _lacking(self, axis: int) -> Placement:
        """The placement of an output that has no factor split along `axis`."""
        if axis in self.pending:
            return self.pending[axis][1]
        reduce = self.splits[axis].reduce if axis in self.splits else None
        return Replicate() if reduce is None or reduce == "hook" else Partial(reduce)

    def _layout(self, dims: Dims, placements: dict[int, Placement]) -> Layout:
        return Layout(shape_of(dims), self.mesh, [placements[a] for a in range(self.mesh.ndim)])


def gradient_layout(layout: Layout) -> Layout:
    """A gradient is split like its tensor, and whole wherever the tensor is whole or pending."""
    placements = [Replicate() if isinstance(p, Partial) else p for p in layout.placements]
    return Layout(layout.shape, layout.mesh, placements)


def respelled(layout: Layout, given: Layout) -> Layout:
    """`given` if it puts the same elements on every rank as `layout`, else `layout`."""
    for mine, theirs in zip(layout.placements, given.placements, strict=True):
        if mine == theirs:
            continue
        if not (isinstance(mine, Shard) and isinstance(theirs, Shard) and mine.dim == theirs.dim):
            return layout
        degrees = cuts.degrees_of(layout.axes_of(mine.dim), layout.mesh)
        if not cuts.same_cuts(layout.segments_of(mine.dim), given.segments_of(mine.dim), degrees):
            return layout
    return given


def _nesting(factors: Sequence[Factor]) -> list[tuple[Factor, int, int]]:
    """Each factor of a product, with the size of those outside it and of those inside it."""
    sizes = [factor.size for factor in factors]
    return [
        (factor, math.prod(sizes[:index]), math.prod(sizes[index + 1 :]))
        for index, factor in enumerate(factors)
    ]
