"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from shardwise.data.options import DataOptions
from shardwise.data.read.records import BadRow, BrokenFile, Record, TableRow, brief, fold, too_large
from shardwise.data.read.shapes import USUAL_NAMES, find_columns
from shardwise.data.read.textfile import numbered_lines

_DELIMITERS = ",;\t|"
# In a table of one column, a comma is text. No line that reaches the parser holds this character.
_NO_DELIMITER = "\x00"
_LINES_ABOVE_HEADER = 50
_NAME = re.compile(r"([^\W\d][\w.:]{0,40})?")


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # typed with a space after each delimiter

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_all_names(self) -> bool:
        """As opposed to a title or a sentence with a comma in it."""
        return self.width > 1 and not self.padded and all(map(_NAME.fullmatch, self.names))


def read_table(text: TextIO, options: DataOptions) -> Iterator[Record]:
    # The csv module has only this process-wide limit, of 128 kB. `_Lines` applies ours.
    csv.field_size_limit(2**31 - 1)
    header = _find_header(text, options)
    if header is None:
        return
    text.seek(0)
    lines = _Lines(text, options.max_record_chars, after=header.line)
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
    )
    while True:
        place = f"line {lines.start_record()}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cells = _split_unquoted(lines, header, error)
        if cells is None:
            return
        if lines.fault:
            yield Record(place, lines.fault)
        elif any(map(str.strip, cells)) and not _repeats(header, cells):
            yield Record(place, _row(header, cells))


class _Lines:
    """Feeds the parser, and keeps track of the record that it is in."""

    def __init__(self, text: TextIO, limit: int, after: int) -> None:
        self._lines = islice(numbered_lines(text, limit), after, None)
        self._limit = limit
        self._size = 0
        self.first = self.last = after
        self.latest = ""
        self.fault: BadRow | None = None

    def start_record(self) -> int:
        self.first, self._size, self.fault = self.last + 1, 0, None
        return self.first

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.last, line = next(self._lines)
        if isinstance(line, BadRow):
            # The lost line may open or close a quoted cell, so the next record cannot be found.
            raise BrokenFile(self.last, str(line))
        self._size += len(line)
        if self._size > self._limit + 1:
            raise BrokenFile(self.first, str(too_large(self._limit)))
        self.latest = line
        return line


def _split_unquoted(lines: _Lines, header: _Header, error: csv.Error) -> list[str]:
    """A line such as `"Hi," she said<TAB>Hello`, from a writer to which quotes are plain text."""
    fault = (
        f"a quoted cell is not closed properly ({error}). Inside quotes, write a quote as two "
        "quotes."
    )
    if lines.first != lines.last:
        raise BrokenFile(lines.first, fault)
    if header.delimiter not in ("\t", _NO_DELIMITER):
        lines.fault = BadRow(fault)
    return lines.latest.removesuffix("\n").split(header.delimiter)


def _find_header(text: TextIO, options: DataOptions) -> _Header | None:
    """The first line that, under some delimiter, names usable columns. None if there is no text."""
    refused: list[tuple[_Header, BadRow]] = []
    lone: _Header | None = None
    gap = 0  # the latest empty row, which sets any title apart
    for number, line in islice(numbered_lines(text, options.max_record_chars), _LINES_ABOVE_HEADER):
        if isinstance(line, BadRow):
            raise BrokenFile(number, str(line))
        if line.startswith("```") and not lone:
            raise BrokenFile(number, "the table is inside a Markdown code fence. Remove the fence.")
        if not line.strip().strip(_DELIMITERS) or re.match(r'"?sep=', line):
            gap = number
            continue
        for header in _readings(number, line):
            try:
                used = find_columns(tuple(header.names), options).used
            except BadRow as fault:
                refused.append((header, fault))
                continue
            above = (earlier for earlier, _ in refused if earlier.line > gap)
            if len(used) == 1 and any(_heads(earlier, header) for earlier in above):
                continue
            if header.is_all_names or (header.width > 1 and not lone):
                return _checked(header)
            # One word, such as "Text", is a title if a header comes next.
            lone = lone or header
        if (lone and lone.line < number) or sum(header.width > 1 for header, _ in refused) > 10:
            break
    if lone or not refused:
        return lone
    header, reason = max(refused, key=lambda entry: _likelihood(entry[0]))
    raise BrokenFile(header.line, f"expected a header row, but {reason}")


def _heads(earlier: _Header, later: _Header) -> bool:
    """Whether `later` is rather a row under `earlier`, with a cell that happens to say "text"."""
    fits = earlier.delimiter == later.delimiter and len(earlier.names) == len(later.names)
    return fits and earlier.is_all_names and earlier.width >= later.width


def _likelihood(header: _Header) -> tuple[int, ...]:
    """Ranks the lines that might have been meant as the header, to blame the right one."""
    is_familiar = any(name in usual for usual in USUAL_NAMES.values() for name in header.names)
    return is_familiar, header.width > 1, -header.line, header.width


def _readings(number: int, line: str) -> Iterator[_Header]:
    present = sorted((d for d in _DELIMITERS if d in line), key=line.count, reverse=True)
    for delimiter in present or [_NO_DELIMITER]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        padded = line.count(delimiter + " ") == line.count(delimiter) > 0
        yield _Header(number, [fold(cell) for cell in cells], delimiter, padded)


def _checked(header: _Header) -> _Header:
    for name in filter(None, header.names):
        if header.names.count(name) > 1:
            raise BrokenFile(header.line, f"two columns are named {brief(name)}. Rename one.")
    return header


def _repeats(header: _Header, cells: list[str]) -> bool:
    """Whether this is the header again, as in files that were joined."""
    return len(cells) == len(header.names) and all(
        len(cell) < 200 and fold(cell) == name
        for cell, name in zip(cells, header.names, strict=True)
    )


def _row(header: _Header, cells: list[str]) -> TableRow | BadRow:
    named = max(index for index, name in enumerate(header.names) if name) + 1
    if len(cells) < named or any(map(str.strip, cells[named:])):
        return BadRow(
            f"expected {named} cells, as in the header on line {header.line}, but found "
            f"{len(cells)}. Put quotes around a cell that holds {header.delimiter!r} or a line end."
        )
    return TableRow((name, cell) for name, cell in zip(header.names, cells, strict=False) if name)
