"""Cross-entropy from hidden states, a chunk of tokens at a time, over a split vocabulary.

Shapes: T tokens, C tokens of a chunk, H hidden size, V rows of the vocabulary on this rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shardwise.layout import Mesh
from shardwise.ops import dense, fused, memory
from shardwise.tensor.comm.transport import Communicator
from shardwise.train.linear import linear

# The most that a chunk's logits take. Each chunk reads and writes the head's whole gradient, which
# on a GPU costs as much as the products of a thousand tokens.
_CPU_BYTES, _GPU_BYTES = 64 << 20, 1 << 30
# cuBLAS is several times slower unless the rows of the logits are whole 16-byte vectors.
_ALIGNMENT = 16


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
    """The most tokens at a time, the same on all these ranks."""
    added_rows: Tensor | None = None
    """The rows of this rank to whose outputs something is added."""


def chunk_size(bytes_a_token: int, *, on_gpu: bool) -> int:
    return max((_GPU_BYTES if on_gpu else _CPU_BYTES) // bytes_a_token, 1)


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    head: Logits,
    added: Tensor | None = None,
    *,
    summed: bool,
) -> Tensor:
    """The same on every rank. The gradient of `hidden` is this rank's term of a sum."""
    operands = [
        x if x is None or torch.is_grad_enabled() else x.detach()
        for x in (hidden, weight, bias, added)
    ]
    return (_Summed if summed else _OfEachToken).apply(targets, head, *operands)


class _Summed(torch.autograd.Function):
    """Takes the gradients while each chunk's logits exist, so backward need not rebuild them."""

    @staticmethod
    def forward(ctx: Any, targets: Tensor, head: Logits, *operands: Any) -> Tensor:
        losses, _, ctx.gradients = _sweep(targets, head, operands, ctx.needs_input_grad[2:])
        ctx.scale, ctx.dtype = head.scale, operands[1].dtype
        return losses.sum(dtype=torch.float64).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        # With no dimension, it would be rounded to 16 bits.
        return None, None, *_scaled(gradients, (grad * ctx.scale).view(1), ctx.dtype)


class _OfEachToken(torch.autograd.Function):
    """A token's weight in the loss is known only in backward, which so makes the logits again."""

    @staticmethod
    def forward(ctx: Any, targets: Tensor, head: Logits, *operands: Any) -> Tensor:
        losses, lse, _ = _sweep(targets, head, operands, [False] * 4)
        ctx.head = head
        ctx.save_for_backward(targets, lse, *operands)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (targets, lse, *operands), wants = ctx.saved_tensors, ctx.needs_input_grad[2:]
        *_, gradients = _sweep(targets, ctx.head, operands, wants, (lse, grad * ctx.head.scale))
        return None, None, *(x if x is None else x.to(operands[1].dtype) for x in gradients)


def _sweep(
    targets: Tensor,
    head: Logits,
    operands: Sequence[Any],
    wants: Sequence[bool],
    known: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Each token's loss and log-sum-exp, and the wanted gradients of the summed losses.

    Those are by the scaled outputs. With each token's log-sum-exp and weight `known`, it leaves out
    the losses, and the sum is weighted.
    """
    hidden_TH, weight_VH, bias, added = operands
    wants_hidden, wants_weight, wants_bias, wants_added = wants
    rows, own_targets = len(weight_VH), targets - head.first_id
    if not weight_VH.is_cpu and (padding := -rows % _ALIGNMENT):
        # The outputs of these rows are zero and stay so, and thus add to no gradient.
        weight_VH = F.pad(weight_VH, (0, 0, 0, padding))
        bias = None if bias is None else F.pad(bias, (0, padding))
    grad_TH = torch.empty_like(hidden_TH) if wants_hidden else None
    grad_V = hidden_TH.new_zeros(rows, dtype=torch.float32) if wants_bias else None
    grad_added = torch.empty_like(added) if wants_added else None
    grad_VH, losses = None, hidden_TH.new_empty(len(targets), dtype=torch.float32)
    lse = known[0] if known else torch.empty_like(losses)

    def weighted(x: Tensor) -> Tensor:
        return (x * known[1][chunk, None]).to(x.dtype) if known else x

    for chunk in _even_chunks(len(hidden_TH), head.chunk):
        padded = linear(hidden_TH[chunk], weight_VH, bias)
        outputs_CV = padded[:, :rows]
        if head.added_rows is not None:
            outputs_CV.index_add_(1, head.added_rows, added[chunk])
        if not known:
            lse[chunk], losses[chunk] = _losses(outputs_CV, own_targets[chunk], head)
        if any(wants) and outputs_CV.numel():
            into_gradient = fused.kernels_for(outputs_CV).logit_gradient_
            into_gradient(outputs_CV, own_targets[chunk], lse[chunk], head.scale, head.cap)
        if grad_added is not None:
            grad_added[chunk] = weighted(outputs_CV[:, head.added_rows])
        if grad_V is not None:
            grad_V += weighted(outputs_CV).sum(dim=0, dtype=torch.float32)
        if grad_TH is not None:
            grad_TH[chunk] = weighted(linear(padded, weight_VH.T))
        if wants_weight:
            grad_VH = _add_product(grad_VH, padded.T, weighted(hidden_TH[chunk]))
        del padded, outputs_CV  # before the next chunk's are made
    if wants_weight:
        grad_VH = torch.zeros_like(weight_VH) if grad_VH is None else grad_VH
        grad_VH = grad_VH if len(grad_VH) == rows else grad_VH[:rows]
    return losses, lse, [grad_TH, grad_VH, grad_V, grad_added]


def _scaled(gradients: Sequence[Tensor | None], scale: Tensor, dtype: torch.dtype) -> list[Any]:
    def scaled(x: Tensor) -> Tensor:
        return torch.mul(x, scale, out=x if x.dtype == dtype else memory.empty_like(x, dtype))

    return [None if x is None else scaled(x) for x in gradients]


def _even_chunks(tokens: int, most: int) -> list[slice]:
    size = math.ceil(tokens / math.ceil(tokens / most)) if tokens else 1
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _losses(outputs_CV: Tensor, targets: Tensor, head: Logits) -> tuple[Tensor, Tensor]:
    """Each token's log-sum-exp over the whole vocabulary, and its loss."""
    if outputs_CV.numel():
        sums = fused.kernels_for(outputs_CV).logit_sums(outputs_CV, targets, head.scale, head.cap)
    else:
        sums = targets.new_zeros(2, len(targets), dtype=torch.float32)
        sums[0] = -torch.inf
    lse, chosen = sums
    if head.mesh.size > 1:
        comm = Communicator.along(head.mesh, head.mesh.names, "cross_entropy")
        by_rank = torch.stack(comm.all_gather(sums, [sums.shape] * comm.size))
        lse, chosen = by_rank[:, 0].logsumexp(0), by_rank[:, 1].sum(0)
    return lse, lse - chosen


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b` in fp32, in the memory of `total` if there is one."""
    if a.numel() and dense.is_faster(a.device, a.dtype):
        out = memory.empty((len(a), b.shape[1]), torch.float32) if total is None else total
        dense.multiply(dense.Product(out, a, b, total))
        return out
    if a.dtype == torch.float32 and total is not None:
        return total.addmm_(a, b)
    if a.dtype == torch.float32 or a.is_cpu:
        product = linear(a, b.T)
        return product.float() if total is None else total.add_(product)
    if total is None:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
