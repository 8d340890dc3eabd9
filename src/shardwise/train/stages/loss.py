"""Cross-entropy from hidden states, a chunk of tokens at a time, over a split vocabulary.

Shapes: T tokens, C tokens of a chunk, H hidden size, V rows of the vocabulary on this rank.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.layout import Mesh
from shardwise.tensor.comm.transport import Communicator
from shardwise.train.linear import linear

_MOST_TOKENS = 1024


@dataclass(frozen=True)
class Logits:
    """How the head's output becomes logits, and where this rank's lie."""

    mesh: Mesh
    """The ranks that split the vocabulary."""
    first_id: int
    """The id of this rank's first row."""
    scale: float
    cap: float | None
    """A soft cap, which comes after the scale."""
    chunk: int
    added_rows: Tensor | None = None
    """The rows of this rank to whose outputs something is added."""


def chunk_size(seq_len: int) -> int:
    return min(max(seq_len // 4, 1), _MOST_TOKENS)


def summed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    head: Logits,
    added: Tensor | None = None,
) -> Tensor:
    """The same on every rank. The gradient of `hidden` is this rank's term of a sum."""
    operands = [
        x if x is None or torch.is_grad_enabled() else x.detach()
        for x in (hidden, weight, bias, added)
    ]
    return _CrossEntropy.apply(*operands, targets, head)


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradients while each chunk's logits exist, so backward need not rebuild them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_TH: Tensor,
        weight_VH: Tensor,
        bias: Any,
        added: Any,
        targets: Tensor,
        head: Logits,
    ) -> Any:
        wants_hidden, wants_weight, wants_bias, wants_added = ctx.needs_input_grad[:4]
        grad_TH = torch.empty_like(hidden_TH) if wants_hidden else None
        grad_VH = torch.zeros_like(weight_VH, dtype=torch.float32) if wants_weight else None
        grad_V = torch.zeros_like(bias, dtype=torch.float32) if wants_bias else None
        grad_added = torch.empty_like(added) if wants_added else None
        total = hidden_TH.new_zeros((), dtype=torch.float64)
        for start in range(0, len(hidden_TH), head.chunk):
            chunk = slice(start, start + head.chunk)
            logits_CV = linear(hidden_TH[chunk], weight_VH, bias).float()
            if head.added_rows is not None:
                logits_CV.index_add_(1, head.added_rows, added[chunk].float())
            losses, grad_CV = _capped(logits_CV, targets[chunk], head)
            if grad_added is not None:
                grad_added[chunk] = grad_CV[:, head.added_rows]
            total += losses.sum(dtype=torch.float64)
            if grad_V is not None:
                grad_V += grad_CV.sum(dim=0)
            grad_CV = grad_CV.to(hidden_TH.dtype)
            if grad_TH is not None:
                grad_TH[chunk] = linear(grad_CV, weight_VH.T)
            if grad_VH is not None and hidden_TH.dtype == torch.float32:
                grad_VH.addmm_(grad_CV.T, hidden_TH[chunk])
            elif grad_VH is not None:
                grad_VH += linear(grad_CV.T, hidden_TH[chunk].T)
        ctx.gradients, ctx.scale, ctx.dtype = (
            [grad_TH, grad_VH, grad_V, grad_added],
            head.scale,
            weight_VH.dtype,
        )
        return total.float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scale = grad * ctx.scale
        return (*(g if g is None else g.mul_(scale).to(ctx.dtype) for g in gradients), None, None)


def _capped(outputs_CV: Tensor, targets: Tensor, head: Logits) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient by the head's scaled outputs."""
    if head.cap is None:
        scaled = outputs_CV if head.scale == 1 else outputs_CV.mul_(head.scale)
        return _losses_and_gradient(scaled, targets, head)
    tanh = outputs_CV.mul_(head.scale / head.cap).tanh_()
    losses, grad_CV = _losses_and_gradient(tanh * head.cap, targets, head)
    return losses, grad_CV.mul_(tanh.square_().neg_().add_(1))


def _losses_and_gradient(logits_CV: Tensor, targets: Tensor, head: Logits) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient by the logits, in the logits' own memory."""
    comm = Communicator.along(head.mesh, head.mesh.names, "cross_entropy")
    if logits_CV.shape[1] == 0:
        comm.all_reduce(logits_CV.new_full(targets.shape, -torch.inf), "max")
        mass, chosen = comm.all_reduce(logits_CV.new_zeros(2, len(targets)))
        return mass.log() - chosen, logits_CV
    logits_CV -= comm.all_reduce(logits_CV.amax(dim=1), "max")[:, None]
    local_ids = (targets - head.first_id)[:, None]
    is_here = (local_ids >= 0) & (local_ids < logits_CV.shape[1])
    local_ids = local_ids * is_here
    chosen = logits_CV.gather(1, local_ids).masked_fill(~is_here, 0)[:, 0]
    mass, chosen = comm.all_reduce(torch.stack([logits_CV.exp_().sum(dim=1), chosen]))
    logits_CV /= mass[:, None]
    return mass.log() - chosen, logits_CV.scatter_add_(1, local_ids, -is_here.float())
