"""A run's training data and validation sets: tokenized, split and mixed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.console import warn
from shardwise.data import DataOptions, Dataset, Mixture, prepare, split_off
from shardwise.data.records import NoSamples
from shardwise.data.store.preparation import Given
from shardwise.errors import UsageError
from shardwise.train.options import TrainOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ENDING = re.compile(r"(\.[a-z]\w*)+$")
InMemory = Mapping[str, Given]
"""What an entry of `data` or `eval_data` stands for, if it is only a name."""


@dataclass(frozen=True)
class Datasets:
    train: Dataset
    """In an evaluation, any of the others."""
    validation: dict[str, Dataset]

    @property
    def all(self) -> list[Dataset]:
        return [*self.train.parts, *self.validation.values()]


def load_datasets(
    options: TrainOptions,
    data_options: DataOptions,
    tokenizer: "PreTrainedTokenizerBase",
    in_memory: InMemory,
) -> Datasets:
    def load(entries: Sequence[str], **how: Any) -> Dataset:
        given = [in_memory.get(entry, entry) for entry in entries]
        return prepare(given, tokenizer, data_options, **how)

    validation, empty = dict[str, Dataset](), list[NoSamples]()
    for entry, name in _names(options.eval_data, in_memory).items():
        try:
            validation[name] = load([entry], is_held_out=True)
        except NoSamples as error:
            empty.append(error)
    if empty and not validation:
        raise empty[0]
    for each in empty:
        warn(f"A validation set is left out. {each}")
    if options.is_evaluation and not options.eval_split:
        return _checked(Datasets(next(iter(validation.values())), validation))
    weights = options.mixing_weights()
    groups = [[entry] for entry in options.data] if weights else [options.data]
    parts = [load(group, held_out=list(validation.values())) for group in groups]
    if options.eval_split:
        own = _names(options.data, in_memory) if weights else {}
        for index, group in enumerate(groups):
            name = f"split/{own[group[0]]}" if weights else "split"
            parts[index], validation[name] = split_off(parts[index], options.eval_split)
    return _checked(Datasets(Mixture(parts, weights) if len(parts) > 1 else parts[0], validation))


def _names(entries: Sequence[str], in_memory: InMemory) -> dict[str, str]:
    """What each is called in the metrics: the last part of its path, if that tells them apart."""
    short = {x: x if x in in_memory else _ENDING.sub("", Path(x).name) for x in entries}
    taken = [*short.values(), "split", ""]
    return {entry: name if taken.count(name) == 1 else entry for entry, name in short.items()}


def _checked(datasets: Datasets) -> Datasets:
    if len({each.pairs for each in datasets.all}) > 1:
        pairs, single = (
            next(", ".join(each.report.files) for each in datasets.all if each.pairs == kind)
            for kind in (True, False)
        )
        raise UsageError(f"{pairs} holds preference pairs and {single} does not. Give one kind.")
    return datasets
