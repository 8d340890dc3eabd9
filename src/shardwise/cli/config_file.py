"""A config file as option values: its keys and types checked against the options' dataclasses."""

import dataclasses
import json
import types
import typing
from pathlib import Path
from typing import Any, Literal

from shardwise.data import read_config
from shardwise.errors import UsageError, did_you_mean

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def read_options(path: Path, *classes: type) -> dict[str, Any]:
    hints = {
        field.name: typing.get_type_hints(cls)[field.name]
        for cls in classes
        for field in dataclasses.fields(cls)
    }
    options = {}
    as_text = {name for name, hint in hints.items() if _is_text(hint)}
    for key, value in read_config(path, as_text=as_text).items():
        if key not in hints:
            hint = did_you_mean(key, hints) or " The keys are the flags that --help lists."
            raise UsageError(f"{path}: {key!r} is not an option.{hint}")
        if value is not None:
            options[key] = _converted(value, hints[key], f"{path}: {key}")
    return options


def _is_text(hint: Any) -> bool:
    return hint in (str, Path) or any(map(_is_text, typing.get_args(hint)))


def _converted(value: Any, hint: Any, place: str) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        (hint,) = set(typing.get_args(hint)) - {type(None)}
    if typing.get_origin(hint) is tuple:
        if isinstance(value, dict):
            return tuple(f"{name}={json.dumps(item, default=str)}" for name, item in value.items())
        items = value if isinstance(value, list) else [value]
        return tuple(_converted(item, str, place) for item in items)
    if typing.get_origin(hint) is Literal:
        choices = typing.get_args(hint)
        if str(value).lower() not in choices:
            raise UsageError(f"{place} is {value!r}, but must be one of {', '.join(choices)}.")
        return str(value).lower()
    if hint is Path:
        return Path(_converted(value, str, place))
    converted = _scalar(value, hint)
    if converted is None:
        raise UsageError(f"{place} is {value!r}, but must be {_KINDS[hint]}.")
    return converted


def _scalar(value: Any, kind: type) -> Any:
    """None if the value is not of that kind. A number in quotes, or 1e3 steps, is taken."""
    if kind is bool:
        return {"true": True, "false": False}.get(str(value).lower())
    if isinstance(value, bool):
        return None
    if kind is str:
        return str(value) if isinstance(value, str | int) else None
    if kind is int and isinstance(value, int):
        return value
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if kind is float else int(number) if number.is_integer() else None
