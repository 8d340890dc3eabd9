"""Where records come from: a file, a list in memory, or a data set of the `datasets` library."""

import contextlib
import hashlib
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.data.columns import is_needed
from shardwise.data.options import DataOptions
from shardwise.data.read.files import file_type, read_records, type_by_name
from shardwise.data.read.folders import is_saved_dataset
from shardwise.data.read.textfile import open_binary
from shardwise.data.records import TOO_DEEP, BadRow, Record, Unusable, without_nulls
from shardwise.errors import UsageError, require
from shardwise.options import MOST_DEPTH
from shardwise.paths import expanded

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")


@dataclass(frozen=True, eq=False)
class Named:
    """A list of dicts or a `datasets` object, with what messages call it."""

    rows: Any
    label: str

    def __str__(self) -> str:
        return self.label


class Source(ABC):
    label: str
    kind: str
    size: int = 0
    """About, in bytes. It is known once `digest` has been called."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of its content."""

    @abstractmethod
    def records(self) -> Iterator[tuple[Record, int]]:
        """Each record, with how many of its bytes have been read so far."""

    @abstractmethod
    def stamp(self) -> object:
        """What differs once it has been changed."""


class File(Source):
    def __init__(self, path: Path, options: DataOptions) -> None:
        self._path, self._options, self._type = path, options, file_type(path, options)
        self.label, self.kind, self.size = str(path), self._type, path.stat().st_size

    def digest(self) -> str:
        return hash_file(self._path)

    def records(self) -> Iterator[tuple[Record, int]]:
        return read_records(self._path, self._type, self._options)

    def stamp(self) -> object:
        stat = self._path.stat()
        return stat.st_size, stat.st_mtime_ns


class Rows(Source):
    """Dicts in a list, whose values may be arrays or tensors."""

    kind = "list"

    def __init__(self, rows: Sequence[Any], label: str) -> None:
        self._rows, self.label = rows, label

    def digest(self) -> str:
        digest, self.size = hashlib.sha256(), 0
        for record, _ in self.records():
            digest.update(text := ascii(record.value).encode())
            self.size += len(text)
        return digest.hexdigest()

    def records(self) -> Iterator[tuple[Record, int]]:
        for index, row in enumerate(self._rows):
            try:
                value = self._cells(row)
            except BadRow as fault:
                value = fault
            yield Record(f"index {index}", value), self.size * index // len(self._rows)

    def stamp(self) -> object:
        return len(self._rows)

    def _cells(self, row: Any) -> Any:
        return _plain(row)


class _Table(Rows):
    """A `datasets.Dataset`, of which only the columns that a sample may need are read."""

    kind = "datasets"

    def __init__(self, dataset: Any, label: str, options: DataOptions) -> None:
        shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        shown = shown or dataset.column_names
        unread = [name for name in shown if not is_needed(name, options)]
        self._unread = {name: Unusable(f"the column {name!r} was not read") for name in unread}
        needed = [name for name in shown if name not in unread] or shown
        super().__init__(dataset.with_format(None).select_columns(needed), label)
        self._dataset: Any = self._rows

    def digest(self) -> str:
        digest = hashlib.sha256(ascii([self._dataset.features, *self._unread]).encode())
        self.size = 0
        for table in self._dataset.with_format("arrow").iter(256):
            for batch in table.to_batches():
                digest.update(buffer := batch.serialize())
                self.size += len(buffer)
        return digest.hexdigest()

    def _cells(self, row: Any) -> Any:
        return self._unread | {name: without_nulls(cell) for name, cell in row.items()}


def is_table(given: Any) -> bool:
    """Whether it is one of the `datasets` library's objects, without importing that."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(given, datasets.Dataset | datasets.DatasetDict)


def names_dataset(given: str | Path) -> bool:
    """Whether it is for the `datasets` library: a folder of `save_to_disk`, or a hub name."""
    parts = _parts(given)
    path = expanded(parts["name"])
    if os.path.exists(path):  # noqa: PTH110 (Path's raises on a long name.)
        return is_saved_dataset(path)
    is_name = isinstance(given, str) and _HUB_NAME.fullmatch(parts["name"])
    return bool(is_name) and not path.parent.exists() and not type_by_name(path.name)


def open_rows(given: Any, label: str, options: DataOptions, is_held_out: bool) -> Source:
    """Of anything but a file or a folder of files."""
    split, is_named = None, isinstance(given, str | Path)
    if is_named:
        given, split = _load(label)
    if not is_table(given):
        return Rows(given, label)
    if isinstance(given, dict):
        chosen = _choose_split(given, label, split, is_held_out, is_named)
        given, label = given[chosen], label if split else f"{label}:{chosen}"
    elif split:
        raise UsageError(f"{label} names a split, but that data set was saved without splits.")
    if given.format["type"] == "custom":  # Its rows are what its transform makes of them.
        return Rows(given, label)
    return _Table(given, label, options)


def hash_file(path: Path) -> str:
    with open_binary(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _parts(given: str | Path) -> dict[str, Any]:
    """`NAME`, `NAME:SPLIT` or `NAME:SUBSET:SPLIT`. A split may hold a slice, as in train[:99]."""
    text = str(given)
    if os.path.exists(expanded(text)):  # noqa: PTH110
        return {"name": text, "subset": None, "split": None}
    name, *rest = re.split(r":(?![^\[]*\])", text, maxsplit=2)
    *subset, split = rest or [None]
    return {"name": name, "subset": subset[0] or None if subset else None, "split": split or None}


def _load(given: str) -> tuple[Any, str | None]:
    """The data set, and the split that is still to be taken from it."""
    require("datasets", "datasets", f"{given}, which is no data file here,")
    import datasets

    parts = _parts(given)
    path = expanded(parts["name"])
    if path.exists() and (parts["subset"] or "[" in (parts["split"] or "")):
        raise UsageError(f"{given} names a subset or a slice, which only a hub data set can.")
    try:
        if path.exists():
            return datasets.load_from_disk(str(path)), parts["split"]
        return datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"]), None
    except Exception as error:  # It passes on those of Arrow and of its HTTP library too.
        reason = " ".join(str(error).split())[:400]
        if path.exists():
            raise UsageError(f"Cannot read the data set saved in {path}: {reason}") from None
        raise UsageError(
            f"{given} does not exist here, and could not be loaded from the Hugging Face Hub "
            f"({reason}). Give a path, or NAME, NAME:SPLIT or NAME:SUBSET:SPLIT."
        ) from None


def _choose_split(
    splits: dict[str, Any], label: str, asked: str | None, is_held_out: bool, is_named: bool
) -> str:
    only = list(splits) if len(splits) == 1 and not is_held_out else []
    wanted = [asked] if asked else _HELD_OUT_SPLITS if is_held_out else ["train", *only]
    with contextlib.suppress(StopIteration):
        return next(name for name in wanted if name in splits)
    raise UsageError(
        f"{label} has no split named {' or '.join(wanted)}. It has {', '.join(splits)}: name one, "
        f"as in {'NAME:SPLIT' if is_named else 'data[SPLIT]'}."
        + " --eval-split takes one from the training data."
        * is_held_out
    )


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise BadRow(TOO_DEEP)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [x if type(x) is int else _plain(x, depth + 1) for x in value]
    return value
