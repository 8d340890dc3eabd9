"""The rows that pass through a stage together."""

import itertools
import math
from collections.abc import Callable

import torch
from torch.nn.functional import pad

from shardwise.data import NO_LOSS, Batch
from shardwise.model.documents import WHOLE_ROWS, Documents, SequenceShard
from shardwise.ops.operands import upload

# Lengths are rounded up to this, so that few shapes need plans and kernels.
_LENGTH_STEP = 32


def trimmed(batch: Batch) -> Batch:
    """Without the columns that hold only padding."""
    steps = max(math.ceil(int(batch.real.sum(dim=1).max()) / _LENGTH_STEP), 1)
    return Batch(*(x[:, : steps * _LENGTH_STEP].contiguous() for x in batch))


def _padded(batch: Batch, multiple: int) -> Batch:
    missing = -batch.real.shape[1] % multiple
    fillers = zip(batch, (0, NO_LOSS, 0, False), strict=True)
    return Batch(*(pad(x, (0, missing), value=value) for x, value in fillers)) if missing else batch


def unpaired(batch: Batch) -> Batch:
    """Each row of a pair as two rows of half its length, with one document in each."""
    half = batch.real.shape[1] // 2
    second = ((batch.position_ids == 0) & batch.real).cumsum(1) == 2
    lengths = torch.stack([(batch.real & side).sum(1) for side in (~second, second)], 1)
    places = (lengths.cumsum(1) - lengths)[:, :, None] + torch.arange(half)
    real = (torch.arange(half) < lengths[:, :, None]).flatten(0, 1)
    ids, labels = (x.gather(1, places.flatten(1)).view(-1, half) for x in batch[:2])
    positions = torch.arange(half) - lengths.view(-1, 1) * ~real
    return Batch(ids * real, labels.where(real, NO_LOSS), positions, real)


SummedLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Of the trained tokens' log-probabilities and their ids."""


class MicroBatch(Documents):
    """Inputs on the device, with all that depends on their values worked out on the host."""

    def __init__(
        self,
        batch: Batch,
        device: torch.device,
        objective: SummedLoss | None = None,
        shard: SequenceShard = WHOLE_ROWS,
    ) -> None:
        batch = _padded(batch, shard.count)
        self.objective = objective
        """None for the cross-entropy."""
        self.input_ids, self.position_ids, self.real = (
            upload(shard.of(x).contiguous(), device)
            for x in (batch.input_ids, batch.position_ids, batch.real)
        )
        self.has_padding = not bool(batch.real.all())

        rows = []
        for positions, real in zip(batch.position_ids, batch.real, strict=True):
            edges = [*((positions == 0) & real).nonzero().flatten().tolist(), int(real.sum())]
            lengths = (stop - start for start, stop in itertools.pairwise(edges))
            rows.append([*lengths, len(real) - edges[-1]])
        super().__init__(rows, shard)

        self._next_labels = pad(batch.labels[:, 1:], (0, 1), value=NO_LOSS)
        next_labels = shard.of(self._next_labels).flatten()
        predicting = (next_labels != NO_LOSS).nonzero().flatten()
        self.predicting = upload(predicting, device)
        """The shard's tokens, counted over all rows, whose prediction carries loss."""
        self.targets = upload(next_labels[predicting], device)

        self.loss: torch.Tensor | None = None
        """Summed over the tokens, or an objective's samples. Only the last stage knows it."""
        self.balance_losses: dict[int, torch.Tensor] = {}
        """By layer, summed over the rows."""
        self.expert_loads: dict[int, torch.Tensor] = {}
        """By layer, the real tokens sent to each expert."""

    def objective_loss(self, logprobs: torch.Tensor) -> torch.Tensor:
        """Of the shard's `targets`. An objective sees whole samples, so each shard runs all."""
        assert self.objective
        if self.shard.count == 1:
            return self.objective(logprobs, self.targets)
        trained = self._next_labels != NO_LOSS
        places = self.shard.of(trained.flatten().cumsum(0).view_as(trained) - 1)
        own = upload(places[self.shard.of(trained)], logprobs.device)
        targets = upload(self._next_labels[trained], logprobs.device)
        spread = logprobs.new_zeros(len(targets)).index_copy(0, own, logprobs)
        return self.objective(self.shard.sum(spread, "objective"), targets)
