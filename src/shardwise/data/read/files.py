"""Finding the data files, and reading each with the reader for its type."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from shardwise.data.options import DataOptions, FileType
from shardwise.data.read.json_file import read_json
from shardwise.data.read.plain_file import read_plain
from shardwise.data.read.records import BrokenFile, Record, too_large
from shardwise.data.read.table_file import read_table
from shardwise.data.read.textfile import decode, open_binary
from shardwise.errors import UsageError, did_you_mean
from shardwise.paths import expanded

_TYPES: dict[str, FileType] = {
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
_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|dataset_infos?)(\.\w+)?|(state|dataset_dict)\.json|~\$.*"
)
_ARROW_HINT = " Export what save_to_disk wrote with the dataset's to_parquet or to_json."
# What a spreadsheet calls "Unicode Text" is a table with tabs, in a .txt file.
_TABLE_HEADER = re.compile(r'(?i)(.*\t)?"?(prompt|instruction|messages|conversations|text)"?(\t|$)')


def find_files(paths: Sequence[Path], options: DataOptions) -> tuple[list[Path], list[Path]]:
    """The files to read, and the files in the given folders that are passed over."""
    if not paths:
        raise UsageError("No data was given. Name a file or a folder.")
    files: list[Path] = []
    passed_over: list[Path] = []
    for path in map(expanded, paths):
        if path.is_dir():
            inside = _visible_files(path)
            data = [file for file in inside if _is_data(file, options)]
            if not data:
                hint = _ARROW_HINT * any(file.suffix == ".arrow" for file in inside)
                raise UsageError(f"{path} holds no data file ({', '.join(_TYPES)}).{hint}")
            files += data
            passed_over += sorted(set(inside) - set(data))
        elif path.is_file():
            files.append(path)
        elif path.exists():
            raise UsageError(f"{path} is not a regular file. Save the data to a file first.")
        else:
            beside = map(str, path.parent.glob("*"))
            raise UsageError(f"{path} does not exist.{did_you_mean(str(path), beside)}")
    return files, passed_over


def file_type(path: Path, options: DataOptions) -> FileType:
    if options.file_type:
        return options.file_type
    # A file that is asked for by name is read even if it is a copy, such as a.csv.bak.
    named = _type_by_name(path.name) or _type_by_name(path.stem)
    with open_binary(path) as file:
        if named == "parquet" or file.read(4) == b"PAR1":
            return "parquet"
        file.seek(0)
        head = decode(path, file, options.encoding).read(4096).lstrip()
    if named in (None, "text"):
        first_line = head.partition("\n")[0]
        if re.match(r'(\[\s*)?\{\s*"', head):
            return "json"
        if "\t" in first_line and _TABLE_HEADER.match(first_line):
            return "csv"
    if named is None:
        raise UsageError(
            f"Cannot tell what type of file {path} is. End its name in one of "
            f"{', '.join(_TYPES)}, or give --file-type."
        )
    return named


def read_records(path: Path, kind: FileType, options: DataOptions) -> Iterator[tuple[Record, int]]:
    """Each record, with the number of the file's bytes that have been read so far."""
    with open_binary(path) as file:
        # The text stays referenced here, since collecting it would close the file.
        text = None if kind == "parquet" else decode(path, file, options.encoding)
        try:
            if text is None:
                records = _read_parquet(path, file, options.max_record_chars)
            elif kind == "json":
                records = read_json(text, options.max_record_chars)
            else:
                records = (read_table if kind == "csv" else read_plain)(text, options)
            for record in records:
                yield record, file.tell()
        except BrokenFile as fault:
            raise UsageError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None


def _visible_files(folder: Path) -> list[Path]:
    found = []
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith((".", "__")):
            found += _visible_files(entry) if entry.is_dir() else [entry]
    return found


def _is_data(path: Path, options: DataOptions) -> bool:
    has_type = bool(options.file_type or _type_by_name(path.name))
    return has_type and not _NOT_DATA.fullmatch(path.name)


def _type_by_name(name: str) -> FileType | None:
    """The type may be followed by a shard's number, Notepad's ".txt" or a compression."""
    found = re.search(rf"({'|'.join(map(re.escape, _TYPES))}){_AFTER_TYPE}$", name.lower())
    return _TYPES[found[1]] if found else None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls that templates print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _read_parquet(path: Path, file: BinaryIO, limit: int) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise UsageError(f"Reading {path} needs pyarrow. Run: pip install pyarrow") from None
    number = 0
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            may_hold_large = batch.nbytes > limit
            for index, row in enumerate(batch.to_pylist(maps_as_pydicts="strict")):
                number += 1
                cells = {name: _without_nulls(cell) for name, cell in row.items()}
                is_large = may_hold_large and batch.slice(index, 1).nbytes > limit
                yield Record(f"row {number}", too_large(limit) if is_large else cells)
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from None
