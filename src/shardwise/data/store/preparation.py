"""The whole way from files to a dataset."""

from __future__ import annotations

import hashlib
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from os.path import realpath
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.console import byte_progress, remark
from shardwise.data.chat.encoder import Encoder
from shardwise.data.columns import Columns
from shardwise.data.options import DataOptions
from shardwise.data.read.folders import find_files
from shardwise.data.read.sources import File, Named, Source, hash_file, names_dataset, open_rows
from shardwise.data.records import BadRow, NoSamples, Record, fold
from shardwise.data.report import Report
from shardwise.data.rows.shapes import other_fields, read_sample
from shardwise.data.samples import Document, Text
from shardwise.data.store.cache import default_cache_dir, load_or_build
from shardwise.data.store.dataset import Dataset, write_dataset
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Given = str | Path | Named
"""A file, a folder, a name for the `datasets` library, or rows that are in memory."""


def prepare(
    data: Given | Sequence[Given],
    tokenizer: PreTrainedTokenizerBase,
    options: DataOptions,
    *,
    cache_dir: str | Path | None = None,
    is_held_out: bool = False,
    held_out: Sequence[Dataset] = (),
) -> Dataset:
    """The data as rows of tokens, from the cache if it was tokenized before.

    Of data with several splits, `is_held_out` takes the test and validation ones, and otherwise
    the rest. No folder gives a file that one of `held_out` was read from.
    """
    given = [data] if isinstance(data, Given) else data
    taken = {realpath(name) for each in held_out for name in each.report.files}
    sources, left = list[Source](), dict[Path, str]()
    for are_files, run in itertools.groupby(given, key=_is_files) if given else [(True, given)]:
        if are_files:
            files, others = find_files([Path(str(x)) for x in run], options, is_held_out, taken)
            sources += [File(path, options) for path in files]
            left |= others
        else:
            named = (x if isinstance(x, Named) else Named(x, str(x)) for x in run)
            sources += [open_rows(x.rows, x.label, options, is_held_out) for x in named]
    job = _Job(sources, tokenizer, options, is_held_out)
    folder = Path(cache_dir or default_cache_dir()).absolute() / job.key()
    dataset = load_or_build(folder, job.build)
    dataset.report.passed_over = sorted(map(str, left))
    for why in dict.fromkeys(filter(None, left.values())):
        dataset.report.remark(f"files left out, {why}", [x for x in left if left[x] == why])
    both = [source.label for source in sources if realpath(source.label) in taken]
    dataset.report.remark("files both trained on and held out", both)
    return dataset


def _is_files(given: Given) -> bool:
    return not (isinstance(given, Named) or names_dataset(given))


class _Job:
    def __init__(
        self,
        sources: list[Source],
        tokenizer: PreTrainedTokenizerBase,
        options: DataOptions,
        is_held_out: bool,
    ) -> None:
        self._sources, self._options, self._is_held_out = sources, options, is_held_out
        self._check_first_records()
        self._stamps = [source.stamp() for source in sources]
        kinds = {source.label: source.kind for source in sources}
        self._report = Report(options.seq_len, options.pack, files=kinds)
        self._encoder = Encoder(tokenizer, options, self._report)
        self._used_columns: set[str] = set()
        self._absent = {fold(name) for name in options.ignore_column}

    def key(self) -> str:
        """A hash of all that the tokens and the report depend on, this package's code included."""
        code = sorted(Path(__file__).parents[1].rglob("*.py"))
        parts = [
            [(source.label, source.digest()) for source in self._sources],
            # The encoder's identity holds the date, if the template prints it.
            asdict(self._options) | {"date": None, "is_held_out": self._is_held_out},
            self._encoder.identity(),
            [version("transformers"), version("tokenizers"), *map(hash_file, code)],
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def build(self, folder: Path) -> None:
        started = time.monotonic()
        with byte_progress("Tokenizing") as progress:
            write_dataset(folder, self._documents(progress), self._report)
        self._check_result()
        remark(f"Tokenized {self._report.samples:,} samples in {time.monotonic() - started:.1f} s")

    def _check_first_records(self) -> None:
        """A wrong file is refused at once, not after hashing it and tokenizing those before it."""
        for source in self._sources:
            for record, _ in source.records():
                try:
                    read_sample(record.value, self._options)
                except BadRow as fault:
                    self._refuse_unless_skipping(f"{source.label}, {record.place}: {fault}")
                break

    def _documents(self, progress: Callable[[int, int], None]) -> Iterator[Document]:
        done, total = 0, sum(source.size for source in self._sources)
        for source in self._sources:
            for record, read in source.records():
                self._add(source.label, record)
                if self._encoder.is_full:
                    yield from self._encoder.documents()
                    progress(done + read, total)
            done += source.size
        yield from self._encoder.documents()
        if not self._is_held_out:
            self._check_options_were_used()

    def _add(self, label: str, record: Record) -> None:
        place = f"{label}, {record.place}"
        is_new = not isinstance(record.value, Text) or record.value.opens
        self._report.samples += is_new
        try:
            sample, columns = read_sample(record.value, self._options)
            if sample is None:
                self._report.count("not_example", place)
            else:
                self._encoder.add(sample, place, other_fields(record.value, columns, self._options))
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
        self._report.note_unused(() if self._options.objective == "own" else columns.unused)
        self._absent.difference_update(columns.unused)

    def _check_result(self) -> None:
        report = self._report
        if [source.stamp() for source in self._sources] != self._stamps:
            raise UsageError("The data changed while it was being read. Run again.")
        if not report.documents:
            reasons = report.notes() or ["There are no samples."]
            if report.counts["cut"]:
                reasons.append(f"The prompts alone fill --seq-len {report.seq_len}. Raise it.")
            names = ", ".join(report.files)
            raise NoSamples("\n".join([f"There is nothing to train on in {names}.", *reasons]))

    def _check_options_were_used(self) -> None:
        """Single rows and files may lack a column, so a misspelt name shows only at the end."""
        options, report = self._options, self._report
        if not report.shapes:
            return
        has_plain_text = "text" in report.files.values()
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
