"""`experts_implementation="shardwise"`, for every family that uses transformers' registry."""

from typing import Any

import torch
from torch import Tensor

from shardwise import compat
from shardwise.ops.experts import activation_name, experts
from shardwise.ops.experts.routing import route
from shardwise.ops.gmm import gmm
from shardwise.ops.operands import widen


def register(name: str) -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(name, experts_forward)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation = fused_activation(module)
    if activation is None:
        out = _composed(module, hidden_states, top_k_index, top_k_weights)
    else:
        gate_up, down = module.gate_up_proj, module.down_proj
        if module.is_transposed:
            gate_up, down = gate_up.mT, down.mT
        out = experts(
            hidden_states, top_k_index, top_k_weights, gate_up, down, activation=activation
        )
    return out.to(hidden_states.dtype)


def fused_activation(module: Any) -> str | None:
    """The activation with which the fused kernel computes this module, or None if it cannot."""
    is_plain = module.has_gate and module.is_concatenated and not module.has_bias
    if not is_plain or _has_norm(module) or not compat.has_default_gate(module):
        return None
    return activation_name(module.act_fn)


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _composed(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Gather, gmm, the module's own gate, gmm, combine.

    Rows are only ever permuted. Gathering a token several times would make its gradient a sum by
    atomics, in the tokens' own dtype.
    """
    (tokens, choices), count = ids.shape, module.down_proj.shape[0]
    routing = route(ids, count)
    sizes = routing.bounds.diff()
    rows = x.unsqueeze(1).expand(-1, choices, -1).flatten(0, 1).index_select(0, routing.slots)
    if module.has_gate:
        hidden = _gate(module, _project(module, "gate_up_proj", rows, sizes))
    else:
        hidden = module.act_fn(_project(module, "up_proj", rows, sizes))
    rows = _project(module, "down_proj", hidden, sizes)
    if _has_norm(module):
        row_ids = ids.flatten()[routing.slots].clamp(0, count - 1)
        rows = compat.post_expert_norm(module, rows, row_ids)
    rows = rows.index_select(0, routing.rows.flatten().clamp(min=0)).unflatten(0, (tokens, choices))
    ours = routing.rows >= 0
    return (rows.where(ours[..., None], 0) * widen(weights).where(ours, 0)[..., None]).sum(1)


def _project(module: Any, name: str, rows: Tensor, sizes: Tensor) -> Tensor:
    out = gmm(rows, getattr(module, name), sizes, transpose_rhs=not module.is_transposed)
    if not module.has_bias:
        return out
    # As a product with ones, so that its gradient is summed in fp32 and in a fixed order.
    bias = getattr(module, f"{name}_bias")
    return out + gmm(bias.new_ones(rows.shape[0], 1), bias.unsqueeze(1), sizes)


def _gate(module: Any, gate_up: Tensor) -> Tensor:
    # A module's own gate knows its layout. The default one assumes gate, then up.
    if not module.is_concatenated and compat.has_default_gate(module):
        gate_up = torch.cat([gate_up[:, 0::2], gate_up[:, 1::2]], dim=1)
    return compat.apply_gate(module, gate_up)
