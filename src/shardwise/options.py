"""Fields of dataclasses that are also flags and keys of a config file."""

import math
from collections.abc import Mapping
from dataclasses import Field, field, fields
from typing import Any, TypeVar, cast

from shardwise.errors import UsageError

T = TypeVar("T")

MOST_RANKS = 1 << 16
MOST_DEPTH = 100
"""Levels of lists and objects in a record or a file of settings."""


def option(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    most: float = math.inf,
    below: float = math.inf,
    alters_result: bool = False,
) -> Any:
    """A number has `least`, and `check_ranges` then holds it to its bounds."""
    bounds = None if least is None else (least, most, below)
    return field(
        default=default, metadata={"help": help, "bounds": bounds, "alters_result": alters_result}
    )


def flags_of(options: Any) -> list[Field[Any]]:
    """The fields of a dataclass that its user sets."""
    return [each for each in fields(options) if "help" in each.metadata]


def check_ranges(options: Any) -> None:
    for each in flags_of(options):
        value, bounds = getattr(options, each.name), each.metadata["bounds"]
        if value is None or bounds is None:
            continue
        least, most, below = bounds
        if not (least <= value <= most and value < below):
            rule = f"at least {least:g}" + f" and below {below:g}" * (below < math.inf)
            rule += f" and at most {most:,}" * (most < math.inf)
            fault = "is past the limit. It must" if value > most else "must"
            raise UsageError(f"{flag(each.name)} {value} {fault} be a finite number, {rule}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def pick(cls: type[T], given: Mapping[str, Any]) -> T:
    """The dataclass, made from those of the given values that are its fields."""
    names = {field.name for field in fields(cast(Any, cls))}
    return cls(**{name: value for name, value in given.items() if name in names})
