"""Expert parallelism: an experts module's own forward, run on the experts that this rank holds."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate, Shard
from shardwise.parallel.token_dispatch import Dispatch
from shardwise.tensor.api import from_local, reshard, shard_tensor
from shardwise.tensor.comm.collectives import fan_out, with_adjoint
from shardwise.tensor.comm.groups import current_rank
from shardwise.tensor.sharded import ShardedTensor, layout_of


def expert_mesh(mesh: Mesh, ep: int, etp: int | None = None) -> Mesh:
    """The ranks of a (dp, tp) mesh as the experts see them: (expert_dp, ep, etp)."""
    dp, tp = mesh.shape
    etp = tp // math.gcd(tp, ep) if etp is None else etp
    if mesh.size % (ep * etp):
        raise UsageError(
            f"ep x etp = {ep} x {etp} must divide dp x tp = {dp} x {tp}, the ranks that share the "
            f"experts. Use a dp that is a multiple of {ep * etp // math.gcd(ep * etp, tp)}, "
            "or another ep."
        )
    sizes = {"expert_dp": mesh.size // (ep * etp), "ep": ep, "etp": etp}
    return Mesh(device=mesh.device, ranks=mesh.ranks, **sizes)


def shard_experts(
    module: nn.Module,
    compute: Callable[..., Tensor],
    widths: Mapping[str, Placement],
    *,
    group: Mesh,
    tensor_mesh: Mesh,
    gradient_scale: float,
) -> dict[str, Layout]:
    """Cuts the module's parameters over `group`, an (ep, etp) mesh, and replaces its forward.

    `compute(hidden, ids, weights)` is the layer on local tensors, and ignores ids outside its
    experts. Parameters that `widths` leaves whole are also passed to it, by name, and it must use
    those in place of the module's: they sum their gradients over etp.
    """
    layouts = {}
    for name, parameter in list(module.named_parameters(recurse=False)):
        layout = Layout(parameter.shape, group, [Shard(0), widths.get(name, Replicate())])
        if group.size > 1:
            local = shard_tensor(parameter.detach(), group, layout.placements).local()
            module.register_parameter(name, nn.Parameter(local.clone(), parameter.requires_grad))
        layouts[name] = layout
    module.forward = _Region(module, compute, layouts, tensor_mesh, gradient_scale)
    return layouts


class _Region:
    def __init__(
        self,
        module: nn.Module,
        compute: Callable[..., Tensor],
        layouts: Mapping[str, Layout],
        tensor_mesh: Mesh,
        gradient_scale: float,
    ) -> None:
        layout = next(iter(layouts.values()))
        self._module, self._compute = module, compute
        self._group, self._experts = layout.mesh, layout.shape[0]
        self._tensor_mesh = tensor_mesh
        self._gradient_scale = gradient_scale
        self._whole = [name for name, its in layouts.items() if its.placements[1] == Replicate()]
        held = layout.part(current_rank(self._group, meta=next(module.parameters()).is_meta))
        self._first_id = held.spans[0][0].start if held.spans[0] else 0

    def __call__(self, hidden: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        if self._tensor_mesh.size == 1:
            return self._on_own_tokens(hidden, expert_ids, expert_weights)
        mesh, layout = self._tensor_mesh, layout_of(hidden)
        is_split = layout is not None and layout.axes_of(0)
        entering = layout.placements if layout and is_split else (Replicate(),)
        if self._group.ranks == mesh.ranks:
            # These ranks see the same tokens anyway: none need travel, and the results add up.
            operands = (
                _local(x, mesh, Replicate(), Partial())
                for x in (hidden, expert_ids, expert_weights)
            )
            out = from_local(self._on_held_experts(*operands), mesh, [Partial()], hidden.shape)
        else:
            split = entering[0] if is_split else Shard(0)
            operands = (_local(x, mesh, split, split) for x in (hidden, expert_ids, expert_weights))
            out = from_local(self._on_own_tokens(*operands), mesh, [split], hidden.shape)
        return reshard(out, entering)

    def _on_own_tokens(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._on_held_experts(hidden, ids, weights)
        dispatch = Dispatch(ids, self._experts, self._group)
        return dispatch.combine(self._on_held_experts(*map(dispatch.send, (hidden, ids, weights))))

    def _on_held_experts(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        whole = {
            name: fan_out(getattr(self._module, name), self._group, "etp", cause="experts")
            for name in self._whole
        }
        # Between the two scalings lie only the experts' parameters, so only theirs are averaged.
        hidden, weights = (_scale_gradient(x, 1 / self._gradient_scale) for x in (hidden, weights))
        out = self._compute(hidden, ids - self._first_id, weights, **whole)
        return _scale_gradient(out, self._gradient_scale)


def _local(x: Tensor, mesh: Mesh, placement: Placement, gradient: Placement) -> Tensor:
    sharded = x if isinstance(x, ShardedTensor) else from_local(x, mesh, [Replicate()], x.shape)
    return sharded.local([placement], grad_placements=[gradient])


def _scale_gradient(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else with_adjoint(x, torch.detach, lambda grad: grad * scale)
