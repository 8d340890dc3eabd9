"""What the compiled kernels read and allocate, for meta tensors. `reference` gives the meanings."""

import torch
from torch import Tensor


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def _made_from(x: Tensor, other: Tensor | None = None) -> Tensor:
    """By an op, so that whoever counts bytes sees the operands read."""
    out = x.new_empty(x.shape)
    return out.copy_(x) if other is None else torch.mul(x, other, out=out)


def norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return _made_from(x), x.new_empty(len(x), dtype=torch.float32)


def norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    return _made_from(x, grad), weight.new_empty(weight.shape) if needs_weight else None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    return _made_from(x)


def gate(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    return _made_from(gates, ups)


def gate_backward(
    grad: Tensor, gates: Tensor, ups: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    return _made_from(gates, grad), _made_from(ups)


def logit_sums(outputs: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    return torch.sum(outputs, dim=1, dtype=torch.float32).repeat(2, 1)


def logit_gradient_(
    outputs: Tensor, targets: Tensor, lse: Tensor, scale: float, cap: float | None
) -> None:
    outputs.neg_()
