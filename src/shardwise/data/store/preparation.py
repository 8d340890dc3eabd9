"""The whole way from files to a dataset."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.console import byte_progress, remark
from shardwise.data.chat.encoder import Document, Encoder
from shardwise.data.columns import Columns
from shardwise.data.options import DataOptions
from shardwise.data.read.files import file_type, read_records
from shardwise.data.read.folders import find_files
from shardwise.data.read.textfile import open_binary
from shardwise.data.records import BadRow, Record, fold
from shardwise.data.report import Report
from shardwise.data.rows.shapes import read_sample
from shardwise.data.samples import Text
from shardwise.data.store.cache import default_cache_dir, load_or_build
from shardwise.data.store.dataset import Dataset, write_dataset
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Paths = str | Path | Sequence[str | Path]


def prepare(
    paths: Paths,
    tokenizer: PreTrainedTokenizerBase,
    options: DataOptions,
    *,
    cache_dir: str | Path | None = None,
    is_held_out: bool = False,
    held_out: Dataset | None = None,
) -> Dataset:
    """The files and folders as rows of tokens, from the cache if they were tokenized before.

    Of a folder with several splits, `is_held_out` takes the test and validation files, and
    otherwise the rest. No folder gives a file that `held_out` was read from.
    """
    given = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    taken = set(map(realpath, held_out.report.files if held_out else ()))
    files, left = find_files(given, options, is_held_out, taken)
    job = _Job(files, tokenizer, options, is_held_out)
    folder = Path(cache_dir or default_cache_dir()).absolute() / job.key()
    dataset = load_or_build(folder, job.build)
    dataset.report.passed_over = sorted(map(str, left))
    for why in dict.fromkeys(filter(None, left.values())):
        dataset.report.remark(f"files left out, {why}", [x for x in left if left[x] == why])
    both = [file for file in files if realpath(file) in taken]
    dataset.report.remark("files both trained on and held out", both)
    return dataset


class _Job:
    def __init__(
        self,
        files: list[Path],
        tokenizer: PreTrainedTokenizerBase,
        options: DataOptions,
        is_held_out: bool,
    ) -> None:
        self._files, self._options, self._is_held_out = files, options, is_held_out
        self._types = {path: file_type(path, options) for path in files}
        self._check_first_records()
        self._stamps = self._stamp_files()
        self._report = Report(options.seq_len, {str(p): kind for p, kind in self._types.items()})
        self._encoder = Encoder(tokenizer, options, self._report)
        self._used_columns: set[str] = set()
        self._absent = {fold(name) for name in options.ignore_column}

    def key(self) -> str:
        """A hash of all that the tokens and the report depend on, this package's code included."""
        code = sorted(Path(__file__).parents[1].rglob("*.py"))
        parts = [
            [(str(path), _hash_file(path)) for path in self._files],
            # The encoder's identity holds the date, if the template prints it.
            asdict(self._options) | {"date": None, "is_held_out": self._is_held_out},
            self._encoder.identity(),
            [version("transformers"), version("tokenizers"), *map(_hash_file, code)],
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def build(self, folder: Path) -> None:
        started = time.monotonic()
        with byte_progress("Tokenizing") as progress:
            write_dataset(folder, self._documents(progress), self._options, self._report)
        self._check_result()
        remark(f"Tokenized {self._report.samples:,} samples in {time.monotonic() - started:.1f} s")

    def _check_first_records(self) -> None:
        """A wrong file is refused at once, not after hashing it and tokenizing those before it."""
        for path, kind in self._types.items():
            for record, _ in read_records(path, kind, self._options):
                try:
                    read_sample(record.value, self._options)
                except BadRow as fault:
                    self._refuse_unless_skipping(f"{path}, {record.place}: {fault}")
                break

    def _documents(self, progress: Callable[[int, int], None]) -> Iterator[Document]:
        done, total = 0, sum(size for size, _ in self._stamps)
        for path, (size, _) in zip(self._files, self._stamps, strict=True):
            for record, read in read_records(path, self._types[path], self._options):
                self._add(path, record)
                if self._encoder.is_full:
                    yield from self._encoder.documents()
                    progress(done + read, total)
            done += size
        yield from self._encoder.documents()
        if not self._is_held_out:
            self._check_options_were_used()

    def _add(self, path: Path, record: Record) -> None:
        place = f"{path}, {record.place}"
        is_new = not isinstance(record.value, Text) or record.value.opens
        self._report.samples += is_new
        try:
            sample, columns = read_sample(record.value, self._options)
            if sample is None:
                self._report.count("not_example", place)
            else:
                self._encoder.add(sample, place)
        except BadRow as fault:
            self._refuse_unless_skipping(f"{place}: {fault}")
            self._report.count("skipped", f"{place}: {fault}")
        else:
            if is_new:
                self._note_columns(columns)
            if record.event:
                self._report.count(record.event, place)

    def _refuse_unless_skipping(self, message: str) -> None:
        if not self._options.skip_bad_rows:
            raise UsageError(f"{message}\n--skip-bad-rows skips such rows.") from None

    def _note_columns(self, columns: Columns) -> None:
        shapes = self._report.shapes
        shapes[columns.shape] = shapes.get(columns.shape, 0) + 1
        self._used_columns.update(columns.used.values())
        self._report.note_unused(columns.unused)
        self._absent.difference_update(columns.unused)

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

    def _check_options_were_used(self) -> None:
        """Single rows and files may lack a column, so a misspelt name shows only at the end."""
        options, report = self._options, self._report
        if not report.shapes:
            return
        has_plain_text = "text" in self._types.values()
        used = self._used_columns | ({"text"} if has_plain_text else set())
        for part, name in options.named_columns.items():
            if fold(name) not in used:
                hint = " A file is read as plain text unless its first lines name those columns."
                raise UsageError(
                    f"--{part}-column is {name!r}, but no row has that column."
                    + hint * has_plain_text
                )
        for name in sorted(self._absent):
            report.remarks.append(f"--ignore-column {name} has no effect: no row has that column")
        if options.text_unit != "file" and not has_plain_text:
            report.remarks.append("--text-unit has no effect: no file is plain text")
        if options.template_option and not self._encoder.has_rendered:
            report.remarks.append("--template-option has no effect: no row met a chat template")

    def _stamp_files(self) -> list[tuple[int, int]]:
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self._files)]


def _hash_file(path: Path) -> str:
    with open_binary(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
