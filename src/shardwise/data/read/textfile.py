"""Opening a text file however it was saved: compressed, in any Unicode form, with any line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from shardwise.data.read.records import BadRow, too_large
from shardwise.errors import UsageError

_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it with `zstd -d`",
    b"%PDF-": "a PDF. Extract its text",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\x00\udc80-\udcff]")


@contextmanager
def open_binary(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes. Failures to read or unpack them become messages that name the file."""
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or incomplete ({error})"
        raise UsageError(f"Cannot read {path}: {reason}.") from None


def decode(path: Path, file: BinaryIO, encoding: str | None = None) -> TextIO:
    """The text of `file`. Invalid bytes stay in it, for `undecodable` to find by line."""
    magic = _peek(file)
    for pattern, decompressor in _DECOMPRESSORS.items():
        if re.match(pattern, magic):
            file = decompressor(file)
    head = _peek(file)
    for start, what in _NOT_TEXT.items():
        if head.startswith(start):
            raise UsageError(f"{path} is {what}.")
    return io.TextIOWrapper(file, _encoding_of(head, encoding), errors="surrogateescape")


def read_text(path: Path) -> str:
    with open_binary(path) as file:
        text = decode(path, file).read()
    if found := _UNDECODED.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return text


def undecodable(text: str) -> tuple[int, BadRow] | None:
    """The first byte that is no text, if any: the number of line ends before it, and the fault."""
    found = _UNDECODED.search(text)
    if not found:
        return None
    line_ends = text.count("\n", 0, found.start())
    if found[0] == "\0":
        return line_ends, BadRow("there is a NUL byte, which is not text. Remove it.")
    return line_ends, BadRow(
        f"the byte 0x{ord(found[0]) & 0xFF:02x} is not text in the expected encoding. Save the "
        "file as UTF-8, or give --encoding (cp1252 for Western Windows and Excel)."
    )


def numbered_lines(text: TextIO, limit: int) -> Iterator[tuple[int, str | BadRow]]:
    """Each line or its fault. An overlong line is told before its rest is read, and never held."""
    number = 0
    while line := text.readline(limit + 1):
        number += 1
        if len(line) > limit and not line.endswith("\n"):
            yield number, too_large(limit)
            while line and not line.endswith("\n"):
                line = text.readline(limit)
        elif fault := undecodable(line):
            yield number, fault[1]
        else:
            # Files that were joined with `cat` have byte-order marks in the middle.
            yield number, line.removeprefix("\ufeff")


def _peek(file: BinaryIO) -> bytes:
    head = file.read(4096)
    file.seek(0)
    return head


def _encoding_of(head: bytes, given: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if given:
        return given
    # Without a mark, UTF-16 shows in the zero high bytes of its spaces, digits and punctuation.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
