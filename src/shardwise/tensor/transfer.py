"""The steps that take one rank's part from one layout to another. No autograd.

Pending axes that become shards are reduce-scattered, other pending axes are all-reduced, and what
then lies on the wrong rank moves in one all-gather or all-to-all.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardwise.layout import Layout, Part, Partial, Replicate, Shard
from shardwise.rules import cuts
from shardwise.rules.cuts import Segments
from shardwise.rules.ops.reductions import extreme_of
from shardwise.tensor.comm.transport import Communicator

Step = Callable[[Tensor], Tensor]
Coordinate = tuple[int, ...]


@dataclass(frozen=True)
class _Split:
    """How one dimension is split. Between steps, the axes need not be in the mesh's order."""

    axes: tuple[int, ...]
    segments: Segments


def plan_transfer(
    source: Layout, target: Layout, rank: int, cause: str, *, backward: bool = False
) -> list[Step]:
    """No steps means that the part is the same. Any step returns new memory."""
    planner = _Planner(source, rank, Communicator(source.mesh, (), cause, backward))
    if len({p.op for layout in (source, target) for p in _pending(layout).values()}) > 1:
        planner.move_across_reductions(target)
    else:
        planner.move(target)
    return planner.steps


def take(x: Tensor, held: Part, wanted: Part) -> Tensor:
    """The elements `wanted`, out of a tensor that holds `held`. A view where it can be."""
    for dim, (have, want) in enumerate(zip(held.spans, wanted.spans, strict=True)):
        if have != want:
            pieces = [x.narrow(dim, _offset(have, span.start), len(span)) for span in want]
            x = torch.cat(pieces, dim) if len(pieces) > 1 else (*pieces, x.narrow(dim, 0, 0))[0]
    return x


def copy_of(x: Tensor, held: Part, wanted: Part) -> Tensor:
    return take(x, held, wanted).clone(memory_format=torch.contiguous_format)


