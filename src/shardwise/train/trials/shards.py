"""Context parallelism in one process, which shows whether a model can run on part of a row.

The model is causal, so a shard needs only the tokens of those before it, and they can run in turn.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise.model.documents import WHOLE_ROWS, SequenceShard
from shardwise.ops.attention import attention
from shardwise.ops.attention.packing import Packing


def in_turn(count: int) -> list[SequenceShard]:
    gathered: list[list[Tensor]] = [[] for _ in range(count)]
    return (
        [_InTurn(index, count, gathered) for index in range(count)] if count > 1 else [WHOLE_ROWS]
    )


@dataclass(frozen=True)
class _InTurn(SequenceShard):
    gathered: list[list[Tensor]] = field(compare=False)
    """What each shard has given, call by call."""

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        own = self.gathered[self.index]
        earlier = [its[len(own)] for its in self.gathered[: self.index]]
        own.append(x)
        # Any values will do for later tokens.
        return torch.cat([*earlier, *[x] * (self.count - self.index)], dim)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing, rows: int, **options: Any
    ) -> Tensor:
        q, k, v = (self.gather(x.unflatten(0, (rows, -1))).flatten(0, 1) for x in (q, k, v))
        return self.of(attention(q, k, v, packing, **options).unflatten(0, (rows, -1))).flatten(
            0, 1
        )
