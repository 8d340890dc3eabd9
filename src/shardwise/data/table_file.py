"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from shardwise.data.options import DataOptions
from shardwise.data.records import BadRow, BrokenFile, Record, brief, fold, too_large
from shardwise.data.shapes import USUAL_NAMES, find_columns
from shardwise.data.textfile import numbered_lines

_DELIMITERS = ",;\t|"
# In a table of one column, a comma is text. No line that reaches the parser holds this character.
_NO_DELIMITER = "\x00"
_LINES_ABOVE_HEADER = 50


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # typed with a space after each delimiter

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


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
    for number, line in islice(numbered_lines(text, options.max_record_chars), _LINES_ABOVE_HEADER):
        if isinstance(line, BadRow):
            raise BrokenFile(number, str(line))
        if line.startswith("```"):
            raise BrokenFile(number, "the table is inside a Markdown code fence. Remove the fence.")
        if not line.strip() or re.match(r'"?sep=', line):
            continue
        for header in _readings(number, line):
            try:
                find_columns(tuple(header.names), options)
            except BadRow as fault:
                refused.append((header, fault))
            else:
                return _checked(header)
        # A line of data that happens to say "text" is no header.
        if sum(header.width > 1 for header, _ in refused) > 10:
            break
    if not refused:
        return None
    header, reason = max(refused, key=lambda entry: _likelihood(entry[0]))
    raise BrokenFile(header.line, f"expected a header row, but {reason}")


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


def _row(header: _Header, cells: list[str]) -> dict[str, str] | BadRow:
    named = max(index for index, name in enumerate(header.names) if name) + 1
    if len(cells) < named or any(map(str.strip, cells[named:])):
        return BadRow(
            f"expected {named} cells, as in the header on line {header.line}, but found "
            f"{len(cells)}. Put quotes around a cell that holds {header.delimiter!r} or a line end."
        )
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
