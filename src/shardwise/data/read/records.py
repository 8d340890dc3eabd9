"""What every reader yields, and how a fault in one row is told."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from shardwise.errors import UsageError

_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
)


class BadRow(UsageError):
    """A fault of one row, after which reading can go on. Whoever catches it adds the place."""


class BrokenFile(Exception):
    """No later record can be found, so skipping cannot help. Holds a line number and a message."""


class Record(NamedTuple):
    place: str  # "line 7"
    value: Any  # a BadRow if the record could not be read


class TableRow(dict[str, str]):
    """Every cell is a string, so one that spells a list may be a list."""


@lru_cache(maxsize=4096)
def fold(key: str) -> str:
    """A key without the differences that people do not mean: case, edge space, `-` for `_`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise BadRow(f"the key {brief(key)} appears twice. Remove one.")
        values[key] = value
    return values


def brief(value: Any) -> str:
    """A value from the data, short and safe enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def printable(text: str) -> str:
    """Text with escapes in place of whatever a terminal would act on, but for newline and tab."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def too_large(limit: int) -> BadRow:
    return BadRow(
        f"the record is over the limit of {limit // 1_000_000} MB. Check for a missing line end "
        "or closing quote, or raise --max-record-mb."
    )
