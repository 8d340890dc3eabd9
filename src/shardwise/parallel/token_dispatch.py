"""Token dispatch: a token travels once to each rank that holds a piece of any of its experts.

Shapes: T tokens here, K experts a token, H hidden size, N rows sent.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from shardwise.layout import Mesh, even_share
from shardwise.tensor.comm.collectives import all_to_all

_AXES = ("ep", "etp")

assumed_counts: ContextVar[Callable[[int], list[list[int]]]] = ContextVar("assumed_counts")
"""For meta tensors, which have no values: from a rank's tokens, the rows sent and received."""


class Dispatch:
    """One layer's routes over a mesh with the axes ep and etp."""

    def __init__(self, expert_ids_TK: Tensor, experts: int, mesh: Mesh) -> None:
        self._mesh = mesh
        self._tokens = len(expert_ids_TK)
        ep, etp = map(mesh.degree, _AXES)
        shares = (even_share(experts, ep, index) for index in range(ep))
        wanted = torch.stack(
            [((expert_ids_TK >= s.start) & (expert_ids_TK < s.stop)).any(dim=1) for s in shares]
        ).repeat_interleave(etp, dim=0)
        sent = wanted.sum(dim=1)
        one_each = [1] * len(sent)
        received = all_to_all(sent, mesh, _AXES, one_each, one_each, cause="dispatch counts")
        # The layer's one read by the host: an all-to-all takes its sizes from there.
        counts: Sequence[Sequence[int]] = (
            assumed_counts.get()(self._tokens)
            if sent.is_meta
            else torch.stack([sent, received]).tolist()
        )
        self._sent, self._received = counts
        self._rows_N = wanted.nonzero_static(size=sum(self._sent))[:, 1]

    def send(self, x_TH: Tensor) -> Tensor:
        """The rows that this rank's experts must see, from all ranks."""
        x_NH = _Spread.apply(x_TH, self._rows_N, self._sent)
        return all_to_all(x_NH, self._mesh, _AXES, self._sent, self._received, cause="dispatch")

    def combine(self, results: Tensor) -> Tensor:
        """For each token here, the sum of what the ranks made of it."""
        x_NH = all_to_all(results, self._mesh, _AXES, self._received, self._sent, cause="combine")
        return _Collect.apply(x_NH, self._rows_N, self._sent, self._tokens)


class _Spread(torch.autograd.Function):
    """Forward: a copy of each token for each destination. Backward: `_Collect`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, counts: Sequence[int]) -> Tensor:
        ctx.route = rows, counts, len(x)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Collect.apply(grad, *ctx.route), None, None


class _Collect(torch.autograd.Function):
    """Forward: each token's copies, summed in fp32. Backward: `_Spread`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, counts: Sequence[int], tokens: int) -> Tensor:
        ctx.route = rows, counts
        wide = torch.promote_types(x.dtype, torch.float32)
        total = x.new_zeros(tokens, *x.shape[1:], dtype=wide)
        # One destination names no token twice, so no two additions race and the sum repeats.
        for its_rows, its_values in zip(rows.split(counts), x.split(counts), strict=True):
            total.index_add_(0, its_rows, its_values.to(wide))
        return total.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Spread.apply(grad, *ctx.route), None, None, None
