"""A parallel model's parameters as parts of whole tensors: for norms, loading and saving."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Part
from shardwise.parallel.data_parallel import reshard_parameters
from shardwise.tensor.api import from_local
from shardwise.tensor.attachment import mesh_of, record_of
from shardwise.tensor.comm.groups import current_rank
from shardwise.tensor.comm.transport import Communicator

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class LocalShard:
    """What this rank has of one parameter, after FSDP2 too has taken its cut."""

    name: str
    parameter: nn.Parameter
    layout: Layout
    """Before FSDP2's cut."""
    part: Part
    is_first_copy: bool

    @property
    def local(self) -> Tensor:
        return _plain(self.parameter).detach()

    @property
    def local_grad(self) -> Tensor | None:
        grad = self.parameter.grad
        return None if grad is None else _plain(grad).detach()

    @property
    def is_cut_by_fsdp(self) -> bool:
        return _is_cut_by_fsdp(self.parameter)


def local_shards(model: nn.Module) -> list[LocalShard]:
    """One for each parameter, in the same order on every rank. A tied one appears once."""
    reshard_parameters(model)
    mesh = mesh_of(model)
    held = []
    for name, parameter in model.named_parameters():
        path, _, attribute = name.rpartition(".")
        record = record_of(model.get_submodule(path))
        if mesh is None:
            layout, rank = Layout.replicated(parameter.shape, Mesh(alone=1)), 0
        elif record and attribute in record.layouts:
            layout, rank = record.layouts[attribute], current_rank(mesh, meta=parameter.is_meta)
        else:
            raise UsageError(
                f"{name} was added or moved after parallelize, so nothing keeps its copies equal. "
                "Change the model first, then parallelize it."
            )
        part = _after_fsdp(layout.part(rank), parameter)
        held.append(LocalShard(name, parameter, layout, part, layout.is_first_copy(rank)))
    return held


@torch.no_grad()
def gradient_norm(held: Iterable[LocalShard], mesh: Mesh | None, device: torch.device) -> Tensor:
    """The 2-norm of the whole gradient, in fp64, counting each element once."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for alike in _gradients_by_kind(shard for shard in held if shard.is_first_copy):
        total += _partial_norms(alike).square().sum().to(device)
    if mesh is not None:
        total = Communicator.along(mesh, mesh.names, "gradient norm").all_reduce(total)
    return total.sqrt()


def _partial_norms(gradients: list[Tensor]) -> Tensor:
    """In fp64. One fp32 sum over a large tensor is inexact enough to show the layout."""
    first = gradients[0]
    if first.is_cpu or first.is_complex():
        # Row by row, since a CPU would first copy each tensor to fp64.
        wide = torch.promote_types(first.dtype, torch.float32)
        rows = [torch.linalg.vector_norm(g, dim=-1, dtype=wide).flatten() for g in gradients]
        return torch.cat(rows).double()
    return torch.stack(compat.foreach_norm(gradients, 2, dtype=torch.float64))


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


@torch.no_grad()
def clip_gradients(held: Iterable[LocalShard], norm: Tensor, max_norm: float) -> None:
    factor = clip_factor(norm, max_norm)
    for alike in _gradients_by_kind(held):
        wide = torch.promote_types(alike[0].dtype, torch.float32)
        compat.foreach_mul_(alike, factor.to(alike[0].device, wide))


def _gradients_by_kind(held: Iterable[LocalShard]) -> Iterable[list[Tensor]]:
    """Those that are not empty, in lists of one device and dtype."""
    kinds = collections.defaultdict(list)
    for shard in held:
        if (grad := shard.local_grad) is not None and grad.numel():
            kinds[grad.device, grad.dtype].append(grad)
    return kinds.values()


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients as one device would, and returns their norm. Call it on every rank."""
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"clip_grad_norm_ takes the model itself, not a {type(model).__name__}: "
            "the model knows which elements are copies."
        )
    if not max_norm >= 0:
        raise UsageError(f"max_norm={max_norm} must be at least 0.")
    held = local_shards(model)
    device = held[0].parameter.device if held else torch.device("cpu")
    norm = gradient_norm(held, mesh_of(model), device)
    if math.isfinite(max_norm):
        clip_gradients(held, norm, max_norm)
    return norm.float()


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """A copy on the CPU of what `state_dict()` is on one device. Every rank calls and gets it."""
    return gather_state(model, keep=True)


def gather_state(model: nn.Module, *, keep: bool) -> dict[str, Any]:
    """A rank that does not `keep` it only helps the others, and gets nothing."""
    whole = {}
    for held in local_shards(model):
        gathered = gather(held, held.parameter)
        if keep:
            whole[id(held.parameter)] = gathered

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):  # a module's extra state
            return value
        return whole[id(value)] if id(value) in whole else value.detach().to("cpu", copy=True)

    state = model.state_dict(keep_vars=True) if keep else {}
    return {name: copied(value) for name, value in state.items()}


def gather(held: LocalShard, tensor: Tensor) -> Tensor:
    """A CPU copy of the whole of a parameter, or of its gradient."""
    local, layout = tensor.detach(), held.layout
    if _is_cut_by_fsdp(local):
        local = local.full_tensor()
    if layout.mesh.size > 1:
        local = from_local(local, layout.mesh, layout.placements, layout.shape).full()
    return local.to("cpu", copy=True)


def _is_cut_by_fsdp(tensor: Tensor) -> "TypeGuard[DTensor]":
    from torch.distributed.tensor import DTensor

    return isinstance(tensor, DTensor)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.to_local() if _is_cut_by_fsdp(tensor) else tensor


def _after_fsdp(part: Part, parameter: Tensor) -> Part:
    """FSDP2 cuts as `torch.chunk` does: equal lengths, and the last ranks go short."""
    if not _is_cut_by_fsdp(parameter):
        return part
    mesh, axis = parameter.device_mesh, parameter.device_mesh.ndim - 1  # Replicas come first.
    placement: Any = parameter.placements[axis]
    length = math.ceil(parameter.shape[placement.dim] / mesh.size(axis))
    return part.narrow(placement.dim, mesh.get_local_rank(axis) * length, length)
