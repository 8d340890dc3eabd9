"""Makes every communicator that a run will use, while the device's memory is still free.

NCCL makes one at its first call, and its buffers cannot come from what torch has cached. At the
peak of the first step there may be no room, and a fault of the network would show only then.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from shardwise import compat
from shardwise.layout import Mesh
from shardwise.parallel.data_parallel import replicated
from shardwise.parallel.expert_parallel import expert_mesh
from shardwise.tensor.comm.groups import device_mesh, process_group
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.assembly import outside_fsdp
from shardwise.train.stages.copies import tied_ranks


def connect(spec: TrainSpec, rank: int, device: torch.device) -> None:
    """Every rank calls it. Each takes its groups in the order of their roles, so none can hang."""
    dims = spec.dims
    if dims.mesh.size == 1 or device.type == "meta":
        return
    for group, all_to_all in _groups(spec, rank, device.type):
        one, many = torch.zeros(1, device=device), torch.zeros(group.size(), device=device)
        # NCCL connects each of its algorithms when that is first used.
        dist.all_reduce(one, group=group)
        compat.all_gather_single(many, one, group)
        if all_to_all:
            dist.all_to_all_single(torch.empty_like(many), many, group=group)
    if dims.pp > 1:
        _connect_pipeline(dims.mesh.submesh(rank, "pp"), rank, device, is_ring=dims.vp > 1)


def _groups(spec: TrainSpec, rank: int, kind: str) -> Iterator[tuple[dist.ProcessGroup, bool]]:
    """Each with whether it makes all-to-alls, which take buffers for every pair of ranks."""
    dims = spec.dims
    everyone, weights = dims.mesh, dims.weight_mesh(rank)
    experts = expert_mesh(weights.submesh(rank, "dp", "tp"), dims.ep, dims.etp)
    sharded = [weights.submesh(rank, "dp")]
    ours = [
        (everyone, False),
        (everyone.submesh(rank, "tp"), False),
        (everyone.submesh(rank, "cp"), True),
    ]
    if spec.experts:
        sharded.append(experts.submesh(rank, "expert_dp"))
        sharing = experts.submesh(rank, "ep", "etp")
        ours += [(sharing, sharing.size != dims.tp), (experts.submesh(rank, "etp"), False)]
    if any(mesh.size == 1 for mesh in sharded):
        ours.append((weights.submesh(rank, "replica"), False))
    if outside_fsdp(spec):
        ours.append((weights.submesh(rank, "replica", "dp"), False))
    if spec.options.optimizer == "muon":
        ours.append((weights, True))
    if ends := tied_ranks(spec, rank):
        ours.append((ends, False))
    for mesh, all_to_all in ours:
        if mesh.size > 1:
            yield process_group(mesh, device_type=kind), all_to_all
    offsets = [other - rank for other in weights.submesh(rank, "replica").ranks]
    for mesh in (mesh for mesh in sharded if mesh.size > 1):
        for group in device_mesh(replicated(mesh, offsets), kind).get_all_groups():
            yield group, False


def _connect_pipeline(ranks: Mesh, rank: int, device: torch.device, *, is_ring: bool) -> None:
    """A batch of sends uses the group's communicator, and a single send one of its two ranks."""
    group, order = process_group(ranks, device_type=device.type), ranks.ranks
    links = list(itertools.pairwise(order + order[:1] * (is_ring and len(order) > 2)))
    messages = [message for link in links for message in (link, link[::-1]) if rank in link]

    def own(source: int, target: int) -> dist.P2POp:
        call, peer = (dist.isend, target) if source == rank else (dist.irecv, source)
        return dist.P2POp(call, torch.zeros(1, device=device), peer, group)

    for work in dist.batch_isend_irecv(list(itertools.starmap(own, messages))):
        work.wait()
    ops: Iterator[Any] = itertools.starmap(own, messages)
    for op in ops:
        op.op(op.tensor, op.peer, group).wait()
