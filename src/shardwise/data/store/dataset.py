"""Tokenized data on disk: flat arrays that every process maps, and a manifest.

Documents lie in the order of the files. A row is a list of documents, so packing moves no tokens.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from shardwise.checkpoint.engine.files import Extent, crc32
from shardwise.data.report import Report
from shardwise.data.samples import NO_LOSS, Document
from shardwise.data.store.order import rows_for_step
from shardwise.data.store.packing import pack

_MANIFEST = "manifest.json"
_DTYPES = {
    "ids": "<i4",
    "trained": "?",
    "document_starts": "<i8",  # in `ids`, with the end as the last entry
    "row_documents": "<i8",
    "row_starts": "<i8",  # in `row_documents`, likewise
    "columns": "u1",
    "column_starts": "<i8",  # in `columns`, likewise
    "keys": "<u8",
}
_STARTS = ("document_starts", "column_starts")
# Stored runs know their data by these arrays, and by its columns if it has any.
_FINGERPRINTED = ("ids", "trained", "document_starts", "row_documents", "row_starts")
# Documents are packed among this many, which keeps memory flat and wastes under a row for each.
# It is even, so that no pair is parted.
_WINDOW = 10_000


class Batch(NamedTuple):
    """Each is `[rows, seq_len]`. Only `real` tells padding; its token id means nothing."""

    input_ids: torch.Tensor
    labels: torch.Tensor  # unshifted, and NO_LOSS at each document's first token
    position_ids: torch.Tensor  # from 0 in each document, and in the padding
    real: torch.Tensor


class Dataset:
    """Rows of `seq_len` tokens. It pickles as its path."""

    pairs, packs = False, True

    def __init__(self, path: Path, *, verify: bool = False) -> None:
        """Raises OSError or ValueError if the folder is incomplete or, with `verify`, damaged."""
        self.path = path
        manifest = json.loads((path / _MANIFEST).read_text(encoding="utf-8"))
        if verify and manifest.pop("crc32") != _checksum(path, manifest):
            raise ValueError(f"{path} is damaged")
        self.fingerprint: str = manifest["fingerprint"]
        self.max_token_id: int = manifest["max_token_id"]
        self.report = Report(**manifest["report"])
        self.pairs, self.packs = self.report.pairs, self.report.packs and not self.report.pairs
        self.seq_len = self.report.seq_len * (1 + self.pairs)
        self._arrays: dict[str, NDArray[Any]] = {
            name: np.asarray(np.memmap(path / name, dtype, "r", shape=size))
            for name, dtype in _DTYPES.items()
            if (size := manifest["sizes"][name])
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.path,)

    def __len__(self) -> int:
        return self.report.rows

    @property
    def parts(self) -> Sequence["Dataset"]:
        """Those that it mixes."""
        return [self]

    @property
    def keys(self) -> NDArray[np.uint64]:
        return self._arrays["keys"]

    def rows_for_step(self, *, seed: int, step: int, batch: int) -> list[int]:
        return rows_for_step(len(self), seed=seed, step=step, batch=batch)

    def in_batches(self, size: int) -> list[list[int]]:
        """Every row once, in order."""
        return [list(range(len(self))[at : at + size]) for at in range(0, len(self), size)]

    def stored(self, index: int) -> Document:
        """One of the `report.documents` documents, as it was written."""
        arrays = self._arrays
        tokens, text = (slice(*arrays[x][index : index + 2]) for x in _STARTS)
        columns = arrays["columns"][text].tobytes() if "columns" in arrays else b""
        key = int(self.keys[index])
        return Document(arrays["ids"][tokens], arrays["trained"][tokens], key, columns)

    def samples(self, row: int) -> list[list[Document]]:
        """A row's samples in order: each is one document, or the two of a pair."""
        documents = list(map(self.stored, self._indices(row)))
        return [documents] if self.pairs and documents else [[each] for each in documents]

    def document(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The ids and labels of one of the `report.documents` documents."""
        start, stop = self._arrays["document_starts"][index : index + 2]
        ids = self._arrays["ids"][start:stop].astype(np.int64)
        return ids, np.where(self._arrays["trained"][start:stop], ids, NO_LOSS)

    def batch(self, row_indices: Sequence[int]) -> Batch:
        """The index -1 gives a row of padding."""
        shape = len(row_indices), self.seq_len
        input_ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        labels, real = np.full(shape, NO_LOSS, np.int64), np.zeros(shape, np.bool_)
        for row, index in enumerate(row_indices):
            at = 0
            for ids, document_labels in self._documents_of(index):
                part = row, slice(at, at + len(ids))
                input_ids[part], labels[part] = ids, document_labels
                positions[part] = np.arange(len(ids))
                at += len(ids)
            real[row, :at] = True
            positions[row, at:] = np.arange(self.seq_len - at)
        return Batch(*map(torch.from_numpy, (input_ids, labels, positions, real)))

    def _documents_of(self, row: int) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        return map(self.document, self._indices(row))

    def _indices(self, row: int) -> Iterable[int]:
        if not -1 <= row < len(self):
            raise IndexError(f"row {row} of a dataset of {len(self)} rows")
        start, stop = self._arrays["row_starts"][row : row + 2] if row != -1 else (0, 0)
        return self._arrays["row_documents"][start:stop]


def write_dataset(folder: Path, documents: Iterable[Document], report: Report) -> None:
    """Adds the counts of what it writes to `report`, and stores that too."""
    with ExitStack() as stack:
        writer = _Writer(folder, report, stack)
        for document in documents:
            writer.add(document)
        writer.finish()


class _Writer:
    def __init__(self, folder: Path, report: Report, stack: ExitStack):
        self._folder, self._report = folder, report
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        self._hashes = {name: hashlib.sha256() for name in _DTYPES}
        self._sizes = dict.fromkeys(_DTYPES, 0)
        self._window: list[tuple[int, int, int]] = []  # tokens, key, and the end of its columns
        self._lengths: Counter[int] = Counter()
        self._max_token_id = 0
        for name in (*_STARTS, "row_starts"):
            self._append(name, [0])

    def add(self, document: Document) -> None:
        self._append("ids", document.ids)
        self._append("trained", document.trained)
        self._report.trained_tokens += int(np.count_nonzero(document.trained))
        self._max_token_id = max(self._max_token_id, int(document.ids.max()))
        if document.columns:
            self._append("columns", np.frombuffer(document.columns, np.uint8))
        self._window.append((len(document.ids), document.key, self._sizes["columns"]))
        if len(self._window) == _WINDOW:
            self._write_rows()

    def finish(self) -> None:
        self._write_rows()
        self._report.lengths = _quantiles(self._lengths)
        names = [*_FINGERPRINTED, *["columns"] * bool(self._sizes["columns"])]
        digests = [self._report.seq_len, *(self._hashes[name].hexdigest() for name in names)]
        manifest = {
            "fingerprint": hashlib.sha256(json.dumps(digests).encode()).hexdigest(),
            "max_token_id": self._max_token_id,
            "sizes": self._sizes,
            "report": asdict(self._report),
        }
        for file in self._files.values():
            file.flush()
        manifest["crc32"] = _checksum(self._folder, manifest)
        (self._folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))

    def _write_rows(self) -> None:
        window, self._window, report = self._window, [], self._report
        lengths = [length for length, _, _ in window]
        self._append("keys", [key for _, key, _ in window])
        self._append("column_starts", [end for _, _, end in window])
        if report.pairs:
            rows = [[index, index + 1] for index in range(0, len(lengths), 2)]
        elif report.packs:
            rows = pack(lengths, report.seq_len)
        else:
            rows = [[index] for index in range(len(lengths))]
        self._append("document_starts", report.tokens + np.cumsum(lengths))
        self._append("row_documents", [report.documents + index for row in rows for index in row])
        self._append("row_starts", report.documents + np.cumsum([len(row) for row in rows]))
        self._lengths.update(lengths)
        report.tokens += sum(lengths)
        report.documents += len(lengths)
        report.rows += len(rows)

    def _append(self, name: str, values: ArrayLike) -> None:
        array = np.asarray(values, dtype=_DTYPES[name])
        data = array.tobytes()
        self._files[name].write(data)
        self._hashes[name].update(data)
        self._sizes[name] += len(array)


def _checksum(folder: Path, manifest: dict[str, Any]) -> list[int]:
    """Since every load checks it, an entry that a crash left half written needs no fsync."""
    files = (Extent.of(folder / name).stream() for name in _DTYPES)
    return [crc32([json.dumps(manifest).encode()]), *map(crc32, files)]


def _quantiles(counts: Counter[int]) -> dict[str, int]:
    if not counts:
        return {}
    lengths = sorted(counts)
    at_most = np.cumsum([counts[length] for length in lengths])
    shares = {"shortest": 0.0, "median": 0.5, "95th percentile": 0.95, "longest": 1.0}
    return {
        name: lengths[np.searchsorted(at_most, share * at_most[-1])]
        for name, share in shares.items()
    }
