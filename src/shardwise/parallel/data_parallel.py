"""Data parallelism: FSDP2 over parameters that tensor and expert parallelism have already cut."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardwise import compat
from shardwise.layout import Mesh
from shardwise.tensor.comm.groups import device_mesh


def shard_over_data(
    model: nn.Module,
    data_mesh: Mesh,
    expert_meshes: Mapping[nn.Module, Mesh],
    *,
    device_type: str,
    compute_dtype: torch.dtype | None,
    average: bool,
    offsets: Sequence[int] = (0,),
    layers: Sequence[nn.Module] | None = None,
    outside: Collection[nn.Parameter] = (),
) -> None:
    """Each mesh has one axis: the ranks that hold the same parts and see different data.

    FSDP2 casts what it shards to `compute_dtype`. The rest is left to the caller, as are the
    parameters `outside` it. `offsets` lead from a rank to those in its place in each replica, over
    which FSDP2 then sums the gradients' shards too (HSDP).
    """
    if all(mesh.size == 1 for mesh in (data_mesh, *expert_meshes.values())):
        return
    # These take a second to import, which `import shardwise` should not.
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Shard as TorchShard

    policy = MixedPrecisionPolicy(
        param_dtype=compute_dtype,
        reduce_dtype=compute_dtype and torch.float32,
        cast_forward_inputs=False,
    )
    groups = dict.fromkeys(model.parameters(), data_mesh)
    for module, mesh in expert_meshes.items():
        groups.update(dict.fromkeys(module.parameters(), mesh))
    ignored = {p for p, mesh in groups.items() if not is_managed(p, mesh.size)} | set(outside)

    def wrap(module: nn.Module, mesh: Mesh, divisor: int) -> None:
        sharded = fully_shard(
            module,
            mesh=device_mesh(replicated(mesh, offsets), device_type),
            mp_policy=policy,
            ignored_params=ignored,
            shard_placement_fn=lambda parameter: TorchShard(shard_dim(parameter, mesh.size)),
        )
        sharded.set_gradient_divide_factor(float(divisor))
        sharded.set_force_sum_reduction_for_comms(True)

    # An expert serves every rank's tokens, so its own region does the averaging.
    for module, mesh in expert_meshes.items():
        if not ignored.issuperset(module.parameters()):
            module.register_forward_hook(_own_memory)
            wrap(module, mesh, 1)
    divisor = data_mesh.size if average else 1
    blocks = list(dict.fromkeys(_blocks(model)) if layers is None else layers)
    uses = collections.Counter(p for block in blocks for p in block.parameters())
    for block in blocks:
        # A parameter can be in one group only, so the root takes the blocks that share any.
        is_apart = all(uses[parameter] == 1 for parameter in block.parameters())
        if is_apart and not ignored.issuperset(block.parameters()):
            block.register_forward_hook(_own_memory)
            wrap(block, data_mesh, divisor)
    wrap(model, data_mesh, divisor)


def replicated(mesh: Mesh, offsets: Sequence[int]) -> Mesh:
    ranks = [rank + offset for offset in offsets for rank in mesh.ranks]
    return Mesh(ranks=ranks, replica=len(offsets), dp=mesh.size) if len(offsets) > 1 else mesh


def _own_memory(_module: nn.Module, _args: object, output: Any) -> Any:
    """Models write to results in place. On a view that drops FSDP2's hook, or crashes torch."""
    is_view = isinstance(output, torch.Tensor) and compat.is_view(output)
    return output.clone() if is_view else output


def reshard_parameters(model: nn.Module) -> None:
    """A forward pass with no backward leaves gathered copies in place of the root's parameters."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def is_managed(parameter: torch.Tensor, ranks: int) -> bool:
    """Whether FSDP2 has anything to shard. It crashes on an empty parameter."""
    return parameter.numel() > 0 and ranks > 1


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost module lists: in a transformer, its layers."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and not is_container:
            yield child
        else:
            yield from _blocks(child)


def shard_dim(parameter: torch.Tensor, ranks: int) -> int:
    """FSDP2 pads dimension 0 to the group: 8 experts on 64 ranks would take 8 times the memory."""
    return next((d for d, size in enumerate(parameter.shape) if size % ranks == 0), 0)
