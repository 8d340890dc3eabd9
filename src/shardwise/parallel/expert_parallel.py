"""Expert parallelism: an experts module, run on the experts that this rank holds."""

import math
import operator
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate, Shard
from shardwise.model.experts import DOWN_BIAS, experts_forward, standing_in, width_placements
from shardwise.model.quantized import drop_padding, part_names
from shardwise.parallel.token_dispatch import Dispatch, count_slots
from shardwise.tensor.api import from_local, reshard, shard_tensor
from shardwise.tensor.comm.collectives import fan_out, with_adjoint
from shardwise.tensor.comm.groups import current_rank
from shardwise.tensor.sharded import ShardedTensor, layout_of


def expert_mesh(mesh: Mesh, ep: int, etp: int | None = None, *, splits_width: bool = True) -> Mesh:
    """The ranks of a (dp, tp) or (dp, cp, tp) mesh as experts see them: (expert_dp, ep, etp)."""
    tp = mesh.degree("tp")
    if not splits_width and etp not in (None, 1):
        raise UsageError(
            f"etp={etp} splits each expert's width, but this model's experts have a norm or a gate "
            "that needs all of it. Leave it out."
        )
    etp = etp or (tp // math.gcd(tp, ep) if splits_width else 1)
    if mesh.size % (ep * etp):
        axes = [axis for axis in mesh.names if axis != "cp" or mesh.degree(axis) > 1]
        least = ep * etp // math.gcd(ep * etp, mesh.size // mesh.degree("dp"))
        raise UsageError(
            f"ep x etp = {ep} x {etp} must divide {' x '.join(axes)} = "
            f"{' x '.join(str(mesh.degree(axis)) for axis in axes)}, the ranks that share the "
            f"experts. Use a dp that is a multiple of {least}, or another ep."
        )
    sizes = {"expert_dp": mesh.size // (ep * etp), "ep": ep, "etp": etp}
    return Mesh(device=mesh.device, ranks=mesh.ranks, **sizes)


def shard_experts(
    module: nn.Module, *, group: Mesh, tensor_mesh: Mesh, gradient_scale: float
) -> dict[str, Layout]:
    """Cuts the module's parameters over `group`, an (ep, etp) mesh, and replaces its forward."""
    layouts, widths = {}, width_placements(module) or {}
    count = len(operator.attrgetter("down_proj")(module))
    for name, parameter in list(module.named_parameters()):
        by_expert = Shard(0) if parameter.ndim > 1 and len(parameter) == count else Replicate()
        layout = Layout(parameter.shape, group, [by_expert, widths.get(name, Replicate())])
        if group.size > 1:
            local = shard_tensor(parameter.detach(), group, layout.placements).local()
            path, _, attribute = name.rpartition(".")
            own = nn.Parameter(local.clone(), parameter.requires_grad)
            module.get_submodule(path).register_parameter(attribute, own)
        layouts[name] = layout
    module.forward = _Region(module, layouts, tensor_mesh, gradient_scale)
    return layouts


class _Region:
    def __init__(
        self,
        module: nn.Module,
        layouts: Mapping[str, Layout],
        tensor_mesh: Mesh,
        gradient_scale: float,
    ) -> None:
        layout = layouts.get("down_proj") or layouts[part_names("down_proj")[0]]
        self._module = module
        self._group, self._experts = layout.mesh, layout.shape[0]
        self._tensor_mesh = tensor_mesh
        self._gradient_scale = gradient_scale
        self._copied = {
            name: [axis for axis, each in enumerate(its.placements) if each == Replicate()]
            for name, its in layouts.items()
            if Replicate() in its.placements and module.get_parameter(name).is_floating_point()
        }
        """The mesh axes along which a parameter has copies, whose gradients must be summed."""
        rank = current_rank(self._group, meta=next(module.parameters()).is_meta)
        held = layout.part(rank)
        self._is_first = self._group.coordinate(rank)[self._group.axis("etp")] == 0
        if not self._is_first:
            drop_padding(module, "down_proj")
        self._held = held.spans[0][0] if held.spans[0] else range(0)

    def __call__(self, hidden: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        if self._tensor_mesh.size == 1:
            return self._on_own_tokens(hidden, expert_ids, expert_weights)
        mesh, layout = self._tensor_mesh, layout_of(hidden)
        is_split = layout is not None and layout.axes_of(0)
        entering = layout.placements if layout and is_split else (Replicate(),)
        if self._group.ranks == mesh.ranks:
            # These ranks see the same tokens anyway: none need travel, and the results add up.
            x, ids, weights = (
                _local(each, mesh, Replicate(), Partial())
                for each in (hidden, expert_ids, expert_weights)
            )
            # Worth a read by the host: without the count, buffers are ep times too large.
            slots = count_slots(ids, self._held) if self._group.degree("ep") > 1 else None
            partial = self._on_held_experts(x, ids, weights, slots=slots)
            out = from_local(partial, mesh, [Partial()], hidden.shape)
        else:
            split = entering[0] if is_split else Shard(0)
            operands = (_local(x, mesh, split, split) for x in (hidden, expert_ids, expert_weights))
            out = from_local(self._on_own_tokens(*operands), mesh, [split], hidden.shape)
        return reshard(out, entering)

    def _on_own_tokens(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._on_held_experts(hidden, ids, weights, slots=None)
        dispatch = Dispatch(ids, self._experts, self._group)
        arrived = dispatch.send(hidden, ids, weights)
        return dispatch.combine(self._on_held_experts(*arrived, slots=dispatch.slots))

    def _on_held_experts(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, *, slots: int | None
    ) -> Tensor:
        copies = {
            name: fan_out(
                operator.attrgetter(name)(self._module), self._group, axes, cause="experts"
            )
            for name, axes in self._copied.items()
        }
        if DOWN_BIAS in copies and not self._is_first:
            copies[DOWN_BIAS] = copies[DOWN_BIAS] * 0  # The ranks' results are summed.
        # Between the two scalings lie only the experts' parameters, so only theirs are averaged.
        hidden, weights = (_scale_gradient(x, 1 / self._gradient_scale) for x in (hidden, weights))
        own_ids = ids - self._held.start
        with standing_in(self._module, copies):
            out = experts_forward(self._module, hidden, own_ids, weights, own_slots=slots)
        return _scale_gradient(out, self._gradient_scale)


def _local(x: Tensor, mesh: Mesh, placement: Placement, gradient: Placement) -> Tensor:
    sharded = x if isinstance(x, ShardedTensor) else from_local(x, mesh, [Replicate()], x.shape)
    return sharded.local([placement], grad_placements=[gradient])


def _scale_gradient(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else with_adjoint(x, torch.detach, lambda grad: grad * scale)
