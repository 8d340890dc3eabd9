"""JSON Lines, JSON arrays and objects one after another, all read a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from shardwise.data.read.records import (
    BadRow,
    BrokenFile,
    Record,
    brief,
    fold,
    too_large,
    without_repeats,
)
from shardwise.data.read.textfile import numbered_lines, undecodable

_CHUNK = 1 << 16
_WRAPPERS = ("data", "rows", "records", "examples", "samples", "train")
_NOT_SPACE = re.compile(r"\S")
# Not strict: a raw tab or line end in a string can mean only itself.
_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, strict=False)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except BadRow:
        raise
    except (ValueError, RecursionError) as error:
        raise BadRow(_explain(error)) from None


def read_json(text: TextIO, limit: int) -> Iterator[Record]:
    by_line = _is_one_record_a_line(text.read(_CHUNK), text, limit)
    text.seek(0)
    for record in _read_lines(text, limit) if by_line else _Stream(text, limit).records():
        yield from _unwrapped(record)


def _unwrapped(record: Record) -> Iterator[Record]:
    """Exports often put the rows in a list under one key: `{"version": 1, "data": [...]}`."""
    fields = record.value if isinstance(record.value, dict) else {}
    # Beside other text, such a list is more likely a row's own metadata.
    if any(isinstance(value, str) and fold(key) != "version" for key, value in fields.items()):
        fields = {}
    lists = [(key, value) for key, value in fields.items() if isinstance(value, list)]
    if len(lists) == 1 and fold(lists[0][0]) in _WRAPPERS and _are_rows(lists[0][1]):
        for number, row in enumerate(lists[0][1], 1):
            yield Record(f"{record.place}, item {number}", row)
    else:
        yield record


def _are_rows(items: list[Any]) -> bool:
    """As opposed to the messages of one chat."""
    first = items[0] if items else None
    return isinstance(first, dict) and not {"role", "from"} & set(map(fold, first))


def _explain(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"not usable JSON: {error}."
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    where = f"at {brief(rest)}" if rest else "at the end"
    return f"not valid JSON: {error.msg.removesuffix(' at')} {where}."


def _is_one_record_a_line(head: str, text: TextIO, limit: int) -> bool:
    """Judged so that a damaged first line still leaves the file one of lines, with one bad row."""
    head = head.lstrip()
    if "\n" not in head:
        head += text.readline(limit) + text.read(_CHUNK)
    first, _, rest = head.partition("\n")
    if not first.startswith(("[", "{")):
        return True
    if first.startswith("["):
        return first.rstrip().endswith("]") and rest.lstrip().startswith(("[", "{"))
    if first.strip() == "{":
        return False
    return not rest.strip() or first.rstrip().endswith("}") or rest.lstrip("\n").startswith("{")


def _read_lines(text: TextIO, limit: int) -> Iterator[Record]:
    for number, line in numbered_lines(text, limit):
        if isinstance(line, BadRow):
            yield Record(f"line {number}", line)
        elif line.strip():
            try:
                value = parse_json(line.strip().removesuffix(","))
            except BadRow as fault:
                value = BadRow(f"{fault} Expected one JSON object a line.")
            yield Record(f"line {number}", value)


class _Stream:
    """Values that may span lines. Holds one record and one chunk of the file at a time."""

    def __init__(self, text: TextIO, limit: int) -> None:
        self._text = text
        self._limit = limit
        self._buffer = ""
        self._at = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        while char := self._peek():
            if char == "[":
                yield from self._array()
            else:
                yield self._record()

    def _array(self) -> Iterator[Record]:
        self._advance(self._at + 1)
        number = previous_line = 0
        while self._peek() != "]":
            number, line = number + 1, self._line
            record = self._record()
            # In a file that is all one line, the line says nothing.
            item = f", item {number}" if line == previous_line else ""
            yield record._replace(place=record.place + item)
            previous_line = line
            if self._peek() == ",":
                self._advance(self._at + 1)
            elif self._peek() != "]":
                found = brief(self._peek()) if self._peek() else "the end of the file"
                raise BrokenFile(self._line, f"expected ',' or ']', but found {found}.")
        self._advance(self._at + 1)

    def _record(self) -> Record:
        end = self._find_end()
        source, line = self._buffer[self._at : end], self._line
        self._advance(end)
        if fault := undecodable(source):
            return Record(f"line {line + fault[0]}", fault[1])
        try:
            return Record(f"line {line}", parse_json(source))
        except BadRow as bad:
            return Record(f"line {line}", bad)

    def _find_end(self) -> int:
        """Where the next value ends. An error may mean only that its rest is still to be read."""
        decoder = json.JSONDecoder(strict=False)
        while True:
            try:
                _, end = decoder.raw_decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                self._read_on_or_raise(error)
                continue
            if end - self._at > self._limit:
                raise BrokenFile(self._line, str(too_large(self._limit)))
            if end < len(self._buffer) or not self._read_more():
                return end

    def _read_on_or_raise(self, error: Exception) -> None:
        at = getattr(error, "pos", self._at)
        line = self._line + self._buffer.count("\n", self._at, at)
        may_be_cut = "Unterminated" in str(error) or len(self._buffer) - at < 16
        if may_be_cut and len(self._buffer) - self._at > self._limit:
            raise BrokenFile(self._line, str(too_large(self._limit))) from None
        if not may_be_cut or not self._read_more():
            raise BrokenFile(line, _explain(error)) from None

    def _peek(self) -> str:
        """Moves to the next character that is not white space and returns it; "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of one long record linear.
        more = self._text.read(max(_CHUNK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
