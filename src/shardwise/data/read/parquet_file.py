"""Parquet, of which only the columns that a sample may need are read."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shardwise.data.columns import is_needed
from shardwise.data.options import DataOptions
from shardwise.data.records import Record, Unusable, too_large, without_nulls
from shardwise.errors import UsageError

_BATCH_ROWS = 16  # Each may be as large as a record can be.


def read_parquet(path: Path, file: BinaryIO, options: DataOptions) -> Iterator[Record]:
    try:
        from pyarrow import ArrowInvalid, parquet
    except ImportError:
        raise UsageError(f"Reading {path} needs pyarrow. Run: pip install pyarrow") from None
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except ArrowInvalid as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from None
    limit, number = options.max_record_chars, 0
    names = table.schema_arrow.names
    wanted = tuple(f"{name}." for name in names if is_needed(name, options))
    # Python has no nanoseconds, and only a tool's arguments could put a time in a sample.
    leaves = [
        leaf.path
        for leaf in table.schema
        if f"{leaf.path}.".startswith(wanted)
        if "nanoseconds" not in str(leaf.logical_type) or "arguments" in leaf.path
    ]
    unread = {
        name: None if is_needed(name, options) else Unusable(f"the column {name!r} was not read")
        for name in names
    }
    for batch in table.iter_batches(_BATCH_ROWS, columns=leaves, use_threads=False):
        may_hold_large = batch.nbytes > limit
        for index, row in enumerate(batch.to_pylist(maps_as_pydicts="strict")):
            number += 1
            cells = unread | {name: without_nulls(cell) for name, cell in row.items()}
            is_large = may_hold_large and batch.slice(index, 1).nbytes > limit
            yield Record(f"row {number}", too_large(limit) if is_large else cells)
