"""The fused passes in plain PyTorch, for any device. Every back end has these functions.

Shapes: N rows of width W; B x S tokens, A heads of size D, of which R are rotated; V logits.

Operands are not empty and have a unit last stride, but any others. Arithmetic is at least fp32,
and is rounded once. Results are fresh and contiguous, in the first operand's dtype.
"""

import torch
from torch import Tensor

from shardwise.ops.experts.activations import ACTIVATIONS
from shardwise.ops.operands import widen


def norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """`x / rms(x) * (weight + offset)` for [N, W], and each row's `1 / rms(x)` in fp32.

    `weight` [W] has the dtype of `x`.
    """
    inverse_N = (widen(x).square().mean(1) + eps).rsqrt()
    return _fresh(x * inverse_N[:, None] * (widen(weight) + offset), x), inverse_N


def norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and, if needed, of `weight`."""
    unit, scaled = x * inverse[:, None], grad * (widen(weight) + offset)
    grad_x = (scaled - unit * (scaled * unit).mean(1, keepdim=True)) * inverse[:, None]
    return _fresh(grad_x, x), _fresh((grad * unit).sum(0), x) if needs_weight else None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    """`x * cos + (-x2, x1) * sin` on the halves x1, x2 of each head's first R elements.

    `x` is [B, S, A, D]. `cos` and `sin` are [B, S, R] in its dtype, and their halves may differ.
    `transposed` gives the gradient of `x` from that of the result.
    """
    rotated = cos.shape[2]
    first, second = widen(x[..., :rotated]).chunk(2, 3)
    (cos_1, cos_2), (sin_1, sin_2) = (table[:, :, None].chunk(2, 3) for table in (cos, sin))
    if transposed:
        sin_1, sin_2 = -sin_2, -sin_1
    halves = first * cos_1 - second * sin_1, second * cos_2 + first * sin_2
    return _fresh(torch.cat([*halves, x[..., rotated:]], 3), x)


def gate(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    """`activation(gates) * ups` for [N, W]."""
    return _fresh(ACTIVATIONS[activation].function(widen(gates)) * ups, gates)


def gate_backward(
    grad: Tensor, gates: Tensor, ups: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The gradients of `gates` and `ups`."""
    (function, backward), wide = ACTIVATIONS[activation], widen(gates)
    return _fresh(backward(widen(grad) * ups, wide), gates), _fresh(function(wide) * grad, gates)


def logit_sums(outputs: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    """[2, N] in fp32: each row's log of the sum of exponentials, and its target's logit.

    The logits are `outputs` [N, V] times `scale`, and then `cap * tanh(that / cap)`. `targets` [N]
    is int64 and contiguous. One outside 0..V-1 is another rank's, and its logit counts as 0.
    """
    logits = _logits(outputs, scale, cap)
    columns, is_here = _own(targets, outputs)
    return torch.stack([logits.logsumexp(1), logits.gather(1, columns).where(is_here, 0)[:, 0]])


def logit_gradient_(
    outputs: Tensor, targets: Tensor, lse: Tensor, scale: float, cap: float | None
) -> None:
    """Overwrites `outputs` with the gradient of `lse - target's logit` by the scaled outputs.

    `lse` [N] is contiguous, and is over the whole vocabulary.
    """
    logits = _logits(outputs, scale, cap)
    columns, is_here = _own(targets, outputs)
    slope = None if cap is None else (logits / cap).square_().neg_().add_(1)
    grad = logits.sub_(lse[:, None]).exp_().scatter_add_(1, columns, -is_here.to(logits.dtype))
    outputs.copy_(grad if slope is None else grad.mul_(slope))


def _logits(outputs: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = widen(outputs) * scale
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def _own(targets: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    is_here = ((targets >= 0) & (targets < outputs.shape[1]))[:, None]
    return targets[:, None] * is_here, is_here


def _fresh(result: Tensor, like: Tensor) -> Tensor:
    return result.to(like.dtype).contiguous()
