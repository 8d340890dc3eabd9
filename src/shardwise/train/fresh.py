"""Fresh weights that depend on the seed and the parameter alone, drawn a part at a time."""

import hashlib
import math
from collections.abc import Callable

import torch
from torch import nn

from shardwise.layout import Box, Part

# Part of what a seed means: changing it changes every fresh weight.
_BLOCK_ELEMENTS = 1 << 20

Draw = Callable[[torch.Tensor, torch.Generator], object]


def fill_random(out: torch.Tensor, part: Part, *, name: str, seed: int, draw: Draw) -> None:
    """Each block of rows has a generator of its own, so a rank draws only blocks that it needs."""
    rows, *rest = part.shape
    height = max(_BLOCK_ELEMENTS // math.prod(rest), 1)
    boxes = list(part.boxes())
    for top in range(0, rows, height):
        block = Box((top, *[0] * len(rest)), (min(height, rows - top), *rest))
        wanted = [(box, here, both) for box, here in boxes if (both := box.intersect(block))]
        if not wanted:
            continue
        digest = hashlib.sha256(f"{seed}/{name}/{top}".encode()).digest()
        values = torch.empty(block.shape)
        draw(values, torch.Generator().manual_seed(int.from_bytes(digest[:8], "little")))
        for box, here, both in wanted:
            out[here.slices][both.relative_to(box).slices] = values[both.relative_to(block).slices]


def fill_like_transformers(
    out: torch.Tensor, part: Part, *, name: str, seed: int, owner: nn.Module, std: float
) -> None:
    """Normal matrices, unit norms, and zeros for biases and the padding token's embedding."""
    if out.ndim == 1:
        out.fill_(0.0 if isinstance(owner, nn.Linear) else 1.0)
        return
    fill_random(
        out, part, name=name, seed=seed, draw=lambda block, g: block.normal_(0, std, generator=g)
    )
    if isinstance(owner, nn.Embedding) and owner.padding_idx is not None:
        for box, here in part.boxes():
            if box.start[0] <= owner.padding_idx < box.stop[0]:
                out[here.slices][owner.padding_idx - box.start[0]] = 0
