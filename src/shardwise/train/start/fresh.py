"""Random tensors that depend on the seed and their name alone, drawn a part at a time."""

import hashlib
import math
from collections.abc import Callable, Sequence

import torch

from shardwise.checkpoint.engine.lazy import Leaf
from shardwise.layout import Box

# Part of what a seed means: changing it changes every fresh weight.
_BLOCK_ELEMENTS = 1 << 20

Draw = Callable[[torch.Tensor, torch.Generator], object]


class Drawn(Leaf):
    """Each block of rows has a generator of its own, so a rank draws only blocks that it needs."""

    def __init__(
        self, name: str, shape: Sequence[int], seed: int, draw: Draw, zero_rows: Sequence[int] = ()
    ) -> None:
        self.shape, self.dtype = tuple(shape), torch.float32
        self._name, self._seed, self._draw, self._zero_rows = name, seed, draw, zero_rows

    def fill(self, box: Box, out: torch.Tensor) -> None:
        rows, *rest = self.shape
        height = max(_BLOCK_ELEMENTS // math.prod(rest), 1)
        for top in range(box.start[0] // height * height, box.stop[0], height):
            block = Box((top, *[0] * len(rest)), (min(height, rows - top), *rest))
            digest = hashlib.sha256(f"{self._seed}/{self._name}/{top}".encode()).digest()
            values = torch.empty(block.shape)
            self._draw(values, torch.Generator().manual_seed(int.from_bytes(digest[:8], "little")))
            values[[row - top for row in self._zero_rows if top <= row < top + height]] = 0
            both = box.intersect(block)
            assert both
            out[both.relative_to(box).slices] = values[both.relative_to(block).slices]
