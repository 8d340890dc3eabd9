"""The order in which experts see their tokens."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shardwise.ops.operands import widen


class Routing(NamedTuple):
    """The slots as rows, sorted by expert and then by token. All are contiguous and int64.

    Slots that are not ours come last, from row `bounds[-1]` on. Some or all of them may be left
    out, so S can be less than T * K.
    """

    slots: Tensor
    """[S]: each row's slot, as token * K + choice."""
    tokens: Tensor
    """[S]: each row's token."""
    rows: Tensor
    """[T, K]: each slot's row, or -1 if it is not ours."""
    bounds: Tensor
    """[E + 1]: expert e has the rows `bounds[e]:bounds[e + 1]`."""


def route(expert_ids: Tensor, num_experts: int, own_slots: int | None = None) -> Routing:
    """Sort the slots by expert, with no read by the host.

    A caller that knows how many slots are ours passes `own_slots`, and gets only that many rows.
    """
    device = expert_ids.device
    ids = expert_ids.reshape(-1).long()
    ours = (ids >= 0) & (ids < num_experts)
    sorted_ids, slots = ids.where(ours, num_experts).sort(stable=True)
    bounds = torch.searchsorted(sorted_ids, torch.arange(num_experts + 1, device=device))
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(ids.shape[0], device=device))
    if own_slots is not None:
        slots = slots[: max(own_slots, 1)]  # Kernels never see an empty operand.
    tokens = slots // max(expert_ids.shape[1], 1)
    return Routing(slots, tokens, rows.where(ours, -1).view(expert_ids.shape), bounds)


class TokenCopies:
    """N rows, each a copy of one of T tokens. Neither direction is meant to be differentiated."""

    def __init__(self, tokens_N: Tensor, count: int) -> None:
        self._tokens_N = tokens_N
        in_order_N, self._rows_N = tokens_N.sort(stable=True)
        self._first_T = torch.searchsorted(in_order_N, torch.arange(count, device=tokens_N.device))

    def spread(self, x_TH: Tensor) -> Tensor:
        return x_TH.index_select(0, self._tokens_N)

    def collect(self, x_NH: Tensor) -> Tensor:
        """Each token adds up its own rows, in fp32 or wider. With no atomics, the sum repeats."""
        # Torch's CPU kernel for bf16 rounds ties away from zero, which would bias the sums.
        terms_NH = widen(x_NH.detach()) if x_NH.is_cpu else x_NH.detach()
        return F.embedding_bag(self._rows_N, terms_NH, self._first_T, mode="sum").to(x_NH.dtype)
