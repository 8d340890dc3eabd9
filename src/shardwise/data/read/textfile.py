"""Opening a text file however it was saved: compressed, in any Unicode form, with any line ends."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from xopen import xopen

from shardwise.data.records import BadRow, BrokenFile, too_large
from shardwise.errors import UsageError

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"%PDF-": "a PDF. Extract its text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_UNDECODED = re.compile("[\x00\udc80-\udcff]")
MOST_SETTINGS = 1_000_000
"""Characters of a config file or a template."""


@contextmanager
def open_binary(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes. Any failure while it is open becomes a message that names the file."""
    try:
        # By descriptor, since a name would make xopen trust its ending over the content.
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
            yield file
    except UsageError:
        raise
    except BrokenFile as fault:
        raise UsageError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None
    except Exception as error:  # Each decompressor has classes of its own.
        reason = getattr(error, "strerror", None) or f"it is damaged or incomplete ({error})"
        raise UsageError(f"Cannot read {path}: {reason}.") from error


def decode(path: Path, file: BinaryIO, encoding: str | None = None) -> TextIO:
    """The text of `file`. Invalid bytes stay in it, for `undecodable` to find by line."""
    stream = xopen(file, "rb", threads=0)
    head = stream.read(32)
    stream.seek(0)
    for start, what in _NOT_TEXT.items():
        if head.startswith(start):
            raise UsageError(f"{path} is {what}.")
    found = json.detect_encoding(head)
    chosen = found if found in _WITH_MARK else encoding or found
    return io.TextIOWrapper(stream, chosen, errors="surrogateescape")


def read_text(path: Path) -> str:
    with open_binary(path) as file:
        text = decode(path, file).read(MOST_SETTINGS + 1)
    if len(text) > MOST_SETTINGS:
        raise UsageError(f"{path} is over the limit of {MOST_SETTINGS:,} characters for settings.")
    if fault := undecodable(text):
        raise UsageError(f"{path}, line {fault[0] + 1}: this is not UTF-8 text. Save it as UTF-8.")
    return text


def undecodable(text: str) -> tuple[int, BadRow] | None:
    """The first byte that is no text, if any: the number of line ends before it, and the fault."""
    if not (found := _UNDECODED.search(text)):
        return None
    return text.count("\n", 0, found.start()), BadRow(
        f"the byte 0x{ord(found[0]) & 0xFF:02x} is not text in the expected encoding. Save the "
        "file as UTF-8, or give --encoding (cp1252 for Western Windows and Excel)."
    )


def numbered_lines(text: TextIO, limit: int) -> Iterator[tuple[int, str | BadRow]]:
    """Each line or its fault. An overlong line is told before its rest is read, and never held."""
    number = blank = 0
    while line := text.readline(limit + 1):
        number += 1
        blank = blank_run(blank, line, limit, number) if line.isspace() else 0
        if len(line) > limit and not line.endswith("\n"):
            yield number, too_large(limit)
            while line and not line.endswith("\n"):
                line = text.readline(limit)
        elif fault := undecodable(line):
            yield number, fault[1]
        else:
            # Files that were joined with `cat` have byte-order marks in the middle.
            yield number, line.removeprefix("\ufeff")


def blank_run(before: int, space: str, limit: int, line: int) -> int:
    """Its length with `space` added. A small compressed file can hold any amount of it."""
    if before + len(space) > limit:
        raise BrokenFile(line, f"white space runs on, and {too_large(limit)}")
    return before + len(space)
