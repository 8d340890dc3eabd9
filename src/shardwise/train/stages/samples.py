"""The samples in a micro-batch's rows, as an objective sees them."""

import json
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.data import Dataset
from shardwise.ops.operands import upload
from shardwise.train.objectives import Sample

LogProbs = NDArray[np.float32]


def row_tokens(dataset: Dataset, row: int) -> int:
    return sum(len(text.ids) for sample in dataset.samples(row) for text in sample)


def trained_tokens(dataset: Dataset, row: int) -> int:
    return sum(int(text.trained.sum()) for sample in dataset.samples(row) for text in sample)


def samples_of(
    dataset: Dataset,
    rows: Sequence[int],
    ids: Tensor,
    reference: Mapping[int, LogProbs] | None,
    seed: tuple[int, ...],
) -> list[tuple[Sample, int]]:
    """Each with a seed that no layout has a say in. `ids` are the rows' trained tokens."""
    theirs, samples, start = None, [], 0
    if reference is not None:
        values = [np.empty(0, np.float32), *(reference[row] for row in rows if row >= 0)]
        theirs = upload(torch.from_numpy(np.concatenate(values)), ids.device)
    for row in rows:
        for number, texts in enumerate(dataset.samples(row)):
            lengths = tuple(int(text.trained.sum()) for text in texts)
            own = slice(start, start := start + sum(lengths))
            columns = json.loads(texts[0].columns or "{}")
            # A copy, since backward needs the ids and an objective may write to what it gets.
            sample = Sample(
                columns, ids[own].clone(), lengths, theirs if theirs is None else theirs[own]
            )
            samples.append((sample, zlib.crc32(f"{seed} {row} {number}".encode())))
    return samples
