"""Patterns over dotted parameter and module names."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

T = TypeVar("T")


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern` is the whole name or its last components. `*` stands for any text."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def lookup(table: Mapping[str, T], name: str) -> T | None:
    """The entry under the name itself, or else under the first pattern that matches it."""
    if name in table:
        return table[name]
    return next((entry for pattern, entry in table.items() if matches(name, pattern)), None)
