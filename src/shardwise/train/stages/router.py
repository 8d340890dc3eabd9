"""What training adds around a router: padding kept out, the balance loss, and the load.

Shapes: B rows, S tokens a row, T = B * S, E experts, K experts a token.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from shardwise import compat
from shardwise.model import documents
from shardwise.model.survey import Router
from shardwise.tensor.api import from_local
from shardwise.tensor.sharded import ShardedTensor, whole
from shardwise.train.stages.micro_batch import MicroBatch

_NO_EXPERT = -1


class RouterHook:
    """Hooks for an experts module and for its router, if it has one that gives logits."""

    def __init__(self, layer: int, experts: int, router: Router | None, loss_weight: float) -> None:
        self._layer, self._experts, self._router = layer, experts, router
        self._loss_weight = loss_weight
        self._logits: Tensor | None = None

    def after_router(self, _router: nn.Module, _inputs: Any, outputs: Any) -> None:
        assert self._router
        self._logits = outputs if self._router.output is None else outputs[self._router.output]

    def before_experts(self, _experts: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        batch, (hidden, ids, weights) = documents.current.get(), inputs
        assert isinstance(batch, MicroBatch)
        logits, self._logits = self._logits, None
        counts_BE = _counts(whole(ids), batch.real, self._experts)
        loss = counts_BE.new_zeros((), dtype=torch.float32)
        if self._router and logits is not None:
            scores = whole(logits).float().view(*batch.real.shape, -1)
            scores = (
                scores.softmax(2) if self._router.is_softmax else normalize(scores.sigmoid(), 1, 2)
            )
            loss = _balance_loss(scores, counts_BE, batch)
        # A looped layer runs several times. What is recomputed has been counted.
        if not compat.in_backward():
            losses, loads = batch.balance_losses, batch.expert_loads
            losses[self._layer] = loss.detach() + losses.get(self._layer, 0)
            loads[self._layer] = counts_BE.sum(dim=0) + loads.get(self._layer, 0)
        if batch.has_padding:
            ids = ids.masked_fill(~batch.real.view(-1, 1), _NO_EXPERT)
        if self._loss_weight and loss.requires_grad:
            weights = _carrying(weights, loss * self._loss_weight)
        return hidden, ids, weights


def _counts(ids_TK: Tensor, real_BS: Tensor, experts: int) -> Tensor:
    """The real tokens that each row sends to each expert. Ids past the last one choose none."""
    rows, counted = len(real_BS), real_BS.long().repeat_interleave(ids_TK.shape[1], dim=1)
    ids = ids_TK.reshape(rows, -1).long().clamp(max=experts)
    return counted.new_zeros(rows, experts + 1).scatter_add_(1, ids, counted)[:, :experts]


def _balance_loss(probabilities_BSE: Tensor, counts_BE: Tensor, batch: MicroBatch) -> Tensor:
    """The Switch Transformer loss of each row's real tokens, summed.

    It is linear in the probabilities, so with whole rows' counts the shards' losses add up to it.
    """
    mass_BE = (probabilities_BSE * batch.real[:, :, None]).sum(dim=1)
    tokens_B = batch.real.sum(dim=1)
    if batch.shard.count > 1:
        both = batch.shard.sum(torch.cat([counts_BE, tokens_B[:, None]], 1), "router counts")
        counts_BE, tokens_B = both[:, :-1], both[:, -1]
    tokens_B = tokens_B.clamp(min=1)
    return counts_BE.shape[1] * ((counts_BE * mass_BE).sum(dim=1) / tokens_B**2).sum()


def _carrying(x: Tensor, loss: Tensor) -> Tensor:
    if not isinstance(x, ShardedTensor):
        return _CarryLoss.apply(x, loss)
    local = _CarryLoss.apply(x.local(), loss)
    return from_local(local, x.mesh, x.placements, x.shape)


class _CarryLoss(torch.autograd.Function):
    """Forward: `x`. Backward: also that of `loss`, as if it had been added to the final one.

    So the loss of an early stage needs no path through the pipeline.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
