"""What every reader yields, and how a fault in one row is told."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from shardwise.errors import UsageError
from shardwise.options import MOST_DEPTH

TOO_DEEP = f"values are nested past the limit of {MOST_DEPTH} levels."


class BadRow(UsageError):
    """A fault of one row, after which reading can go on. Whoever catches it adds the place."""


class NoSamples(UsageError):
    """Data of which nothing carries loss."""


class BrokenFile(Exception):
    """No later record can be found, so skipping cannot help. Holds a line number and a message."""


class Record(NamedTuple):
    place: str  # "line 7"
    value: Any  # a BadRow if the record could not be read
    event: str | None = None  # for the report


class Unusable:
    """Stands for a value that cannot be had. It spoils a row only if the row needs it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return f"that {self._reason}"

    def __str__(self) -> NoReturn:
        raise BadRow(f"{self._reason}.")

    __bool__ = __str__


class Spelled(float):
    """A number that remembers its digits, since the answer 3.10 is not the answer 3.1."""

    def __init__(self, text: str) -> None:
        self.text = text


@lru_cache(maxsize=1 << 16)
def fold(key: str) -> str:
    """A key without the differences that people do not mean: case, edge space, `-` for `_`."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def as_object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        is_clash = key in values and values[key] != value
        values[key] = Unusable(f"the key {brief(key)} appears twice") if is_clash else value
    return values


def without_nulls(value: Any, but: tuple[str, ...] = (), depth: int = 0) -> Any:
    """Arrow gives each object the keys of all the others, as nulls that templates would print."""
    if depth > MOST_DEPTH:
        raise BadRow(TOO_DEEP)
    if isinstance(value, dict):
        kept = (key for key, item in value.items() if item is not None or key in but)
        return {key: without_nulls(value[key], but, depth + 1) for key in kept}
    return [without_nulls(x, but, depth + 1) for x in value] if isinstance(value, list) else value


def brief(value: Any) -> str:
    """A value from the data, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def too_large(limit: int) -> BadRow:
    return BadRow(
        f"the record is over the limit of {limit // 1_000_000} MB. Check for a missing line end "
        "or closing quote, or raise --max-record-mb."
    )
