"""A run's training data and validation sets: tokenized, split and mixed."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.console import warn
from shardwise.data import DataOptions, Dataset, Mixture, prepare, split_off
from shardwise.data.records import NoSamples
from shardwise.data.store.preparation import Given
from shardwise.errors import UsageError
from shardwise.train.options import TrainOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ENDING = re.compile(r"(\.[a-z]\w*)+$")
InMemory = Mapping[str, Sequence[Given]]
"""By option, what each entry of `data` or `eval_data` stands for. It may be only a name."""


@dataclass(frozen=True)
class Datasets:
    train: Dataset
    """In an evaluation, any of the others."""
    validation: dict[str, Dataset]

    @property
    def all(self) -> list[Dataset]:
        return [*self.train.parts, *self.validation.values()]


def sources_of(options: TrainOptions, name: str, in_memory: InMemory) -> Sequence[Given]:
    return in_memory.get(name) or getattr(options, name)


def load_datasets(
    options: TrainOptions,
    data_options: DataOptions,
    tokenizer: "PreTrainedTokenizerBase",
    in_memory: InMemory,
) -> Datasets:
    load = functools.partial(prepare, tokenizer=tokenizer, options=data_options)
    data, eval_data = (sources_of(options, name, in_memory) for name in ("data", "eval_data"))
    validation, empty = dict[str, Dataset](), list[NoSamples]()
    for name, source in zip(_names(options.eval_data, eval_data), eval_data, strict=True):
        try:
            validation[name] = load(source, is_held_out=True)
        except NoSamples as error:
            empty.append(error)
    if empty and not validation:
        raise empty[0]
    for each in empty:
        warn(f"A validation set is left out. {each}")
    if options.is_evaluation and not options.eval_split:
        return _checked(Datasets(next(iter(validation.values())), validation))
    weights = options.mixing_weights()
    groups = [[source] for source in data] if weights else [data]
    parts = [load(group, held_out=list(validation.values())) for group in groups]
    if options.eval_split:
        names = [f"split/{name}" for name in _names(options.data, data)] if weights else ["split"]
        for name in validation.keys() & names:
            raise UsageError(f"{name!r} is what --eval-split calls its set. Rename the other one.")
        parts, held_out = split_off(parts, options.eval_split)
        validation.update(zip(names, held_out, strict=True))
    return _checked(Datasets(Mixture(parts, weights) if len(parts) > 1 else parts[0], validation))


def _names(entries: Sequence[str], sources: Sequence[Given]) -> list[str]:
    """What each is called in the metrics: the last part of its path, if that tells them apart."""
    short = [
        _ENDING.sub("", Path(entry).name) if entry == source else entry
        for entry, source in zip(entries, sources, strict=True)
    ]
    taken = [*short, "split", ""]
    return [x if taken.count(x) == 1 else entry for entry, x in zip(entries, short, strict=True)]


def _checked(datasets: Datasets) -> Datasets:
    if len({each.pairs for each in datasets.all}) > 1:
        pairs, single = (
            next(", ".join(each.report.files) for each in datasets.all if each.pairs == kind)
            for kind in (True, False)
        )
        raise UsageError(f"{pairs} holds preference pairs and {single} does not. Give one kind.")
    return datasets
