"""Plain text, of any length."""

import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from shardwise.data.options import DataOptions
from shardwise.data.read.textfile import blank_run, numbered_lines, undecodable
from shardwise.data.records import BadRow, BrokenFile, Record, too_large
from shardwise.data.samples import Text

# Tokenizers need about 100 bytes of memory for each character that they are given at once.
BLOCK = 1 << 19
# Places where tokenizers split anyway, best first: the start of a line, the space before a word.
_CUTS = (re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)"))


def read_plain(text: TextIO, options: DataOptions) -> Iterator[Record]:
    if options.text_unit == "file":
        return _read_whole(text, options.max_record_chars)
    return _read_units(text, options.max_record_chars, by_line=options.text_unit == "line")


def blocks(chunks: Iterable[str]) -> Iterator[Text]:
    """One document, given in chunks of `BLOCK` characters, as parts that can be tokenized apart."""
    held, opens = "", True
    for chunk in chunks:
        if len(held) >= BLOCK and chunk.strip():
            found = _CUTS[0].match(held) or _CUTS[1].match(held)
            cut = found.end() if found else len(held)
            yield Text(held[:cut], opens=opens, closes=False)
            held, opens = held[cut:], False
        held += chunk
    yield Text(held, opens=opens)


def _read_whole(text: TextIO, limit: int) -> Iterator[Record]:
    def chunks() -> Iterator[str]:
        blank = 0
        while chunk := text.read(BLOCK):
            blank = blank_run(blank, chunk, limit, line) if chunk.isspace() else 0
            yield chunk

    line = 1
    for block in blocks(chunks()):
        if fault := undecodable(block.text):
            raise BrokenFile(line + fault[0], str(fault[1]))
        body = re.sub(r"\A\s*\n", "", block.text) if block.opens else block.text
        yield Record(f"line {line}", block._replace(text=body.rstrip() if block.closes else body))
        line += block.text.count("\n")


def _read_units(text: TextIO, limit: int, by_line: bool) -> Iterator[Record]:
    held: list[str] = []
    first = size = 0
    for number, line in numbered_lines(text, limit):
        if isinstance(line, BadRow):
            yield Record(f"line {number}", line)
            continue
        if line.strip():
            first, size = (first, size + len(line)) if held else (number, len(line))
            if size > limit + 1:
                raise BrokenFile(first, str(too_large(limit)))
            held.append(line)
        if held and (by_line or not line.strip()):
            yield Record(f"line {first}", Text("".join(held).rstrip()))
            held = []
    if held:
        yield Record(f"line {first}", Text("".join(held).rstrip()))
