"""Token dispatch: a token travels once to each rank that holds a piece of any of its experts.

A layer makes five all-to-alls: the counts, the tokens, the results, and the last two's gradients.

Shapes: T tokens here, K experts a token, R ranks, N rows sent.
"""

import functools
import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise.compat import as_local_tensors
from shardwise.layout import Mesh, even_share
from shardwise.ops.experts.routing import TokenCopies
from shardwise.tensor.comm.transport import Communicator

_AXES = ("ep", "etp")
# Kernels load in vectors where rows are a multiple of this many elements apart.
_ALIGNMENT = 16


class Assumption(Protocol):
    """What the first rank of an expert group would find, had meta tensors values."""

    def counts(self, tokens: int) -> list[list[int]]:
        """The rows sent to each rank and received from it, if each has that many tokens."""

    def slots(self, tokens: int) -> int:
        """How many choices of that many tokens fall on its experts."""


assumed_routing: ContextVar[Assumption] = ContextVar("assumed_routing")


def count_slots(expert_ids_TK: Tensor, held: range) -> int:
    """The choices that fall on the experts `held`, for tokens that need no dispatch."""
    if expert_ids_TK.is_meta:
        return assumed_routing.get().slots(len(expert_ids_TK))
    return int(((expert_ids_TK >= held.start) & (expert_ids_TK < held.stop)).sum())


class Dispatch:
    """One layer's routes over a mesh with the axes ep and etp."""

    def __init__(self, expert_ids_TK: Tensor, experts: int, mesh: Mesh) -> None:
        self._mesh, tokens = mesh, len(expert_ids_TK)
        start_R11, stop_R11 = _held_ids(experts, *map(mesh.degree, _AXES), expert_ids_TK.device)
        slots_RT = ((expert_ids_TK >= start_R11) & (expert_ids_TK < stop_R11)).sum(dim=2)
        rows_RT = slots_RT.clamp(max=1)
        sent_R2 = torch.stack([rows_RT, slots_RT], dim=1).sum(dim=2)
        one_each = [1] * mesh.size
        received_R2 = self._comm("dispatch counts").all_to_all(sent_R2, one_each, one_each)
        if sent_R2.is_meta:
            self._sent, self._received = assumed_routing.get().counts(tokens)
            slots = [assumed_routing.get().slots(tokens * mesh.size)]
        else:
            # The layer's one read by the host: an all-to-all takes its sizes from there.
            counts = torch.cat([sent_R2, received_R2], dim=1).cpu()
            self._sent, _, self._received, slots = counts.T.tolist()
        self.slots = sum(slots)
        """How many choices of the tokens that arrive fall on this rank's experts."""
        self._copies = TokenCopies(rows_RT.nonzero_static(size=sum(self._sent))[:, 1], tokens)

    def send(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Of each tensor with a row a token, the rows that this rank's experts must see."""
        return _Travel.apply(self, self._comm("dispatch"), True, *tensors)

    def combine(self, results: Tensor) -> Tensor:
        """For each token here, the sum of what the ranks made of it."""
        return _Travel.apply(self, self._comm("combine"), False, results)[0]

    def to_experts(self, comm: Communicator, tensors: Sequence[Tensor]) -> list[Tensor]:
        packed = self._copies.spread(_pack(tensors))
        return _unpack(comm.all_to_all(packed, self._sent, self._received), tensors)

    def to_tokens(self, comm: Communicator, tensors: Sequence[Tensor]) -> list[Tensor]:
        packed = comm.all_to_all(_pack(tensors), self._received, self._sent)
        return [self._copies.collect(x) for x in _unpack(packed, tensors)]

    def _comm(self, cause: str) -> Communicator:
        return Communicator.along(self._mesh, _AXES, cause)


class _Travel(torch.autograd.Function):
    """To the experts or back to the tokens, in one all-to-all. Each is the other's adjoint."""

    @staticmethod
    def forward(
        ctx: Any, dispatch: Dispatch, comm: Communicator, outward: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.way_back = dispatch, comm.reversed(), not outward
        travel = dispatch.to_experts if outward else dispatch.to_tokens
        # Detached, so that autograd never takes a result for a view and forbids writes to it.
        arrived = tuple(x.detach() for x in travel(comm, tensors))
        pairs = zip(arrived, tensors, strict=True)
        ctx.mark_non_differentiable(*(x for x, source in pairs if not source.requires_grad))
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        with as_local_tensors():  # a custom Function upstream may have returned a tagged tensor
            returned = iter(_Travel.apply(*ctx.way_back, *itertools.compress(grads, needs[3:])))
        return tuple(next(returned) if needed else None for needed in needs)


@functools.cache
def _held_ids(experts: int, ep: int, etp: int, device: torch.device) -> tuple[Tensor, ...]:
    """Where each rank's experts start and stop. Cached, since the host waits for an upload."""
    shares = [even_share(experts, ep, rank // etp) for rank in range(ep * etp)]
    edges = [[share.start for share in shares], [share.stop for share in shares]]
    return torch.tensor(edges, device=device)[..., None, None].unbind()


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    """Matrices of any dtypes, side by side and bit for bit."""
    if len(tensors) == 1:
        return tensors[0]
    words = _edges(tensors)[-1] // torch.int64.itemsize
    packed = tensors[0].new_empty(len(tensors[0]), words, dtype=torch.int64)
    for field, x in zip(_unpack(packed, tensors), tensors, strict=True):
        field.copy_(x)
    return packed


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views, with the dtypes and widths of the tensors that were packed."""
    if len(like) == 1:
        return [packed]
    return [
        packed.view(x.dtype).narrow(1, start // x.itemsize, x.shape[1])
        for x, start in zip(like, _edges(like), strict=False)
    ]


def _edges(tensors: Sequence[Tensor]) -> list[int]:
    """In the bytes of a packed row: where each tensor starts, and where the row ends."""
    sizes = (_round_up(x.shape[1] * x.itemsize, torch.int64.itemsize) for x in tensors)
    *starts, stop = itertools.accumulate(sizes, initial=0)
    return [*starts, _round_up(stop, _ALIGNMENT * tensors[0].itemsize)]


def _round_up(size: int, step: int) -> int:
    return size + -size % step
