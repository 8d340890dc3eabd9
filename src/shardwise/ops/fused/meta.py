"""What the compiled kernels allocate, for meta tensors. `reference` gives the meanings."""

import torch
from torch import Tensor


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(len(x), dtype=torch.float32)


def norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape) if needs_weight else None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(x.shape)


def gate(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    return gates.new_empty(gates.shape)


def gate_backward(
    grad: Tensor, gates: Tensor, ups: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    return gates.new_empty(gates.shape), gates.new_empty(gates.shape)


def logit_sums(outputs: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    return outputs.new_empty(2, len(outputs), dtype=torch.float32)


def logit_gradient_(
    outputs: Tensor, targets: Tensor, lse: Tensor, scale: float, cap: float | None
) -> None:
    """It works in place."""
