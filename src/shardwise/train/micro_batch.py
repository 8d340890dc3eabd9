"""The rows that pass through a stage together."""

import itertools

import torch

from shardwise.data import NO_LOSS, Batch

# Padding attends only within pieces this long, so that it costs little and still has a gradient.
_PADDING_PIECE = 32


class MicroBatch:
    """Inputs on the device, with all that depends on their values worked out on the host.

    It travels through the model as a keyword argument, so recomputation sees the same one even
    when a pipeline has moved on. What it records is assigned, never added: a layer may run twice.
    """

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.input_ids = batch.input_ids.to(device)
        self.position_ids = batch.position_ids.to(device)
        self.real = batch.real.to(device)
        self.has_padding = not bool(batch.real.all())

        piece_starts = ~batch.real & (batch.position_ids % _PADDING_PIECE == 0)
        starts = ((batch.position_ids == 0) | piece_starts).flatten().nonzero().flatten().tolist()
        edges = [*starts, batch.real.numel()]
        self.lengths = [stop - start for start, stop in itertools.pairwise(edges)]
        """Of the documents, over all rows end to end."""

        next_labels = torch.nn.functional.pad(batch.labels[:, 1:], (0, 1), value=NO_LOSS).flatten()
        predicting = (next_labels != NO_LOSS).nonzero().flatten()
        self.predicting = predicting.to(device)
        """The tokens, counted over all rows, whose prediction carries loss."""
        self.targets = next_labels[predicting].to(device)

        self.loss: torch.Tensor | None = None
        """Summed over the tokens. Only the last stage knows it."""
        self.balance_losses: dict[int, torch.Tensor] = {}
        """By layer, summed over the rows."""
        self.expert_loads: dict[int, torch.Tensor] = {}
        """By layer, the real tokens sent to each expert."""
