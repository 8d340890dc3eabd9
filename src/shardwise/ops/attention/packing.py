"""What the kernels are told besides the tensors: where documents lie, and how scores are made."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.ops.operands import upload

_in_cuda_graphs: list[Tensor] = []
"""A graph reads these at every replay, so they must outlive the cache."""


class Options(NamedTuple):
    scale: float
    window: int | None
    """The keys that a query sees, its own included. Shorter than the longest document."""
    softcap: float | None


@dataclass(frozen=True)
class Packing:
    """Documents end to end. Its tables are uploaded once, for all the layers that ask."""

    lengths: tuple[int, ...]
    """None is zero."""

    def bounds(self, device: torch.device) -> Tensor:
        """[documents + 1], int32: document i has the tokens `bounds[i]:bounds[i + 1]`."""
        return _on(device, _bounds, self.lengths)

    def tiles(self, device: torch.device, height: int, *, last_first: bool) -> Tensor:
        """[tiles, 3], int32: the document's start, its length, and the tile's start within it.

        Long documents come first, so that a launch ends on cheap tiles.
        """
        return _on(device, _tiles, self.lengths, height, last_first)


def _bounds(lengths: tuple[int, ...]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))


def _tiles(lengths: tuple[int, ...], height: int, last_first: bool) -> list[tuple[int, int, int]]:
    documents = sorted(zip(_bounds(lengths), lengths, strict=False), key=lambda each: -each[1])
    return [
        (start, length, first)
        for start, length in documents
        for first in range(0, length, height)[:: -1 if last_first else 1]
    ]


def _on(device: torch.device, make: Callable[..., object], *arguments: object) -> Tensor:
    if device.type != "cuda":
        return _table(device, None, make, *arguments)
    # An upload is ordered only before the work of its own stream.
    table = _table(device, torch.cuda.current_stream(device), make, *arguments)
    if torch.cuda.is_current_stream_capturing():
        _in_cuda_graphs.append(table)
    return table


@functools.lru_cache(maxsize=256)
def _table(
    device: torch.device, _stream: object, make: Callable[..., object], *arguments: object
) -> Tensor:
    return upload(torch.from_numpy(np.array(make(*arguments), dtype=np.int32)), device)
