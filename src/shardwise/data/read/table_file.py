"""CSV and TSV as spreadsheets save them, and Markdown tables."""

import csv
import re
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import NamedTuple, TextIO

from shardwise.data.options import DataOptions
from shardwise.data.read.columns import find_columns
from shardwise.data.read.records import BadRow, BrokenFile, Record, brief, fold, too_large
from shardwise.data.read.textfile import numbered_lines

_DELIMITERS = ",;\t|"
# In a table of one column, a comma is text. No line that reaches the parser holds this character.
_NO_DELIMITER = "\x00"
_LINES_ABOVE_HEADER = 50
_NAME = re.compile(r"([^\W\d][\w.:]{0,40})?")
_MARKDOWN_RULE = re.compile(r"(?=.*-)(?=.*\|)[-:|\s]+")

Line = tuple[int, str]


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
    # The csv module has only this process-wide limit, of 128 kB. `_csv_rows` applies ours.
    csv.field_size_limit(2**31 - 1)
    limit = options.max_record_chars
    if (header := _find_header(_lines(text, limit), options)) is None:
        return
    text.seek(0)
    lines = islice(_lines(text, limit), header.line, None)
    first = list(islice(lines, 1))
    rows: Iterator[Record]
    if header.delimiter == "|" and first and _MARKDOWN_RULE.fullmatch(first[0][1]):
        rows = (Record(f"line {number}", _markdown_cells(line)) for number, line in lines)
    else:
        rows = _csv_rows(lines, first, header, limit)
    named = max(index for index, name in enumerate(header.names) if name) + 1
    names = [name or f"unnamed_{number}" for number, name in enumerate(header.names, 1)]
    for row in rows:
        cells = row.value
        if isinstance(cells, BadRow):
            yield row
        elif not any(map(str.strip, cells)) or _repeats(header, cells):
            continue
        elif len(cells) < named or any(map(str.strip, cells[len(names) :])):
            fault = BadRow(
                f"expected {named} cells, as in the header on line {header.line}, but found "
                f"{len(cells)}. Put quotes around a cell that holds {header.delimiter!r} or a "
                "line end."
            )
            yield row._replace(value=fault)
        else:
            columns = zip(header.names, names, cells, strict=False)
            yield row._replace(value={name: x for own, name, x in columns if own or x.strip()})


def _lines(text: TextIO, limit: int) -> Iterator[Line]:
    for number, line in numbered_lines(text, limit):
        if isinstance(line, BadRow):
            # The lost line may open or close a quoted cell, so the next record cannot be found.
            raise BrokenFile(number, str(line))
        yield number, line


def _markdown_cells(line: str) -> list[str]:
    return [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)]


def _csv_rows(
    lines: Iterator[Line], ahead: list[Line], header: _Header, limit: int
) -> Iterator[Record]:
    """Each record's cells. `ahead` is a stack of lines that come before `lines`."""
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        size = 0
        while size <= limit + 1 and (line := ahead.pop() if ahead else next(lines, None)):
            taken.append(line)
            size += len(line[1])
            yield line[1]

    dialect = csv.reader((), delimiter=header.delimiter, skipinitialspace=header.padded).dialect
    while True:
        taken.clear()
        try:
            cells: list[str] | BadRow = next(csv.reader(feed(), dialect, strict=True))
        except StopIteration:
            return
        except csv.Error as error:
            cells = BadRow(
                f"a quoted cell is not closed properly ({error}). Inside quotes, write a quote as "
                "two quotes."
            )
        (number, first), event = taken[0], None
        if _are_quotes_text([line for _, line in taken], cells, header):
            event = "quotes_as_text" if len(taken) > 1 else None
            cells = first.removesuffix("\n").split(header.delimiter)
            ahead.extend(reversed(taken[1:]))
        elif sum(len(line) for _, line in taken) > limit + 1:
            raise BrokenFile(number, str(too_large(limit)))
        elif isinstance(cells, BadRow) and len(taken) > 1:
            raise BrokenFile(number, str(cells))
        yield Record(f"line {number}", cells, event)


def _are_quotes_text(lines: list[str], cells: list[str] | BadRow, header: _Header) -> bool:
    """As in `"Hi," she said<TAB>Hello`. Many programs write TSV with no quoting at all."""
    if header.delimiter != "\t":
        return header.delimiter == _NO_DELIMITER and isinstance(cells, BadRow) and len(lines) == 1
    rows, tabs = [line for line in lines if line.strip()], len(header.names) - 1
    are_rows = all(line.count("\t") == tabs for line in rows)
    if isinstance(cells, BadRow) or len(cells) <= tabs:
        return are_rows or len(lines) == 1
    # Both readings fit. Doubled quotes, or a tab that only indents, show a cell of several lines.
    is_cell = any('""' in line or line[0] == "\t" != rows[0][0] for line in rows)
    return len(rows) > 1 and are_rows and not is_cell


def _find_header(lines: Iterator[Line], options: DataOptions) -> _Header | None:
    """The first line that, under some delimiter, names usable columns. None if there is no text."""
    refused: list[tuple[_Header, BadRow]] = []
    lone: _Header | None = None
    gap = 0  # the latest empty row, which sets any title apart
    for number, line in islice(dropwhile(lambda x: x[1].isspace(), lines), _LINES_ABOVE_HEADER):
        if line.startswith("```") and not lone:
            raise BrokenFile(number, "the table is inside a Markdown code fence. Remove the fence.")
        if not line.strip().strip(_DELIMITERS) or re.match(r'"?sep=', line):
            gap = number
            continue
        present = sorted((d for d in _DELIMITERS if d in line), key=line.count, reverse=True)
        for delimiter in present or [_NO_DELIMITER]:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            padded = line.count(delimiter + " ") == line.count(delimiter) > 0
            header = _Header(number, [fold(cell) for cell in cells], delimiter, padded)
            try:
                used = find_columns(tuple(header.names), options).used
            except BadRow as fault:
                refused.append((header, fault))
                continue
            if len(used) == 1 and any(h.line > gap and _heads(h, header) for h, _ in refused):
                continue
            for name in (name for name in used.values() if header.names.count(name) > 1):
                raise BrokenFile(number, f"two columns are named {brief(name)}. Rename one.")
            if header.is_all_names or (header.width > 1 and not lone):
                return header
            # One word, such as "Text", is a title if a header comes next.
            lone = lone or header
        if (lone and lone.line < number) or sum(header.width > 1 for header, _ in refused) > 10:
            break
    if lone or not refused:
        return lone
    header, reason = next((each for each in refused if each[0].is_all_names), refused[0])
    raise BrokenFile(header.line, f"expected a header row, but {reason}")


def _heads(earlier: _Header, later: _Header) -> bool:
    """Whether `later` is rather a row under `earlier`, with a cell that happens to say "text"."""
    fits = earlier.delimiter == later.delimiter and len(earlier.names) == len(later.names)
    return fits and earlier.is_all_names and earlier.width >= later.width


def _repeats(header: _Header, cells: list[str]) -> bool:
    """Whether this is the header again, as in files that were joined. One word is no proof."""
    pairs = zip(cells, header.names, strict=False)
    is_alike = all(len(cell) < 200 and fold(cell) == name for cell, name in pairs)
    return is_alike and len(cells) == len(header.names) and header.width > 1
