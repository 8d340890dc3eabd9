"""CSV and TSV as spreadsheets save them, and Markdown tables."""

import csv
import re
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import NamedTuple, TextIO

from shardwise.data.columns import find_columns
from shardwise.data.options import DataOptions
from shardwise.data.read.textfile import numbered_lines
from shardwise.data.records import BadRow, BrokenFile, Record, brief, fold, too_large

_DELIMITERS = ",;\t|"
# In a table of one column, a comma is text. No line that reaches the parser holds this character.
_NO_DELIMITER = "\x00"
_LINES_ABOVE_HEADER = 50
_NAME = re.compile(r"([^\W\d][\w.:]{0,40})?")
_MARKDOWN_RULE = re.compile(r"(?=.*-)(?=.*\|)[-:|\s]+")
_UNCLOSED = "a quoted cell is not closed properly. Inside quotes, write a quote as two quotes."

Lines = Iterator[tuple[int, str]]


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # typed with a space after each delimiter
    quotes: bool = False


def read_table(text: TextIO, options: DataOptions) -> Iterator[Record]:
    # The csv module has only this process-wide limit, of 128 kB. `_records` applies ours.
    csv.field_size_limit(2**31 - 1)
    limit = options.max_record_chars
    if (header := _find_header(_lines(text, limit), options)) is None:
        return
    text.seek(0)
    # Doubled quotes, or lines that are no rows, show that the file's writer quotes its cells.
    head = [line for line in text.read(1 << 20).split("\n")[header.line : -1] if line.strip()]
    quotes = any('""' in line or line.count("\t") != len(header.names) - 1 for line in head)
    header = header._replace(quotes=quotes)
    text.seek(0)
    names, named = header.names, max(at for at, name in enumerate(header.names) if name) + 1
    for place, cells, event in _records(
        islice(_lines(text, limit), header.line, None), header, limit
    ):
        # The header comes again in files that were joined. One word is no proof of that.
        is_header = len(cells) == len(names) and sum(map(bool, names)) > 1
        is_header &= all(
            len(x) < 200 and fold(x) == name for x, name in zip(cells, names, strict=False)
        )
        if cells and (is_header or not any(map(str.strip, cells))):
            continue
        if len(cells) < named or any(map(str.strip, cells[len(names) :])):
            fault = (
                f"expected {named} cells, as in the header on line {header.line}, but found "
                f"{len(cells)}. Put quotes around a cell that holds {header.delimiter!r} or a "
                "line end."
            )
            yield Record(place, BadRow(fault if cells else _UNCLOSED))
        else:
            pairs = enumerate(zip(names, cells, strict=False), 1)
            row = {name or f"unnamed_{at}": x for at, (name, x) in pairs if name or x.strip()}
            yield Record(place, row, event)


def _lines(text: TextIO, limit: int) -> Lines:
    for number, line in numbered_lines(text, limit):
        if isinstance(line, BadRow):
            # The lost line may open or close a quoted cell, so the next record cannot be found.
            raise BrokenFile(number, str(line))
        yield number, line


def _records(lines: Lines, header: _Header, limit: int) -> Iterator[Record]:
    """Each record's cells, which are none if its quotes are broken."""
    ahead, taken = list(islice(lines, 1)), list[tuple[int, str]]()
    if header.delimiter == "|" and ahead and _MARKDOWN_RULE.fullmatch(ahead[0][1]):
        for number, line in (each for each in lines if each[1] != ahead[0][1]):
            parts = re.split(r"(?<!\\)\|", line)
            yield Record(f"line {number}", [part.strip().replace(r"\|", "|") for part in parts])
        return

    def feed(size: int = 0) -> Iterator[str]:
        while size <= limit + 1 and (line := ahead.pop() if ahead else next(lines, None)):
            taken.append(line)
            size += len(line[1])
            yield line[1]

    dialect = csv.reader((), delimiter=header.delimiter, skipinitialspace=header.padded).dialect
    while ahead := ahead or list(islice(lines, 1)):
        taken.clear()
        try:
            cells = next(csv.reader(feed(), dialect, strict=True)) or [""]
        except csv.Error:
            cells = []
        (number, first), own = taken[0], [line for _, line in taken]
        if is_text := _are_quotes_text(own, cells, header):
            cells = first.removesuffix("\n").split(header.delimiter)
            ahead += reversed(taken[1:])
        elif sum(map(len, own)) > limit + 1:
            raise BrokenFile(number, str(too_large(limit)))
        elif not cells and len(own) > 1:
            raise BrokenFile(number, _UNCLOSED)
        yield Record(f"line {number}", cells, "quotes_as_text" if is_text and own[1:] else None)


def _are_quotes_text(lines: list[str], cells: list[str], header: _Header) -> bool:
    """As in `"Hi," she said<TAB>Hello`. Many programs write TSV with no quoting at all."""
    if header.delimiter != "\t":
        return header.delimiter == _NO_DELIMITER and not cells and len(lines) == 1
    rows, tabs = [line for line in lines if line.strip()], len(header.names) - 1
    are_rows = all(line.count("\t") == tabs for line in rows)
    if len(cells) <= tabs:
        return are_rows or len(lines) == 1
    # Both readings fit. An indented line is rather part of a cell.
    is_cell = header.quotes or any(line[0].isspace() and line[0] != rows[0][0] for line in rows)
    return len(rows) > 1 and are_rows and not is_cell


def _find_header(lines: Lines, options: DataOptions) -> _Header | None:
    """The first line that, under some delimiter, names usable columns. None if there is no text."""
    lone, faults = None, list[tuple[bool, int, str]]()
    above: dict[tuple[str, int], int] = {}  # since the last empty row: unusable headers' widths
    for number, line in islice(dropwhile(lambda x: x[1].isspace(), lines), _LINES_ABOVE_HEADER):
        if line.startswith("```") and not lone:
            raise BrokenFile(number, "the table is inside a Markdown code fence. Remove the fence.")
        if not line.strip().strip(_DELIMITERS) or re.match(r'"?sep=', line):
            above.clear()
            continue
        present = sorted((d for d in _DELIMITERS if d in line), key=line.count, reverse=True)
        for delimiter in present or [_NO_DELIMITER]:
            names = list(
                map(fold, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            )
            padded = line.count(delimiter + " ") == line.count(delimiter) > 0
            header, width = _Header(number, names, delimiter, padded), sum(map(bool, names))
            # As opposed to a title or a sentence with a comma in it.
            is_names = width > 1 and not padded and all(map(_NAME.fullmatch, names))
            try:
                used = find_columns(tuple(names), options).used.values()
            except BadRow as fault:
                faults.append((not is_names, number, f"expected a header row, but {fault}"))
                above |= {(delimiter, len(names)): width} if is_names else {}
                continue
            if len(used) == 1 and above.get((delimiter, len(names)), 0) >= width:
                continue  # a row under such a header, with a cell that happens to say "text"
            for name in (name for name in used if names.count(name) > 1):
                raise BrokenFile(number, f"two columns are named {brief(name)}. Rename one.")
            if is_names or (width > 1 and not lone):
                return header
            lone = lone or header  # One word, such as "Text", is a title if a header comes next.
        if lone and lone.line < number:
            break
    if lone or not faults:
        return lone
    raise BrokenFile(*min(faults, key=lambda fault: fault[:2])[1:])
