"""Context parallelism: each rank runs the model on an equal stretch of every row.

Attention trades tokens for heads by all-to-all, as in DeepSpeed-Ulysses. So it sees whole rows, and
documents, windows and sinks need no case of their own.

Shapes: R ranks, B rows, S a rank's tokens of a row, A heads, G key heads, U units of heads.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.layout import Mesh, Replicate, Shard, even_share
from shardwise.model import documents
from shardwise.model.survey import hidden_argument
from shardwise.ops.attention import attention
from shardwise.ops.attention.packing import Packing
from shardwise.rules.ops.kernels import attention_rule
from shardwise.rules.registry import declares, map_tensors
from shardwise.tensor.api import from_local
from shardwise.tensor.comm import collectives
from shardwise.tensor.sharded import ShardedTensor


@dataclass(frozen=True)
class ContextShard(documents.SequenceShard):
    mesh: Mesh

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        if not isinstance(x, ShardedTensor):
            sizes = [x.shape[dim]] * self.count
            return collectives.all_gather(x, self.mesh, "cp", sizes, dim=dim, cause="whole rows")
        kept = [p if isinstance(p, Shard) and p.dim != dim else Replicate() for p in x.placements]
        shape = (*x.shape[:dim], x.shape[dim] * self.count, *x.shape[dim + 1 :])
        return from_local(self.gather(x.local(kept), dim), x.mesh, kept, shape)

    def sum(self, x: Tensor, cause: str) -> Tensor:
        return collectives.all_reduce(x, self.mesh, "cp", cause=cause)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing, rows: int, **options: Any
    ) -> Tensor:
        return context_attention(q, k, v, packing, shard=self, rows=rows, **options)


def key_repeats(heads: int, key_heads: int, ranks: int) -> int:
    """The fewest copies of each key head with which the ranks share the heads most evenly."""

    def cost(repeats: int) -> tuple[int, int]:
        units = key_heads * repeats
        return math.ceil(units / ranks) * (heads // units), max(ranks - units, 0)

    group = heads // key_heads
    return min((n for n in range(1, group + 1) if group % n == 0), key=cost)


def context_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    *,
    shard: ContextShard,
    rows: int,
    sink: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`attention` for [B * S, heads, size] on each rank, where `packing` is of the whole rows."""
    if has_torch_function(operands := (q, k, v, sink)):
        options |= {"shard": shard, "rows": rows, "sink": sink}
        return handle_torch_function(context_attention, operands, q, k, v, packing, **options)
    (tokens, heads, _), ranks = q.shape, shard.count
    if not heads:  # Nor have the other ranks any: they all hold the same part of the weights.
        return attention(q, k, v, [tokens], sink=sink, **options)
    if (repeats := key_repeats(heads, k.shape[1], ranks)) > 1:
        k, v = (x.repeat_interleave(repeats, dim=1) for x in (k, v))
    # A unit is a key head with its values and its queries. One message holds all three.
    units, width = k.shape[1], heads // k.shape[1]
    shares = [even_share(units, ranks, rank) for rank in range(ranks)]
    mine, counts = shares[shard.index], [len(share) for share in shares]
    trade = functools.partial(collectives.all_to_all, mesh=shard.mesh, axes="cp", cause="attention")

    sent = [x.reshape(rows, tokens // rows, units, -1).permute(2, 0, 1, 3) for x in (q, k, v)]
    got_RUBSW = trade(torch.cat(sent, 3), send=counts, receive=[len(mine)] * ranks).unflatten(
        0, (ranks, len(mine))
    )
    parts = got_RUBSW.split([x.shape[3] for x in sent], dim=4)
    q, k, v = (
        part.permute(2, 0, 3, 1, 4).reshape(ranks * tokens, len(mine) * each, x.shape[2])
        for part, x, each in zip(parts, (q, k, v), (width, 1, 1), strict=True)
    )
    # Views would keep the whole message until backward.
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    del got_RUBSW, parts, sent
    own_sink = None if sink is None else sink[mine.start * width : mine.stop * width]
    out = attention(q, k, v, packing, sink=own_sink, **options)

    out_BRSUW = out.reshape(rows, ranks, tokens // rows, len(mine), width * v.shape[2])
    back = out_BRSUW.permute(1, 3, 0, 2, 4).flatten(0, 1)
    out_UBSW = trade(back, send=[len(mine)] * ranks, receive=counts)
    return out_UBSW.permute(1, 2, 0, 3).contiguous().view(tokens, heads, v.shape[2])


declares(context_attention)(attention_rule)


def run_on_whole_rows(module: nn.Module) -> None:
    """For a module that mixes tokens in its own way. Every rank runs all of it."""
    module.forward = functools.partial(_on_whole_rows, module.forward)


def _on_whole_rows(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    batch, (rows, length) = documents.current.get(), hidden_argument(args, kwargs).shape[:2]
    shard = batch.shard

    def has_tokens(x: Tensor, count: int) -> bool:
        return x.ndim > 1 and len(x) in (1, rows) and x.shape[1] == count

    whole_args, whole_kwargs = map_tensors(
        lambda x: shard.gather(x) if has_tokens(x, length) else x, (args, kwargs)
    )
    with documents.running_on(documents.Documents(batch.rows)):
        output = forward(*whole_args, **whole_kwargs)
    return map_tensors(
        lambda x: shard.of(x).clone() if has_tokens(x, length * shard.count) else x, output
    )