class _Planner:
    def __init__(self, source: Layout, rank: int, comm: Communicator) -> None:
        self.mesh, self.shape, self.rank, self.comm = source.mesh, source.shape, rank, comm
        self.here = self.mesh.coordinate(rank)
        self.splits, self.pending = _splits(source), _pending(source)
        self.steps: list[Step] = []

    def move(self, target: Layout) -> None:
        wanted, stays_pending = _splits(target), _pending(target)
        for axis, placement in enumerate(target.placements):
            if isinstance(placement, Shard) and self.mesh.shape[axis] > 1:
                self._split_further(axis, placement.dim, wanted[placement.dim])
        self._all_reduce([axis for axis in self.pending if axis not in stays_pending])
        new = {axis: each for axis, each in stays_pending.items() if axis not in self.pending}
        unsplit = [axis for axis in new if not any(axis in split.axes for split in self.splits)]
        self._exchange(wanted, new)
        self._become_pending({axis: new[axis] for axis in unsplit})

    def move_across_reductions(self, target: Layout) -> None:
        """A sum and a max do not commute, so all axes are reduced, the last one first."""
        if self.pending == _pending(target):
            self.move(target)
            return
        for axis in sorted(self.pending, reverse=True):
            self._all_reduce([axis])
        settled = [Replicate() if isinstance(p, Partial) else p for p in target.placements]
        self.move(Layout(self.shape, self.mesh, settled))
        self._become_pending(_pending(target))

    def _split_further(self, axis: int, dim: int, wanted: _Split) -> None:
        """By a reduce-scatter if the axis is pending, or by a slice if that is final."""
        now = self.splits[dim]
        after = _Split((*now.axes, axis), now.segments if now.axes else wanted.segments)
        idle = axis not in self.pending and not any(axis in split.axes for split in self.splits)
        final = after == _Split(wanted.axes[: len(after.axes)], wanted.segments)
        if axis not in self.pending and not (idle and final):
            return
        held = self._part(self.splits, self.here)
        self.splits[dim] = after
        if idle:
            self.steps.append(
                partial(copy_of, held=held, wanted=self._part(self.splits, self.here))
            )
            return
        parts = [self._part(self.splits, peer) for peer in self._peers([axis])]
        comm, op = self._communicator([axis]), self.pending.pop(axis).op
        self.steps.append(lambda x: comm.reduce_scatter([take(x, held, p) for p in parts], op))

    def _all_reduce(self, axes: Sequence[int]) -> None:
        if axes:
            (op,) = {self.pending.pop(axis).op for axis in axes}
            self.steps.append(partial(self._communicator(axes).all_reduce, op=op))

    def _exchange(self, wanted: list[_Split], pending: dict[int, Partial]) -> None:
        """Along axes that become `pending`, nothing is sent: a rank fills what it lacks."""
        crossed = [
            a
            for now, then in zip(self.splits, wanted, strict=True)
            for a in self._crossed(now, then)
        ]
        axes = sorted(axis for axis in crossed if axis not in pending)
        filler = next((pending[axis].op for axis in crossed if axis in pending), None)
        held, mine = self._part(self.splits, self.here), self._part(wanted, self.here)
        peers = self._peers(axes)
        outgoing = [_common(held, self._part(wanted, peer)) for peer in peers]
        incoming = [_common(self._part(self.splits, peer), mine) for peer in peers]
        unchanged = all(map(self._same, self.splits, wanted))
        gathers = not any(axis in split.axes for split in wanted for axis in axes)
        comm = self._communicator(axes)
        self.splits = wanted

        def exchange(x: Tensor) -> Tensor:
            shapes = [part.local_shape for part in incoming]
            if gathers:
                pieces = comm.all_gather(take(x, held, outgoing[0]), shapes)
            else:
                pieces = comm.swap([take(x, held, part) for part in outgoing], shapes)
            return _assemble(pieces, incoming, mine, filler)

        if not unchanged:
            self.steps.append(exchange)

    def _become_pending(self, axes: dict[int, Partial]) -> None:
        """From replicated: the first rank holds a sum's only term."""
        if axes:
            keeps = all(each.op != "sum" or not self.here[axis] for axis, each in axes.items())
            self.steps.append(torch.clone if keeps else torch.zeros_like)

    def _crossed(self, now: _Split, then: _Split) -> tuple[int, ...]:
        """The axes of `now` along which some rank wants indices that another holds."""
        everyone = self._peers(sorted({*now.axes, *then.axes}))
        for kept in range(len(now.axes), 0, -1):
            outer = _Split(now.axes[:kept], now.segments)
            shares = ((self._spans(outer, peer), self._spans(then, peer)) for peer in everyone)
            if all(_overlap(have, want) == want for have, want in shares):
                return now.axes[kept:]
        return now.axes

    def _same(self, now: _Split, then: _Split) -> bool:
        everyone = self._peers(sorted({*now.axes, *then.axes}))
        return all(self._spans(now, peer) == self._spans(then, peer) for peer in everyone)

    def _spans(self, split: _Split, coordinate: Coordinate) -> tuple[range, ...]:
        return cuts.share(split.segments, split.axes, self.mesh, coordinate)

    def _part(self, splits: Sequence[_Split], coordinate: Coordinate) -> Part:
        return Part(self.shape, tuple(self._spans(split, coordinate) for split in splits))

    def _peers(self, axes: Sequence[int]) -> list[Coordinate]:
        options = [
            range(size) if axis in axes else (self.here[axis],)
            for axis, size in enumerate(self.mesh.shape)
        ]
        return list(itertools.product(*options))

    def _communicator(self, axes: Sequence[int]) -> Communicator:
        return Communicator(self.mesh, tuple(sorted(axes)), self.comm.cause, self.comm.backward)


def _splits(layout: Layout) -> list[_Split]:
    return [
        _Split(
            tuple(axis for axis in layout.axes_of(dim) if layout.mesh.shape[axis] > 1),
            layout.segments_of(dim),
        )
        for dim in range(len(layout.shape))
    ]


def _pending(layout: Layout) -> dict[int, Partial]:
    return {
        axis: placement
        for axis, placement in enumerate(layout.placements)
        if isinstance(placement, Partial) and layout.mesh.shape[axis] > 1
    }


def _overlap(first: Sequence[range], second: Sequence[range]) -> tuple[range, ...]:
    common, i, j = [], 0, 0
    while i < len(first) and j < len(second):
        if span := range(max(first[i].start, second[j].start), min(first[i].stop, second[j].stop)):
            common.append(span)
        i, j = (i + 1, j) if first[i].stop <= second[j].stop else (i, j + 1)
    return tuple(common)


def _common(first: Part, second: Part) -> Part:
    return Part(first.shape, tuple(map(_overlap, first.spans, second.spans)))


def _offset(spans: Sequence[range], index: int) -> int:
    """The local position of a global index that the spans hold."""
    return sum(len(range(span.start, min(span.stop, index))) for span in spans)


def _assemble(
    pieces: Sequence[Tensor], parts: Sequence[Part], whole: Part, filler: str | None
) -> Tensor:
    out = pieces[0].new_empty(whole.local_shape)
    if filler:
        out.fill_(0 if filler == "sum" else extreme_of(out.dtype, filler))
    for piece, part in zip(pieces, parts, strict=True):
        for logical, local in part.boxes():
            starts = map(_offset, whole.spans, logical.start)
            place = (slice(at, at + size) for at, size in zip(starts, local.shape, strict=True))
            out[tuple(place)] = piece[local.slices]
    return out
