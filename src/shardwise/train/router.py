"""What training adds around a router: padding kept out, the balance loss, and the load.

Shapes: B rows, S tokens a row, T = B * S, E experts, K experts a token.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise.tensor.api import from_local
from shardwise.tensor.sharded import ShardedTensor
from shardwise.train.micro_batch import MicroBatch

_NO_EXPERT = -1


class RouterHook:
    """A forward hook. The layer's forward sets `micro_batch`, in recomputation too."""

    def __init__(self, layer: int, experts: int, loss_weight: float) -> None:
        self._layer, self._experts, self._loss_weight = layer, experts, loss_weight
        self.micro_batch: MicroBatch | None = None

    def __call__(self, _router: nn.Module, _inputs: Any, outputs: tuple[Tensor, ...]) -> Any:
        batch = self.micro_batch
        assert batch is not None
        ids, logits, weights = self._sort(outputs)
        loss, counts = balance_loss(_whole(logits), _whole(ids), batch.real)
        batch.balance_losses[self._layer] = loss.detach()
        batch.expert_loads[self._layer] = counts

        changed = {}
        if batch.has_padding:
            changed[id(ids)] = ids.masked_fill(~batch.real.view(-1, 1), _NO_EXPERT)
        if self._loss_weight and loss.requires_grad:
            changed[id(weights)] = _carrying(weights, loss * self._loss_weight)
        return tuple(changed.get(id(output), output) for output in outputs)

    def _sort(self, outputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, logits and weights. Their order differs between families and versions."""
        (ids,) = (x for x in outputs if not x.is_floating_point())
        floats = (x for x in outputs if x.is_floating_point())
        logits, weights = sorted(floats, key=lambda x: x.shape[-1] != self._experts)
        return ids, logits, weights


def balance_loss(logits_TE: Tensor, ids_TK: Tensor, real_BS: Tensor) -> tuple[Tensor, Tensor]:
    """The Switch Transformer loss of each row's real tokens, summed; and each expert's tokens."""
    rows, experts = len(real_BS), logits_TE.shape[1]
    probabilities_BSE = logits_TE.float().softmax(dim=1).view(rows, -1, experts)
    mass_BE = (probabilities_BSE * real_BS[:, :, None]).sum(dim=1)
    counted = real_BS.long().repeat_interleave(ids_TK.shape[1], dim=1)
    counts_BE = counted.new_zeros(rows, experts).scatter_add_(1, ids_TK.reshape(rows, -1), counted)
    tokens_B = real_BS.sum(dim=1).clamp(min=1)
    return experts * ((counts_BE * mass_BE).sum(dim=1) / tokens_B**2).sum(), counts_BE.sum(dim=0)


def _whole(x: Tensor) -> Tensor:
    return x.full() if isinstance(x, ShardedTensor) else x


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
