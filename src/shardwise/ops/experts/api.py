"""The public experts layer: everything is checked here, then dispatched."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.errors import UsageError, did_you_mean
from shardwise.ops import backends
from shardwise.ops.experts.activations import ACTIVATIONS
from shardwise.ops.experts.library import experts_op
from shardwise.ops.experts.routing import route
from shardwise.ops.operands import FLOATS, INTEGERS, autocast, check_same, check_shape, check_tensor
from shardwise.ops.quantized.weight import Weight, check_weight, flattened, for_inputs


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Weight,
    down: Weight,
    *,
    activation: str = "silu",
    backend: str | None = None,
) -> Tensor:
    """Send each token through its experts' gated MLPs and add up the weighted results.

    No token is dropped, and nothing is read back from a GPU.

    Args:
        x: [T, H], the tokens.
        expert_ids: [T, K], int32 or int64. An id outside 0..E-1 marks a slot that is not ours:
            it adds nothing to the output or to any gradient.
        expert_weights: [T, K], of any floating dtype.
        gate_up: [E, 2F, H], each expert's gate rows and then its up rows.
        down: [E, H, F]. Either weight may come from `quantize`, and is then frozen.
        activation: "silu", "gelu", "gelu_tanh" or "relu".
        backend: "cpu", "triton", "pallas", "reference", or None for the fastest.
    """
    tensors = (x, expert_ids, expert_weights, gate_up, down)
    if has_torch_function(tensors):
        return handle_torch_function(
            experts, tensors, *tensors, activation=activation, backend=backend
        )
    return lora_experts(*tensors, activation=activation, backend=backend)


def lora_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Weight,
    down: Weight,
    *,
    gate_up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
    scale: float = 1.0,
    activation: str = "silu",
    backend: str | None = None,
    own_slots: int | None = None,
) -> Tensor:
    """`experts` with `scale * B @ A` added to either weight, without building the sum.

    An adapter is (A [E, r, in], B [E, out, r]). It may be kept in a wider dtype than the weights.
    `own_slots` sizes the buffers. It must be at least the number of ids in 0..E-1.
    """
    tensors = (x, expert_ids, expert_weights, gate_up, down)
    adapters = (*(gate_up_lora or ()), *(down_lora or ()))
    if has_torch_function(tensors + adapters):
        return handle_torch_function(
            lora_experts,
            tensors + adapters,
            *tensors,
            gate_up_lora=gate_up_lora,
            down_lora=down_lora,
            scale=scale,
            activation=activation,
            backend=backend,
            own_slots=own_slots,
        )
    backends.check_name(backend)
    _check_activation(activation)
    _check_layer(*tensors)
    x = autocast(x)
    gate_up, down = for_inputs("gate_up", gate_up, x=x), for_inputs("down", down, x=x)
    (gate_up_data, *gate_up_rest), (down_data, *down_rest) = flattened(gate_up), flattened(down)
    first = gate_up_data, *_adapter("gate_up_lora", gate_up_lora, gate_up, x.dtype)
    second = down_data, *_adapter("down_lora", down_lora, down, x.dtype)
    options = scale, activation, backend
    if backends.is_torchax(x):
        from shardwise.ops import torchax

        return torchax.experts((x, expert_ids, expert_weights), (first, second), *options)
    routing = route(expert_ids, gate_up.shape[0], own_slots)
    quantized = *gate_up_rest, *down_rest
    out, _ = experts_op(x, expert_weights, *first, *second, *routing, *options, *quantized)
    return out


def _check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise UsageError(
            f"activation={activation!r} is unknown: use one of {', '.join(ACTIVATIONS)}."
            f"{did_you_mean(str(activation), ACTIVATIONS)}"
        )


def _check_layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Weight, down: Weight) -> None:
    check_tensor("x", x, "T, H", FLOATS)
    check_tensor("expert_ids", ids, "T, K", INTEGERS)
    check_tensor("expert_weights", weights, "T, K", FLOATS)
    check_weight("gate_up", gate_up, "E, 2F, H")
    check_weight("down", down, "E, H, F")
    check_same("device", x=x, expert_ids=ids, expert_weights=weights, gate_up=gate_up, down=down)
    (tokens, width), (count, _, inner) = x.shape, down.shape
    check_shape("expert_ids", ids, (tokens, ids.shape[1]), "one row for each token of x")
    check_shape("expert_weights", weights, tuple(ids.shape), "one weight for each expert id")
    check_shape("down", down, (count, width, inner), "[E, H, F] for x of [T, H]")
    check_shape("gate_up", gate_up, (count, 2 * inner, width), "[E, 2F, H] for down of [E, H, F]")


def _adapter(
    name: str, adapter: tuple[Tensor, Tensor] | None, weight: Weight, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    if adapter is None:
        return None, None
    a, b = adapter
    count, outputs, inputs = weight.shape
    check_tensor(f"{name}'s A", a, "E, r, in", FLOATS)
    check_tensor(f"{name}'s B", b, "E, out, r", FLOATS)
    check_shape(f"{name}'s A", a, (count, a.shape[1], inputs), "[E, r, in]")
    check_shape(f"{name}'s B", b, (count, outputs, a.shape[1]), "[E, out, r]")
    check_same("device", weight=weight, A=a, B=b)
    return a.to(dtype), b.to(dtype)
