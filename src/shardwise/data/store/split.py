"""Taking a validation set out of a dataset."""

import dataclasses
import functools
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardwise.data.store.cache import load_or_build
from shardwise.data.store.dataset import Dataset, write_dataset
from shardwise.errors import UsageError


def split_off(dataset: Dataset, amount: float) -> tuple[Dataset, Dataset]:
    """What is left to train on, and `amount` of the samples: a share below 1, or else a count.

    They are those with the lowest hashes. So neither the seed nor the order of the files matters,
    and a sample's copies are all on one side.
    """
    keys = np.unique(dataset.keys)
    count = math.ceil(round(amount * len(keys), 6)) if amount < 1 else int(amount)
    if not 0 < count < len(keys):
        raise UsageError(
            f"--eval-split {amount:g} would hold out {count:,} of the {len(keys):,} different "
            f"samples in {', '.join(dataset.report.files)}. Both sides need some."
        )
    is_held_out = dataset.keys < keys[count]
    rest = _subset(dataset, ~is_held_out, f"without-{count}")
    rest.report.passed_over = dataset.report.passed_over
    rest.report.remarks = [*dataset.report.remarks, f"samples held out by --eval-split: {count:,}"]
    held_out = _subset(dataset, is_held_out, f"only-{count}")
    held_out.report.remarks, held_out.report.counts = [], dict.fromkeys(rest.report.counts, 0)
    return rest, held_out


def _subset(dataset: Dataset, is_taken: NDArray[np.bool_], name: str) -> Dataset:
    folder = dataset.path.with_name(f"{dataset.path.name}-{name}")
    return load_or_build(folder, functools.partial(_write, dataset, is_taken))


def _write(dataset: Dataset, is_taken: NDArray[np.bool_], folder: Path) -> None:
    report = dataclasses.replace(dataset.report, documents=0, rows=0, tokens=0, trained_tokens=0)
    write_dataset(folder, map(dataset.stored, np.flatnonzero(is_taken).tolist()), report)
