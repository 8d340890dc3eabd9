"""Telling a file's type, and reading it with the reader for that type."""

import contextlib
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from shardwise.data.columns import find_columns
from shardwise.data.options import DataOptions, FileType
from shardwise.data.read.json_file import read_json
from shardwise.data.read.parquet_file import read_parquet
from shardwise.data.read.plain_file import read_plain
from shardwise.data.read.table_file import read_table
from shardwise.data.read.textfile import decode, open_binary
from shardwise.data.records import BadRow, BrokenFile, Record, fold
from shardwise.errors import UsageError

TYPES: dict[str, FileType] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "parquet",
}
_AFTER_TYPE = r"([.-]\d+(-of-\d+)?)?(\.txt)?(\.(gz|gzip|bz2|xz|zstd?|zip))?"
# What a spreadsheet calls "Unicode Text" is a table with tabs, in a .txt file.
_TABLE_HEADER = re.compile(
    r'(?i)(?=.*\t)(.*\t)?"?(prompt|instruction|messages|conversations|text)"?(\t|\n|$)'
)


def type_by_name(name: str) -> FileType | None:
    """The type may be followed by a shard's number, Notepad's ".txt" or a compression."""
    found = re.search(rf"({'|'.join(map(re.escape, TYPES))}){_AFTER_TYPE}$", name.lower())
    return TYPES[found[1]] if found else None


def file_type(path: Path, options: DataOptions) -> FileType:
    if options.file_type:
        return options.file_type
    # A file that is asked for by name is read even if it is a copy, such as a.csv.bak.
    named = type_by_name(path.name) or type_by_name(path.stem)
    with open_binary(path) as file:
        if named == "parquet" or file.read(4) == b"PAR1":
            return "parquet"
        if named not in (None, "text"):
            return named
        file.seek(0)
        text = decode(path, file, options.encoding)
        head = text.read(1 << 16).lstrip()
        text.seek(0)
        is_json = re.match(r'(\[\s*)?\{\s*"', head)
        if is_json and _are_rows(read_json(text, options.max_record_chars), options):
            return "json"
    has_named_columns = options.named_columns and _are_rows(
        read_table(io.StringIO(head), options), options
    )
    if has_named_columns or _TABLE_HEADER.match(head):
        return "csv"
    if named is None:
        raise UsageError(
            f"Cannot tell what type of file {path} is. End its name in one of "
            f"{', '.join(TYPES)}, or give --file-type."
        )
    return named


def _are_rows(records: Iterator[Record], options: DataOptions) -> bool:
    """Prose may open like JSON or a table. Rows all parse, or one of them is a sample."""
    values = []
    with contextlib.suppress(BrokenFile):
        for record in islice(records, 10):
            values.append(record.value)
            if isinstance(record.value, dict):
                with contextlib.suppress(BadRow):
                    return bool(find_columns(tuple(map(fold, record.value)), options))
    return bool(values) and not any(isinstance(value, BadRow) for value in values)


def read_records(path: Path, kind: FileType, options: DataOptions) -> Iterator[tuple[Record, int]]:
    """Each record, with the number of the file's bytes that have been read so far."""
    with open_binary(path) as file:
        # The text stays referenced here, since collecting it would close the file.
        text = None if kind == "parquet" else decode(path, file, options.encoding)
        if text is None:
            records = read_parquet(path, file, options)
        elif kind == "json":
            records = read_json(text, options.max_record_chars)
        else:
            records = (read_table if kind == "csv" else read_plain)(text, options)
        for record in records:
            yield record, file.tell()
