"""The whole way from files to a dataset."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.data.chat.encoder import Document, Encoder
from shardwise.data.options import DataOptions
from shardwise.data.read.files import file_type, find_files, read_records
from shardwise.data.read.records import BadRow, Record, fold, printable
from shardwise.data.read.samples import Text
from shardwise.data.read.shapes import Columns, read_sample
from shardwise.data.read.textfile import open_binary
from shardwise.data.report import Report
from shardwise.data.store.cache import default_cache_dir, load_or_build
from shardwise.data.store.dataset import Dataset, write_dataset
from shardwise.data.store.progress import Progress
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_UNUSED_COLUMNS = 100


def prepare(
    paths: str | Path | Sequence[str | Path],
    tokenizer: PreTrainedTokenizerBase,
    options: DataOptions,
    *,
    cache_dir: str | Path | None = None,
) -> Dataset:
    """The files and folders as rows of tokens, from the cache if they were tokenized before."""
    given = [paths] if isinstance(paths, str | Path) else paths
    job = _Job([Path(path) for path in given], tokenizer, options)
    folder = Path(cache_dir or default_cache_dir()).absolute() / job.key()
    dataset = load_or_build(folder, job.build)
    dataset.report.passed_over = [str(path) for path in job.passed_over]
    return dataset


class _Job:
    def __init__(
        self, paths: list[Path], tokenizer: PreTrainedTokenizerBase, options: DataOptions
    ) -> None:
        self._options = options
        self._files, self.passed_over = find_files(paths, options)
        self._types = {path: file_type(path, options) for path in self._files}
        self._stamps = self._stamp_files()
        self._report = Report(options.seq_len, {str(p): kind for p, kind in self._types.items()})
        self._encoder = Encoder(tokenizer, options, self._report)
        self._used_columns: set[str] = set()

    def key(self) -> str:
        """A hash of all that the tokens and the report depend on, this package's code included."""
        self._check_first_records()
        code = sorted(Path(__file__).parent.glob("*.py"))
        parts = [
            [(str(path), _hash_file(path)) for path in self._files],
            # The encoder's identity holds the date, if the template prints it.
            asdict(self._options) | {"date": None},
            self._encoder.identity(),
            [version("transformers"), version("tokenizers"), *map(_hash_file, code)],
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def build(self, folder: Path) -> None:
        with closing(Progress(sum(size for size, _ in self._stamps))) as progress:
            write_dataset(folder, self._documents(progress), self._options, self._report)
            self._check_result()
            progress.finish(self._report.samples)

    def _check_first_records(self) -> None:
        """A wrong file is refused at once, not after hashing it and tokenizing those before it."""
        for path, kind in self._types.items():
            for record, _ in read_records(path, kind, self._options):
                try:
                    read_sample(record.value, self._options)
                except BadRow as fault:
                    self._refuse_unless_skipping(f"{path}, {record.place}: {fault}")
                break

    def _documents(self, progress: Progress) -> Iterator[Document]:
        done = 0
        for path, (size, _) in zip(self._files, self._stamps, strict=True):
            for record, read in read_records(path, self._types[path], self._options):
                self._add(path, record)
                if self._encoder.is_full:
                    yield from self._encoder.documents()
                progress.update(done + read, self._report.samples)
            done += size
        yield from self._encoder.documents()

    def _add(self, path: Path, record: Record) -> None:
        place = f"{path}, {record.place}"
        is_new = not isinstance(record.value, Text) or record.value.opens
        self._report.samples += is_new
        try:
            sample, columns = read_sample(record.value, self._options)
            self._encoder.add(sample, place)
        except BadRow as fault:
            self._refuse_unless_skipping(f"{place}: {fault}")
            self._report.count("skipped", f"{place}: {fault}")
        else:
            if is_new:
                self._note_columns(columns)

    def _refuse_unless_skipping(self, message: str) -> None:
        if not self._options.skip_bad_rows:
            raise UsageError(printable(f"{message}\n--skip-bad-rows skips such rows.")) from None

    def _note_columns(self, columns: Columns) -> None:
        shapes, unused = self._report.shapes, self._report.unused_columns
        shapes[columns.shape] = shapes.get(columns.shape, 0) + 1
        self._used_columns.update(columns.used.values())
        if len(unused) < _MAX_UNUSED_COLUMNS:
            unused += [name for name in columns.unused if name not in unused]

    def _check_result(self) -> None:
        report = self._report
        if self._stamp_files() != self._stamps:
            raise UsageError("The data changed while it was being read. Run again.")
        if not report.documents:
            reasons = report.notes() or ["There are no samples."]
            if report.counts["cut"]:
                reasons.append(f"The prompts alone fill --seq-len {report.seq_len}. Raise it.")
            names = ", ".join(report.files)
            raise UsageError("\n".join([f"There is nothing to train on in {names}.", *reasons]))
        # Single rows may lack these columns, so a misspelt name shows only now.
        for part in ("input", "system"):
            name = getattr(self._options, f"{part}_column")
            if name and fold(name) not in self._used_columns:
                raise UsageError(f"--{part}-column is {name!r}, but no row has that column.")

    def _stamp_files(self) -> list[tuple[int, int]]:
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self._files)]


def _hash_file(path: Path) -> str:
    with open_binary(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
