"""JSON Lines, JSON arrays and objects one after another, all read a record at a time.

The parser is Python's own, since streaming ones refuse the NaN that Python and pandas write.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from shardwise.data.read.textfile import blank_run, undecodable
from shardwise.data.records import (
    TOO_DEEP,
    BadRow,
    BrokenFile,
    Record,
    Spelled,
    as_object,
    brief,
    fold,
    too_large,
)

_CHUNK = 1 << 16
_WRAPPERS = ("data", "rows", "records", "examples", "samples", "train")
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_AFTER = re.compile(r"[^\S\n]*([\n,\[\]{\ufeff]|\Z)")
_LINE_OF_A_LIST = re.compile(r"\[.*\][^\S\n]*\n\s*[\[{]")
# Not strict: a raw tab or line end in a string can mean only itself.
_DECODER = json.JSONDecoder(object_pairs_hook=as_object, parse_float=Spelled, strict=False)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _explained(error) from None


def read_json(text: TextIO, limit: int) -> Iterator[Record]:
    head = text.read(_CHUNK).lstrip()
    if head.startswith("[") and "\n" not in head:
        head += text.readline(limit) + text.read(_CHUNK)
    # If each line is a list, it is one chat's messages.
    has_arrays = head.startswith("[") and not _LINE_OF_A_LIST.match(head)
    text.seek(0)
    return (row for each in _values(text, limit, has_arrays) for row in _unwrapped(each))


def _values(text: TextIO, limit: int, has_arrays: bool) -> Iterator[Record]:
    buffer, at, line, previous_line, blank = "", 0, 1, 0, 0
    item: int | None = None  # the count so far, inside an array
    while True:
        space = next(_BETWEEN.finditer(buffer, at))[0]
        at, line = at + len(space), line + space.count("\n")
        blank = blank_run(blank, space, limit, line)
        if has_arrays and buffer.startswith("[" if item is None else "]", at):
            at, item = at + 1, 0 if item is None else None
            continue
        value, end = _decode(buffer, at)
        # A value near the end may be cut off. Doubling keeps the repeated parsing linear.
        wants_more = len(buffer) - end < 16 and len(buffer) - at <= limit
        if wants_more and (more := text.read(max(_CHUNK, len(buffer) - at))):
            buffer, at = buffer[at:] + more, 0
            continue
        if at == len(buffer):
            break
        if end - at > limit:
            value, end = too_large(limit), at
        place, blank = f"line {line}", 0
        if item is not None:
            item += 1
            place += f", item {item}" * (line == previous_line)
        if not isinstance(value, BadRow):
            fault = undecodable(buffer[at:end])
            yield Record(f"line {line + fault[0]}", fault[1]) if fault else Record(place, value)
        elif item is not None or buffer.startswith("{\n", at):
            raise BrokenFile(line + buffer.count("\n", at, min(end, len(buffer) - 1)), str(value))
        else:
            yield Record(place, BadRow(f"{value} Expected one JSON object a line."))
            while (end := buffer.find("\n", at)) < 0 and buffer:
                buffer, at = text.read(_CHUNK), 0
            end = max(end, 0)
        previous_line, line, at = line, line + buffer.count("\n", at, end), end
    if item is not None:
        raise BrokenFile(line, "expected ',' or ']', but found the end of the file.")


def _decode(buffer: str, at: int) -> tuple[Any, int]:
    """The value or its fault, and how far the parser came."""
    try:
        value, end = _DECODER.raw_decode(buffer, at)
        if not _AFTER.match(buffer, end):
            raise json.JSONDecodeError("Extra data", buffer, end)
    except (ValueError, RecursionError) as error:
        is_open = str(error).startswith("Unterminated")
        return _explained(error), len(buffer) if is_open else getattr(error, "pos", at)
    return value, end


def _explained(error: Exception) -> BadRow:
    if not isinstance(error, json.JSONDecodeError):
        reason = TOO_DEEP if isinstance(error, RecursionError) else f"{error}."
        return BadRow(f"not usable JSON: {reason}")
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    where = f"at {brief(rest)}" if rest else "at the end"
    return BadRow(f"not valid JSON: {error.msg.removesuffix(' at')} {where}.")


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
