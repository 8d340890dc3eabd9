"""Taking a validation set out of a dataset."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwise.data.store.cache import load_or_build
from shardwise.data.store.dataset import Dataset, write_dataset
from shardwise.errors import UsageError


def split_off(datasets: Sequence[Dataset], amount: float) -> tuple[list[Dataset], list[Dataset]]:
    """Of each, what is left to train on, and `amount` of its samples: a share below 1, or a count.

    They are those with the lowest hashes, so neither the seed nor the order of the files matters.
    No dataset keeps a copy of a sample that any holds out.
    """
    chosen = [_lowest_keys(each, amount) for each in datasets]
    everywhere, rests, held_out = np.concatenate(chosen), [], []
    for dataset, own in zip(datasets, chosen, strict=True):
        is_left = ~np.isin(dataset.keys, everywhere)
        if not is_left.any():
            raise UsageError(
                f"--eval-split {amount:g} leaves nothing of {', '.join(dataset.report.files)} to "
                "train on, since other sources hold out copies of its samples."
            )
        count = len(np.unique(dataset.keys[~is_left]))
        rest, taken = _subset(dataset, is_left), _subset(dataset, np.isin(dataset.keys, own))
        remark = f"samples held out by --eval-split: {count:,}"
        rest.report.passed_over = dataset.report.passed_over
        rest.report.remarks = [*dataset.report.remarks, remark]
        taken.report.remarks, taken.report.counts = [], dict.fromkeys(rest.report.counts, 0)
        rests.append(rest)
        held_out.append(taken)
    return rests, held_out


def _lowest_keys(dataset: Dataset, amount: float) -> NDArray[np.uint64]:
    keys = np.unique(dataset.keys)
    count = math.ceil(round(amount * len(keys), 6)) if amount < 1 else int(amount)
    if not 0 < count < len(keys):
        raise UsageError(
            f"--eval-split {amount:g} would hold out {count:,} of the {len(keys):,} different "
            f"samples in {', '.join(dataset.report.files)}. Both sides need some."
        )
    return keys[:count]


def _subset(dataset: Dataset, is_taken: NDArray[np.bool_]) -> Dataset:
    name = hashlib.sha256(is_taken.tobytes()).hexdigest()[:16]
    folder = dataset.path.with_name(f"{dataset.path.name}-{name}")
    return load_or_build(folder, functools.partial(_write, dataset, is_taken))


def _write(dataset: Dataset, is_taken: NDArray[np.bool_], folder: Path) -> None:
    report = dataclasses.replace(dataset.report, documents=0, rows=0, tokens=0, trained_tokens=0)
    write_dataset(folder, map(dataset.stored, np.flatnonzero(is_taken).tolist()), report)
