"""Conversion to and from PyTorch's DTensor. Both directions are differentiable."""

from typing import Any

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate, Shard
from shardwise.layout.placement import REDUCTIONS
from shardwise.rules import cuts
from shardwise.rules.inference import gradient_layout
from shardwise.tensor.api import from_local, reshard
from shardwise.tensor.comm.groups import device_mesh
from shardwise.tensor.sharded import ShardedTensor, implementations


def to_dtensor(x: ShardedTensor) -> Tensor:
    from torch.distributed import tensor as dt

    layout = x._sharding.layout
    plain = [Shard(p.dim) if isinstance(p, Shard) else p for p in layout.placements]
    for dim in range(x.ndim):
        degrees = cuts.degrees_of(layout.axes_of(dim), x.mesh)
        unsegmented = Layout(x.shape, x.mesh, plain).segments_of(dim)
        if not cuts.same_cuts(layout.segments_of(dim), unsegmented, degrees):
            raise UsageError(
                f"DTensor cannot express the segments of {x.placements}. Reshard to {plain} first."
            )
    mesh = device_mesh(x.mesh, x.device.type)
    strides = torch.empty(x.shape, device="meta").stride()

    def wrap(own: Layout) -> Any:
        local = x.local(own.placements).contiguous()
        placements = [_to_torch(each) for each in own.placements]
        return dt.DTensor.from_local(local, mesh, placements, shape=x.shape, stride=strides)

    agreed = _where_cuts_agree(Layout(x.shape, x.mesh, plain))
    if agreed.placements == tuple(plain):
        return wrap(agreed)
    return wrap(agreed).redistribute(placements=[_to_torch(each) for each in plain])


def from_dtensor(x: Tensor) -> ShardedTensor:
    """The same value as a sharded tensor, on a mesh of the same ranks and axis names."""
    from torch.distributed import tensor as dt

    if not isinstance(x, dt.DTensor):
        raise UsageError(f"from_dtensor takes a DTensor, not a {type(x).__name__}.")
    grid = x.device_mesh
    names = grid.mesh_dim_names or [f"axis{axis}" for axis in range(grid.ndim)]
    sizes = dict(zip(names, grid.shape, strict=True))
    mesh = Mesh(device=None, ranks=grid.mesh.flatten().tolist(), **sizes)
    layout = Layout(x.shape, mesh, [_from_torch(each) for each in x.placements])
    agreed = _where_cuts_agree(layout)
    if agreed != layout:
        x = x.redistribute(placements=[_to_torch(each) for each in agreed.placements])
    gradient = [_to_torch(each) for each in gradient_layout(agreed).placements]
    local = x.to_local(grad_placements=gradient)
    local = local.wait() if hasattr(local, "wait") else local
    return reshard(from_local(local, mesh, agreed.placements, x.shape), layout.placements)


def _where_cuts_agree(layout: Layout) -> Layout:
    """`layout`, but whole along each dimension that the two libraries would cut differently.

    DTensor fills the first ranks (5 on 4 is 2, 2, 1, 0), where Shardwise deals (2, 1, 1, 1).
    """

    def agrees(dim: int) -> bool:
        degrees = cuts.degrees_of(layout.axes_of(dim), layout.mesh)
        theirs = [layout.shape[dim]]
        for degree in degrees:
            theirs = [
                len(range(size)[index * -(-size // degree) :][: -(-size // degree)])
                for size in theirs
                for index in range(degree)
            ]
        ours = cuts.shares(layout.segments_of(dim), degrees)
        return theirs == [sum(map(len, spans)) for spans in ours]

    placements = [
        Replicate() if isinstance(each, Shard) and not agrees(each.dim) else each
        for each in layout.placements
    ]
    return Layout(layout.shape, layout.mesh, placements)


def _to_torch(placement: Placement) -> Any:
    from torch.distributed import tensor as dt

    if isinstance(placement, Shard):
        return dt.Shard(placement.dim)
    return dt.Partial(placement.op) if isinstance(placement, Partial) else dt.Replicate()


def _from_torch(placement: Any) -> Placement:
    from torch.distributed import tensor as dt

    if type(placement) is dt.Shard:
        return Shard(placement.dim)
    if type(placement) is dt.Replicate:
        return Replicate()
    if type(placement) is dt.Partial and placement.reduce_op in REDUCTIONS:
        return Partial(placement.reduce_op)
    raise UsageError(
        f"Shardwise has no placement like DTensor's {placement!r}. "
        "Redistribute it to Shard, Replicate or a pending sum, max or min first."
    )


implementations.update(to_dtensor=to_dtensor)
