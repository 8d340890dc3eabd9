"""The rows that pass through a stage together."""

import itertools
import math

import torch

from shardwise.data import NO_LOSS, Batch
from shardwise.model.documents import Documents
from shardwise.ops.operands import upload

# Lengths are rounded up to this, so that few shapes need plans and kernels.
_LENGTH_STEP = 32


def trimmed(batch: Batch) -> Batch:
    """Without the columns that hold only padding."""
    steps = max(math.ceil(int(batch.real.sum(dim=1).max()) / _LENGTH_STEP), 1)
    return Batch(*(x[:, : steps * _LENGTH_STEP].contiguous() for x in batch))


class MicroBatch(Documents):
    """Inputs on the device, with all that depends on their values worked out on the host."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.input_ids = upload(batch.input_ids, device)
        self.position_ids = upload(batch.position_ids, device)
        self.real = upload(batch.real, device)
        self.has_padding = not bool(batch.real.all())

        rows = []
        for positions, real in zip(batch.position_ids, batch.real, strict=True):
            edges = [*((positions == 0) & real).nonzero().flatten().tolist(), int(real.sum())]
            lengths = (stop - start for start, stop in itertools.pairwise(edges))
            rows.append([*lengths, len(real) - edges[-1]])
        super().__init__(rows)

        next_labels = torch.nn.functional.pad(batch.labels[:, 1:], (0, 1), value=NO_LOSS).flatten()
        predicting = (next_labels != NO_LOSS).nonzero().flatten()
        self.predicting = upload(predicting, device)
        """The tokens, counted over all rows, whose prediction carries loss."""
        self.targets = upload(next_labels[predicting], device)

        self.loss: torch.Tensor | None = None
        """Summed over the tokens. Only the last stage knows it."""
        self.balance_losses: dict[int, torch.Tensor] = {}
        """By layer, summed over the rows."""
        self.expert_loads: dict[int, torch.Tensor] = {}
        """By layer, the real tokens sent to each expert."""
