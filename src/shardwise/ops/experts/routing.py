"""The order in which experts see their tokens."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """The slots as rows, sorted by expert and then by token. All are contiguous and int64.

    Slots that are not ours come last, from row `bounds[-1]` on.
    """

    slots: Tensor
    """[S]: each row's slot, as token * K + choice."""
    tokens: Tensor
    """[S]: each row's token."""
    rows: Tensor
    """[T, K]: each slot's row, or -1 if it is not ours."""
    bounds: Tensor
    """[E + 1]: expert e has the rows `bounds[e]:bounds[e + 1]`."""


def route(expert_ids: Tensor, num_experts: int) -> Routing:
    """Sort the slots by expert, with no read by the host."""
    device = expert_ids.device
    ids = expert_ids.reshape(-1).long()
    ours = (ids >= 0) & (ids < num_experts)
    sorted_ids, slots = ids.where(ours, num_experts).sort(stable=True)
    bounds = torch.searchsorted(sorted_ids, torch.arange(num_experts + 1, device=device))
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(ids.shape[0], device=device))
    tokens = slots // max(expert_ids.shape[1], 1)
    return Routing(slots, tokens, rows.where(ours, -1).view(expert_ids.shape), bounds)
