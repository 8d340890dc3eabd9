"""Collectives for every dtype and for uneven sizes, and the log of them. No autograd.

Inputs are never written. Meta tensors are logged, and nothing is sent for them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import compat
from shardwise.layout import Mesh
from shardwise.tensor.comm.groups import current_rank, process_group

_REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_REDUCED_AS = {
    torch.bool: torch.uint8,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}


@dataclass(frozen=True, slots=True)
class Collective:
    """One collective, as this rank saw it."""

    kind: str
    """all_reduce, all_gather, reduce_scatter, all_to_all or broadcast."""
    bytes: int
    """The whole tensor: an all-gather's result and the input of the others, without padding."""
    axes: tuple[str, ...]
    ranks: int
    op: str
    """The operation that caused it."""
    backward: bool


# Not per thread: autograd runs a GPU's backward pass on a thread of its own.
_logs: dict[object, list[Collective]] = {}


@contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """Gives a list that grows by each collective that Shardwise makes inside the block."""
    key = object()
    _logs[key] = []
    try:
        yield _logs[key]
    finally:
        del _logs[key]


@dataclass(frozen=True, slots=True)
class Communicator:
    """The ranks along some mesh axes, in row-major order, and the reason that they talk."""

    mesh: Mesh
    axes: tuple[int, ...]
    cause: str
    backward: bool = False

    @staticmethod
    def along(mesh: Mesh, axes: str | int | Sequence[str | int], cause: str) -> "Communicator":
        listed = [axes] if isinstance(axes, str | int) else axes
        return Communicator(mesh, tuple(sorted({mesh.axis(axis) for axis in listed})), cause)

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def reversed(self) -> "Communicator":
        return replace(self, backward=True)

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        if self.size == 1:
            return x
        self._log("all_reduce", x.nbytes)
        wire, reduce_op, decode = _reducible(x, op)
        if not x.is_meta:
            dist.all_reduce(wire, reduce_op, group=self._group(x))
        return decode(wire)

    def reduce_scatter(self, pieces: Sequence[Tensor], op: str = "sum") -> Tensor:
        """Rank i gets the reduction of every rank's `pieces[i]`."""
        if self.size == 1:
            return pieces[0]
        self._log("reduce_scatter", sum(piece.nbytes for piece in pieces))
        mine = pieces[self._index(pieces[0])]
        longest = max(piece.numel() for piece in pieces)
        rows = mine.new_empty(self.size, longest)
        for row, piece in zip(rows, pieces, strict=True):
            row[: piece.numel()].view(piece.shape).copy_(piece)
            row[piece.numel() :].zero_()
        wire, reduce_op, decode = _reducible(rows, op, copy=False)
        reduced = wire.new_empty(wire.shape[1:])
        if longest and not mine.is_meta:
            compat.reduce_scatter_single(
                reduced.view(-1), wire.view(-1), reduce_op, self._group(wire)
            )
        return decode(reduced)[: mine.numel()].view(mine.shape)

    def all_gather(self, x: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Every rank's `x`, whose shapes are known."""
        if self.size == 1:
            return [x]
        counts = [math.prod(shape) for shape in shapes]
        self._log("all_gather", sum(counts) * x.itemsize)
        rows = x.new_empty(self.size, max(counts))
        if rows.numel() and not x.is_meta:
            sent = as_bytes(x)
            if missing := rows[0].nbytes - sent.numel():
                sent = torch.cat([sent, sent.new_zeros(missing)])
            compat.all_gather_single(as_bytes(rows), sent, self._group(x))
        return [row[:n].view(shape) for row, n, shape in zip(rows, counts, shapes, strict=True)]

    def all_to_all(self, x: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Sends `send[i]` rows of `x` to rank i, and gets `receive[i]` rows from it."""
        if self.size == 1:
            return x
        self._log("all_to_all", x.nbytes)
        out = x.new_empty(sum(receive), *x.shape[1:])
        if not x.is_meta:
            row = math.prod(x.shape[1:]) * x.itemsize
            incoming, outgoing = ([rows * row for rows in counts] for counts in (receive, send))
            dist.all_to_all_single(as_bytes(out), as_bytes(x), incoming, outgoing, self._group(x))
        return out

    def swap(self, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """An all-to-all that sends `pieces[i]` to rank i and gets a tensor of `shapes[i]` back."""
        send, receive = [piece.numel() for piece in pieces], [math.prod(each) for each in shapes]
        flat = pieces[0].new_empty(sum(send))
        for slot, piece in zip(flat.split(send), pieces, strict=True):
            slot.view(piece.shape).copy_(piece)
        received = self.all_to_all(flat, send, receive).split(receive)
        return [piece.view(shape) for piece, shape in zip(received, shapes, strict=True)]

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's `x`."""
        if self.size == 1:
            return x
        self._log("broadcast", x.nbytes)
        out = x.clone(memory_format=torch.contiguous_format)
        if not x.is_meta:
            dist.broadcast(as_bytes(out), group=self._group(x), group_src=0)
        return out

    def _group(self, x: Tensor) -> dist.ProcessGroup:
        return process_group(self.mesh, *self.axes, device_type=x.device.type)

    def _index(self, x: Tensor) -> int:
        rank = current_rank(self.mesh, meta=x.is_meta)
        return self.mesh.submesh(rank, *self.axes).ranks.index(rank)

    def _log(self, kind: str, size: int) -> None:
        for log in _logs.values():
            names = tuple(self.mesh.names[axis] for axis in self.axes)
            log.append(Collective(kind, size, names, self.size, self.cause, self.backward))


def as_bytes(x: Tensor) -> Tensor:
    """Bytes travel on every back end, whatever dtypes it knows. A view if `x` is contiguous."""
    dense = x.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _reducible(
    x: Tensor, op: str, *, copy: bool = True
) -> tuple[Tensor, dist.ReduceOp.RedOpType, Callable[[Tensor], Tensor]]:
    """`x` in a form that gloo and NCCL both reduce correctly, the op for it, and the way back."""
    dtype = x.dtype
    tiny_float = dtype.is_floating_point and dtype.itemsize == 1
    wire_dtype = torch.float32 if tiny_float else _REDUCED_AS.get(dtype, dtype)
    wire = x.detach().to(wire_dtype, memory_format=torch.contiguous_format, copy=copy)
    reduce_op = _REDUCE_OPS["max" if dtype == torch.bool and op == "sum" else op]
    if dtype.is_complex:
        return torch.view_as_real(wire), reduce_op, torch.view_as_complex
    if op != "sum" and dtype == torch.uint64:
        sign = torch.iinfo(torch.int64).min
        return wire ^ sign, reduce_op, lambda out: (out ^ sign).to(dtype)
    if op != "sum" and dtype.is_floating_point:
        # The back ends' max and min may drop a NaN, so a flag for it travels beside each value.
        flag = wire.isnan().to(wire_dtype) * (1 if op == "max" else -1)
        return (
            torch.stack([wire, flag], dim=-1),
            reduce_op,
            lambda out: out[..., 0].masked_fill(out[..., 1] != 0, math.nan).to(dtype),
        )
    return wire, reduce_op, lambda out: out.to(dtype)
