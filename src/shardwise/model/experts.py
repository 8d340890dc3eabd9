"""The forward pass of any module in transformers' experts registry, on our kernels."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.layout import Placement, Segment, Shard
from shardwise.model.quantized import held_by, input_segments, matrix, part_names, part_placements
from shardwise.ops.experts import activation_name, lora_experts
from shardwise.ops.experts.routing import TokenCopies, route
from shardwise.ops.gmm import gmm
from shardwise.ops.operands import widen
from shardwise.tensor.comm.collectives import with_adjoint

DOWN_BIAS = "down_proj_bias"


def is_experts(module: nn.Module) -> bool:
    return {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def is_own_experts(module: nn.Module) -> bool:
    """Experts outside the registry, which only the model's own code can run."""
    return type(module).__name__.endswith("Experts") and not is_experts(module)


def matrices(module: Any) -> tuple[str, str]:
    """The names of the two weights. Dimension 0 of each counts the experts."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def factor_names(weight: str) -> tuple[str, str]:
    """LoRA's A [..., r, in] and B [..., out, r], which lie beside the weight."""
    return f"{weight}_lora_a", f"{weight}_lora_b"


@contextlib.contextmanager
def standing_in(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside the block, the module reads these tensors in place of the parameters so named."""
    places = [name.rpartition(".") for name in tensors]
    owners = [(vars(module.get_submodule(path)), attribute) for path, _, attribute in places]
    for (attributes, name), tensor in zip(owners, tensors.values(), strict=True):
        attributes[name] = tensor
    try:
        yield
    finally:
        for attributes, name in owners:
            del attributes[name]


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    own_slots: int | None = None,
) -> Tensor:
    """Ids outside the module's experts add nothing. `own_slots`, if known, counts the others."""
    routed, activation = (hidden_states, top_k_index, top_k_weights), fused_activation(module)
    if activation is None:
        return _composed(module, *routed, own_slots).to(hidden_states.dtype)
    gate_up, down = matrix(module, "gate_up_proj"), matrix(module, "down_proj")
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    out = lora_experts(
        *routed,
        gate_up,
        down,
        gate_up_lora=_factors(module, "gate_up_proj"),
        down_lora=_factors(module, "down_proj"),
        scale=getattr(module, "lora_scale", 1.0),
        activation=activation,
        own_slots=own_slots,
    )
    return out.to(hidden_states.dtype)


def fused_activation(module: Any) -> str | None:
    """The activation with which the fused kernel computes this module, or None if it cannot."""
    is_plain = module.has_gate and module.is_concatenated and not module.has_bias
    if not is_plain or _has_norm(module) or not compat.has_default_gate(module):
        return None
    return activation_name(module.act_fn)


def width_placements(module: Any) -> dict[str, Placement] | None:
    """How to split each expert's width, or None if something in the module needs all of it."""
    (up, down), inner = matrices(module), 1 if module.is_transposed else 2
    known = {up, down, f"{up}_bias", DOWN_BIAS, *factor_names(up), *factor_names(down)}
    known |= {*part_names(up), *part_names(down)}
    if _has_norm(module) or any(name not in known for name, _ in module.named_parameters()):
        return None
    if not _activates_each_column_alone(module):
        return None
    width = input_segments(module, down, module.down_proj.shape[inner])
    segments = width * (1 + module.has_gate)
    if module.has_gate and not module.is_concatenated:
        segments = [Segment(2 * each.size, 2 * each.unit) for each in width]
    placements: dict[str, Placement] = {
        up: Shard(3 - inner, segments=segments),
        f"{up}_bias": Shard(1, segments=segments),
        factor_names(up)[1]: Shard(1, segments=segments),
        down: Shard(inner, segments=width),
        factor_names(down)[0]: Shard(2, segments=width),
    }
    for name, held in held_by(module).items():
        placements |= part_placements(name, 3, held, placements[name])
    return placements


def _activates_each_column_alone(module: Any) -> bool:
    rows = torch.linspace(-2, 3, 24, device="cpu").cos().view(2, 12)
    first_two = [0, 1, 6, 7] if module.has_gate and module.is_concatenated else [0, 1, 2, 3]
    try:
        whole, part = _activate(module, rows), _activate(module, rows[:, first_two])
    except RuntimeError:  # It counts on its own width.
        return False
    return torch.allclose(whole[:, : part.shape[1]], part, atol=1e-6)


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _factors(module: Any, weight: str) -> tuple[Tensor, Tensor] | None:
    a, b = factor_names(weight)
    return (getattr(module, a), getattr(module, b)) if hasattr(module, a) else None


def _composed(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, own_slots: int | None
) -> Tensor:
    """Gather, gmm, the module's own gate, gmm, combine.

    A plain gather that names a token several times would make its gradient a sum by atomics, in the
    tokens' own dtype. So rows are permuted, or where many slots are others', copied and collected.
    """
    (tokens, choices), count = ids.shape, len(matrix(module, "down_proj"))
    (up, down), routing = matrices(module), route(ids, count)
    sizes = routing.bounds.diff()

    def through_experts(rows: Tensor, slots: Tensor) -> Tensor:
        rows = _project(module, down, _activate(module, _project(module, up, rows, sizes)), sizes)
        if not _has_norm(module):
            return rows
        return compat.post_expert_norm(module, rows, ids.flatten()[slots].clamp(0, count - 1))

    if own_slots is not None:
        slots, copies = routing.slots[:own_slots], TokenCopies(routing.tokens[:own_slots], tokens)
        rows = through_experts(with_adjoint(x, copies.spread, copies.collect), slots)
        rows = rows * widen(weights).flatten().index_select(0, slots)[:, None]
        return with_adjoint(rows, copies.collect, copies.spread)
    rows = x.unsqueeze(1).expand(-1, choices, -1).flatten(0, 1).index_select(0, routing.slots)
    rows = through_experts(rows, routing.slots)
    rows = rows.index_select(0, routing.rows.flatten().clamp(min=0)).unflatten(0, (tokens, choices))
    ours = routing.rows >= 0
    return (rows.where(ours[..., None], 0) * widen(weights).where(ours, 0)[..., None]).sum(1)


def _project(module: Any, name: str, rows: Tensor, sizes: Tensor) -> Tensor:
    out = gmm(rows, matrix(module, name), sizes, transpose_rhs=not module.is_transposed)
    if factors := _factors(module, name):
        a, b = (factor.to(rows.dtype) for factor in factors)
        low_rank = gmm(rows, a, sizes, transpose_rhs=True) * module.lora_scale
        out += gmm(low_rank, b, sizes, transpose_rhs=True)
    if not module.has_bias:
        return out
    # As a product with ones, so that its gradient is summed in fp32 and in a fixed order.
    bias = getattr(module, f"{name}_bias")
    return out.add_(gmm(bias.new_ones(rows.shape[0], 1), bias.unsqueeze(1), sizes))


def _activate(module: Any, projected: Tensor) -> Tensor:
    if not module.has_gate:
        return module.act_fn(projected)
    # A module's own gate knows its layout. The default one assumes gate, then up.
    if not module.is_concatenated and compat.has_default_gate(module):
        projected = torch.cat([projected[:, 0::2], projected[:, 1::2]], dim=1)
    return compat.apply_gate(module, projected)
