"""Softmax in plain PyTorch. Every back end has these two functions, with these meanings.

Shapes: B batch, H heads, Q queries, K keys. None is zero. Inputs have any strides, zero included,
and outputs are fresh and contiguous. Query i sees the keys `i + first` to `i + last`, inclusive,
where `-Q <= first <= last <= K`. Numbers kept per row are fp32 (fp64 for fp64 scores).
"""

import torch
from torch import Tensor

from shardwise.ops.operands import widen


def forward(
    x: Tensor, mask: Tensor | None, sink: Tensor | None, scale: float, first: int, last: int
) -> tuple[Tensor, Tensor | None]:
    """The weights [B,H,Q,K] and, given `sink` [H], the sink's weight in each row [B,H,Q].

    `mask` is expanded to the shape of `x`. It is uint8, hiding where it is not zero, or floating,
    added to the scores and hiding where it is -inf. What `x` holds in a hidden place has no effect.
    A hidden key and a score of -inf get exactly zero, even in a row that NaN or +inf has spoilt.
    """
    scores = widen(x) * scale
    if mask is not None and mask.is_floating_point():
        scores = (scores + mask).masked_fill(mask.isneginf(), -torch.inf)
    elif mask is not None:
        scores = scores.masked_fill(mask != 0, -torch.inf)
    queries, keys = x.shape[-2:]
    if first > 1 - queries or last < keys - 1:
        everything = torch.ones(queries, keys, dtype=torch.bool, device=x.device)
        scores = scores.masked_fill(~everything.triu(first).tril(last), -torch.inf)
    if sink is not None:
        scores = torch.cat([scores, sink[:, None, None].expand(*x.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1).masked_fill(scores.isneginf(), 0)
    out = weights[..., :keys].to(x.dtype).contiguous()
    if sink is None:
        return out, None
    # Copies, or a slice that happens to be contiguous would share storage with the other.
    return out.clone(), weights[..., keys].clone(memory_format=torch.contiguous_format)


def backward(
    grad: Tensor, out: Tensor, scale: float, first: int, last: int
) -> tuple[Tensor, Tensor]:
    """The gradient of `x` [B,H,Q,K], and the dot product of `grad` and `out` in each row [B,H,Q].

    Where a weight is zero, `grad` has no effect and the result is zero: a loss such as the entropy
    sends an infinite gradient there. So `first` and `last` only say what need not be read.
    """
    weights = widen(out)
    unused = weights == 0
    grad = grad.to(weights.dtype).masked_fill(unused, 0)
    row_dot = (grad * weights).sum(-1)
    grad_x = ((grad - row_dot[..., None]) * weights * scale).masked_fill(unused, 0)
    return grad_x.to(out.dtype).contiguous(), row_dot.contiguous()
