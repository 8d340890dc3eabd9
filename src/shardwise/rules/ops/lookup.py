"""Helpers for hooks that turn global indices into a rank's own."""

from collections.abc import Sequence

import torch
from torch import Tensor


def indices(spans: Sequence[range], device: torch.device) -> Tensor:
    """The global index of each local position."""
    return torch.cat([torch.arange(s.start, s.stop, device=device) for s in spans or [range(0)]])


def positions(ids: Tensor, spans: Sequence[range]) -> Tensor:
    """The local position of each global index, or -1 if this rank does not hold it."""
    found, offset = torch.full_like(ids, -1), 0
    for span in spans:
        found = torch.where(
            (ids >= span.start) & (ids < span.stop), ids - span.start + offset, found
        )
        offset += len(span)
    return found


def lookup_positions(ids: Tensor, spans: Sequence[range], size: int) -> tuple[Tensor, Tensor]:
    """Positions that are safe to look up, and which of them are really this rank's.

    An id that no rank holds stays out of range, so that the lookup fails as on one device.
    """
    found = positions(ids, spans)
    return torch.where((ids >= 0) & (ids < size), found.clamp(min=0), -1), found >= 0


def at_least_one(x: Tensor, dim: int, value: float = 0) -> Tensor:
    """`x`, with one filler entry if it is empty along `dim`, so that lookups have a target."""
    if x.shape[dim]:
        return x
    return torch.cat([x, x.new_full([*x.shape[:dim], 1, *x.shape[dim + 1 :]], value)], dim)


def no_elements(shape: Sequence[int], operands: Sequence[Tensor | None]) -> Tensor:
    """An empty result that still depends on every operand, so that all ranks run one backward."""
    tensors = [x for x in operands if x is not None]
    return sum((x.sum() for x in tensors), tensors[0].new_empty(shape))
