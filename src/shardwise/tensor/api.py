"""Making sharded tensors, resharding them, and getting plain tensors back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.compat import as_local_tensors
from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Partial, Placement, Shard
from shardwise.rules.inference import gradient_layout, respelled
from shardwise.tensor.comm.collectives import pending_extreme
from shardwise.tensor.comm.groups import current_rank
from shardwise.tensor.comm.transport import Communicator
from shardwise.tensor.moves import Move
from shardwise.tensor.sharded import ShardedTensor, Sharding, implementations, plain, tag


def shard_tensor(full: Tensor, mesh: Mesh, placements: Sequence[Placement]) -> ShardedTensor:
    """This rank's part of `full`, which must be the same on every rank. Nothing is sent.

    The result is a copy, and a new leaf if `full` requires grad.
    """
    _check_plain("shard_tensor", full, mesh)
    layout = Layout(full.shape, mesh, placements)
    rank = current_rank(mesh, meta=full.is_meta)
    move = Move.between(Layout.replicated(full.shape, mesh), layout, rank, "shard_tensor")
    local = _on_mesh_device(move(full.detach()), mesh)
    is_weight = isinstance(full, torch.nn.Parameter)
    local = local.detach() if move.copies else local.clone()
    return tag(local.requires_grad_(full.requires_grad), Sharding.of(layout, rank, is_weight))


def from_local(
    local: Tensor, mesh: Mesh, placements: Sequence[Placement], shape: Sequence[int] | None = None
) -> ShardedTensor:
    """The sharded tensor of which `local` is this rank's part. They share memory and history.

    `local` gets the gradient of its own shard, or the whole gradient if it is a replica or a term
    of a sum. Without `shape`, the ranks exchange the sizes of their shards to find it.
    """
    _check_plain("from_local", local, mesh)
    rank = current_rank(mesh, meta=local.is_meta)
    local = _on_mesh_device(local, mesh)
    layout = Layout(
        _whole_shape(local, mesh, placements, rank) if shape is None else shape, mesh, placements
    )
    sharding = Sharding.of(layout, rank)
    if local.shape != sharding.local_shape:
        raise UsageError(
            f"Rank {rank} passed a part of shape {list(local.shape)}, but its part of a tensor of "
            f"shape {list(layout.shape)} with placements {list(layout.placements)} has shape "
            f"{list(sharding.local_shape)}. The first ranks take what does not divide."
        )
    return tag(plain(_with_share_of_extremes(local, layout)), sharding)


def reshard(x: ShardedTensor, placements: Sequence[Placement]) -> ShardedTensor:
    """The same value with other placements, by the cheapest collectives. Differentiable."""
    if not isinstance(x, ShardedTensor):
        raise UsageError(
            f"reshard takes a sharded tensor, not a {type(x).__name__}. "
            "Make one with shard_tensor or from_local."
        )
    return moved_to(x, placements, "reshard")


def moved_to(x: ShardedTensor, placements: Sequence[Placement], cause: str) -> ShardedTensor:
    now = x._sharding
    sharding = Sharding.of(Layout(now.shape, x.mesh, placements), now.rank)
    if sharding.layout == now.layout:
        return x
    return tag(local_in(x, sharding, cause), sharding)


def local_part(
    x: ShardedTensor,
    placements: Sequence[Placement] | None = None,
    grad_placements: Sequence[Placement] | None = None,
) -> Tensor:
    if placements is None and grad_placements is None:
        return _refreshed(x)
    now = x._sharding
    target = now.layout if placements is None else Layout(now.shape, x.mesh, placements)
    gradient = None if grad_placements is None else Layout(now.shape, x.mesh, grad_placements)
    if gradient and respelled(
        gradient_layout(gradient), gradient_layout(target)
    ) != gradient_layout(target):
        raise UsageError(
            f"grad_placements={grad_placements} must split the gradient as the tensor is "
            f"split, which is {list(target.placements)}."
        )
    return Move.between(now.layout, target, now.rank, "local", gradient)(_refreshed(x))


def whole_value(x: ShardedTensor) -> Tensor:
    whole = Layout.replicated(x.shape, x.mesh)
    return local_in(x, Sharding.of(whole, x._sharding.rank), "full")


def local_in(x: Tensor, sharding: Sharding, cause: str) -> Tensor:
    """The plain part that this rank would hold of `x`, itself sharded or not, under `sharding`."""
    target = sharding.layout
    source = Layout.replicated(x.shape, target.mesh)
    if isinstance(x, ShardedTensor):
        source, x = x._sharding.layout, _refreshed(x)
    if (source.shape, source.mesh) != (target.shape, target.mesh):
        raise UsageError(
            f"{cause} got a tensor of shape {list(source.shape)} on {source.mesh}, but needs "
            f"shape {list(target.shape)} on {target.mesh}."
        )
    return Move.between(source, target, sharding.rank, cause)(x)


def _refreshed(x: ShardedTensor) -> Tensor:
    if x._mirror:
        with as_local_tensors():
            x._mirror.refresh()
    return plain(x)


def _check_plain(caller: str, tensor: object, mesh: object) -> None:
    if isinstance(tensor, ShardedTensor):
        raise UsageError(f"{caller} got a tensor that is already sharded. Use reshard instead.")
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{caller} takes a tensor, not a {type(tensor).__name__}.")
    if not isinstance(mesh, Mesh):
        raise UsageError(f"{caller} takes a shardwise.Mesh, such as Mesh(tp=2), not {mesh!r}.")


def _on_mesh_device(local: Tensor, mesh: Mesh) -> Tensor:
    return local if mesh.device is None or local.is_meta else local.to(mesh.device)


def _whole_shape(
    local: Tensor, mesh: Mesh, placements: Sequence[Placement], rank: int
) -> list[int]:
    """Checked against every rank's part, so that all of them raise or none does."""
    listed = list(placements) if isinstance(placements, Sequence) else []
    dims = {axis: each.dim for axis, each in enumerate(listed) if isinstance(each, Shard)}
    if (
        len(listed) != mesh.ndim
        or not dims
        or not all(-local.ndim <= d < local.ndim for d in dims.values())
    ):
        return list(local.shape)
    if local.is_meta:
        raise UsageError("from_local cannot ask other ranks about meta tensors. Pass `shape`.")
    comm = Communicator(mesh, tuple(dims), "from_local")
    mine = torch.tensor(local.shape, device=local.device)
    shapes = [tuple(each.tolist()) for each in comm.all_gather(mine, [mine.shape] * comm.size)]
    shape = [
        sum(sizes) // math.prod(mesh.shape[a] for a, d in dims.items() if d % local.ndim != dim)
        for dim, sizes in enumerate(zip(*shapes, strict=True))
    ]
    layout = Layout(shape, mesh, placements)
    expected = [layout.part(peer).local_shape for peer in mesh.submesh(rank, *dims).ranks]
    if shapes != expected:
        raise UsageError(
            f"The ranks passed parts of shapes {shapes}, but placements {listed} cut a tensor of "
            f"shape {shape} into {expected}. The first ranks take what does not divide."
        )
    return shape


def _with_share_of_extremes(local: Tensor, layout: Layout) -> Tensor:
    """Of a pending max or min, only the ranks that hold the extreme get gradient."""
    pending = {axis: p.op for axis, p in enumerate(layout.placements) if isinstance(p, Partial)}
    ops = set(pending.values())
    if ops <= {"sum"} or not (local.requires_grad and torch.is_grad_enabled()):
        return local
    if len(ops) > 1:
        raise UsageError(
            f"Placements {list(layout.placements)} mix reductions, so from_local cannot give "
            "`local` a gradient. Reduce along one of the axes first, or detach it."
        )
    comm = Communicator(layout.mesh, tuple(pending), "from_local")
    return pending_extreme(local, torch.ones_like(local, dtype=torch.int64), comm, ops.pop())


implementations.update(local=local_part, full=whole_value)
