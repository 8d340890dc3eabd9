"""Weights that several ranks hold, and whose gradients neither the rules nor FSDP2 sum."""

import collections
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwise import compat
from shardwise.layout import Mesh
from shardwise.parallel.pipeline_parallel import stage_of
from shardwise.parallel.state import LocalShard
from shardwise.tensor.comm.transport import Communicator
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.assembly import outside_fsdp

BUCKET_BYTES = 2**26


def tied_ranks(spec: TrainSpec, rank: int) -> Mesh | None:
    """This rank and the other end of its pipeline, if they both hold a tied weight."""
    ranks = spec.dims.mesh.submesh(rank, "pp").ranks
    ends = (ranks[0], ranks[-1])
    return Mesh(ranks=ends, pp=2) if rank in ends and _tied_across_stages(spec) else None


class Copies:
    def __init__(self, spec: TrainSpec, shards: Sequence[LocalShard], rank: int) -> None:
        mesh, whole = spec.dims.weight_mesh(rank), outside_fsdp(spec)
        ends, tied = tied_ranks(spec, rank), _tied_across_stages(spec)
        unsharded = Communicator.along(mesh, ("replica", "dp"), "unsharded parameter")
        replicas = Communicator.along(mesh, "replica", "replicas")
        trained = (
            shard for shard in shards if shard.parameter.requires_grad and shard.parameter.numel()
        )
        ordered = sorted(trained, key=lambda shard: shard.name)
        sums = [
            (unsharded, [s for s in ordered if s.name in whole]),
            (replicas, [s for s in ordered if not (s.name in whole or s.is_cut_by_fsdp)]),
        ]
        if ends:
            comm = Communicator.along(ends, "pp", "tied embedding")
            sums.append((comm, [shard for shard in ordered if shard.name in tied]))
        self._buckets = [
            (comm, bucket) for comm, its in sums if comm.size > 1 for bucket in _buckets(its)
        ]

    def sum_gradients(self) -> None:
        for comm, shards in self._buckets:
            grads = list(map(_gradient, shards))
            flat = torch.cat([x.flatten() for x in grads]) if len(grads) > 1 else grads[0].flatten()
            sums = comm.all_reduce(flat).split([x.numel() for x in grads])
            compat.foreach_copy_(grads, [s.view_as(x) for s, x in zip(sums, grads, strict=True)])


def _tied_across_stages(spec: TrainSpec) -> set[str]:
    home = functools.partial(
        stage_of, structure=spec.structure, survey=spec.survey, stages=spec.dims.stages
    )
    return {name for alias, name in spec.aliases.items() if home(alias) != home(name)}


def _buckets(shards: Sequence[LocalShard]) -> Iterator[list[LocalShard]]:
    """Small gradients travel together, since a collective's cost is then mostly latency."""
    filling = collections.defaultdict[torch.dtype, list[LocalShard]](list)
    sizes = collections.Counter[torch.dtype]()
    for shard in shards:
        dtype, size = shard.local.dtype, shard.local.nbytes
        if filling[dtype] and sizes[dtype] + size > BUCKET_BYTES:
            yield filling.pop(dtype)
            del sizes[dtype]
        filling[dtype].append(shard)
        sizes[dtype] += size
    yield from filling.values()


def _gradient(shard: LocalShard) -> Tensor:
    if shard.parameter.grad is None:
        shard.parameter.grad = torch.zeros_like(shard.parameter)
    grad = shard.local_grad
    assert grad is not None
    return grad
