"""From group sizes to row boundaries, the form that every kernel takes.

`bounds` is an int64 tensor with one more entry than there are local groups: group i has the rows
`bounds[i]:bounds[i + 1]`. It never decreases and lies in 0..m, so kernels can trust it.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.errors import UsageError


def group_bounds(sizes: Tensor, offset: Tensor | None, groups: int, rows: Tensor) -> Tensor:
    """The bounds of `groups` groups from `offset` on, within and on the device of `rows`."""
    if offset is not None and offset.is_cpu:
        check_local_groups(int(offset), groups, len(sizes))
    if sizes.is_cpu and (offset is None or offset.is_cpu):
        first = 0 if offset is None else int(offset)
        ends = _checked_ends(sizes.tolist(), len(rows))
        return torch.tensor(ends[first : first + groups + 1], device=rows.device)
    return clamped_bounds(sizes.to(rows.device), offset, groups, len(rows))


def clamped_bounds(sizes: Tensor, offset: Tensor | None, groups: int, rows: int) -> Tensor:
    """Bounds without a read by the host. What cannot be refused is clamped into range."""
    ends = F.pad(sizes.long().clamp(0, rows).cumsum(0).clamp_(max=rows), (1, 0))
    if offset is None:
        return ends[: groups + 1]
    return ends[(torch.arange(groups + 1, device=sizes.device) + offset).clamp_(0, len(sizes))]


def check_local_groups(offset: int, groups: int, total: int) -> None:
    if offset < 0 or offset + groups > total:
        raise UsageError(
            f"{groups} groups from group_offset={offset} on do not lie within the {total} groups "
            "of group_sizes. Pass the sizes of all groups, and the index of the first local one."
        )


def _checked_ends(sizes: list[int], rows: int) -> list[int]:
    if min(sizes, default=0) < 0:
        raise UsageError(f"group_sizes holds {min(sizes)}: a group has zero or more rows.")
    ends = [0, *itertools.accumulate(sizes)]
    if ends[-1] > rows:
        raise UsageError(
            f"group_sizes adds up to {ends[-1]}, but there are only {rows} rows. "
            "Pass each group's row count, not cumulative offsets."
        )
    return ends
