"""Differentiable moves between layouts, and views that stay true across one.

Everything here runs with sharded tensors acting as their local parts.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise import compat
from shardwise.layout import Layout, Partial, Replicate
from shardwise.rules.inference import gradient_layout
from shardwise.tensor.attachment import in_forward
from shardwise.tensor.comm.collectives import with_adjoint
from shardwise.tensor.comm.transport import as_bytes
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.transfer import Step, plan_transfer


class Move:
    """From `source` to `target`. The gradient comes back laid out as `gradient`."""

    def __init__(
        self, source: Layout, target: Layout, gradient: Layout, rank: int, cause: str
    ) -> None:
        self.source, self.target, self.rank, self.cause = source, target, rank, cause
        there = plan_transfer(source, target, rank, cause)
        back = plan_transfer(gradient, gradient_layout(source), rank, cause, backward=True)
        self.copies, self.needed = bool(there), bool(there or back)
        self._there, self._back = functools.partial(_run, there), functools.partial(_run, back)
        self._derivative = self._there
        if (linear := (as_sums(source), as_sums(target))) != (source, target):
            self._derivative = functools.partial(_run, plan_transfer(*linear, rank, cause))
        self._identity = target, gradient
        self._sends_nothing = all(each == Replicate() for each in source.placements)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def between(
        source: Layout, target: Layout, rank: int, cause: str, gradient: Layout | None = None
    ) -> "Move":
        return Move(source, target, gradient or gradient_layout(target), rank, cause)

    def __call__(self, x: Tensor) -> Tensor:
        """The moved part. It is `x` itself if nothing needs doing."""
        return with_adjoint(x, self._there, self._back, self._derivative) if self.needed else x

    def backward(self, grad: Tensor) -> Tensor:
        """What this move's backward pass makes of a gradient."""
        return with_adjoint(grad, self._back, self._derivative) if self.needed else grad

    def shared(self, x: Tensor) -> Tensor:
        """Like a call, but reuses the last move of `x`, so that q, k and v make one collective."""
        tracked = x.requires_grad and torch.is_grad_enabled()
        if not (self.copies or tracked):
            return x
        # A leaf would be kept alive by the history of the result that it keeps alive.
        if x.is_leaf and (x.requires_grad or not isinstance(x, ShardedTensor)):
            return self(x)
        # Some writes leave no trace: a collective's, and in inference mode any to `x.local()`.
        # So a copy is kept only where that saves traffic, and in that mode only within a model.
        if (self._sends_nothing and not tracked) or (x.is_inference() and not in_forward()):
            return self(x)
        key = self._identity, version(x), tracked, torch.is_inference_mode_enabled()
        last = _last_moves.get(x)
        if last is None or last[0] != key:
            last = _last_moves[x] = key, self(x)
        return last[1]


def as_sums(layout: Layout) -> Layout:
    """The layout of a tensor's derivative: that of a pending max or min is a pending sum."""
    placements = [Partial() if isinstance(each, Partial) else each for each in layout.placements]
    return Layout(layout.shape, layout.mesh, placements)


_last_moves = WeakTensorKeyDictionary()


def forget_moves(x: Tensor) -> None:
    _last_moves.pop(x, None)


class Mirror:
    """A moved copy that stands in for a tensor, when an op writes to it or returns views of it.

    Writes to the copy are sent back to the tensor, and writes to the tensor reach the copy before
    it is next read. So a view behaves as on one device even if data had to move to make it.
    """

    def __init__(self, source: Tensor, move: Move) -> None:
        self.source, self.move = source, move
        self.upstream = source._mirror if isinstance(source, ShardedTensor) else None
        self.copy = move(source)
        if self.copy.is_inference():
            with torch.inference_mode(False):  # for the sake of a version counter
                self.copy = self.copy.clone()
        self._note_versions()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() is self.copy.untyped_storage()

    @property
    def is_stale(self) -> bool:
        behind = version(self.source) != self._source_seen[0]
        return behind or bool(self.upstream and self.upstream.is_stale)

    def refresh(self) -> None:
        self.publish()
        if self.upstream:
            self.upstream.refresh()
        if version(self.source) != self._source_seen[0]:
            _copy_over(self.copy, self.source, self._source_seen[1], self.move)
            self._note_versions()

    def publish(self) -> None:
        if version(self.copy) == self._copy_seen[0]:
            return
        back = Move.between(self.move.target, self.move.source, self.move.rank, self.move.cause)
        _copy_over(self.source, self.copy, self._copy_seen[1], back)
        self._note_versions()
        if self.upstream:
            self.upstream.publish()

    def _note_versions(self) -> None:
        self._source_seen = version(self.source), self.source.grad_fn
        self._copy_seen = version(self.copy), self.copy.grad_fn


@contextmanager
def noticing_writes(mirrors: Sequence[Mirror]) -> Iterator[None]:
    """Fused optimizers, batch norm and collectives write without raising a tensor's version.

    The copies must be replicated, so that every rank sees the same ones change.
    """
    copies = [mirror.copy for mirror in mirrors if not mirror.copy.is_meta]
    before = [(version(copy), as_bytes(copy).clone()) for copy in copies]
    yield
    for copy, (count, content) in zip(copies, before, strict=True):
        if version(copy) == count and not torch.equal(as_bytes(copy), content):
            increment_version(copy)


def _copy_over(stale: Tensor, written: Tensor, old_history: object, move: Move) -> None:
    """autograd records the copy if and only if it recorded the write."""
    with torch.set_grad_enabled(written.grad_fn is not old_history):
        stale.copy_(move(written))
    note_write(stale)


# Inference tensors have no version counter, so their writes are counted here.
_writes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def note_write(x: Tensor) -> None:
    if x.is_inference() and x.layout is torch.strided:
        _writes[x.untyped_storage()] = version(x) + 1


def version(x: Tensor) -> int:
    """Changes when `x` or a view of it is written."""
    return _writes.get(x.untyped_storage(), 0) if x.is_inference() else compat.version_of(x)


def _run(steps: Sequence[Step], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x
