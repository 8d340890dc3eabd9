"""Options from a config file and from keywords, checked against the options' dataclasses."""

import json
import numbers
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from shardwise.data import DataOptions, read_config
from shardwise.errors import UsageError, did_you_mean
from shardwise.options import flags_of, pick
from shardwise.paths import StrPath
from shardwise.train.options import DTYPES, TrainOptions

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_HINTS = {
    field.name: hints[field.name]
    for cls in (TrainOptions, DataOptions)
    for hints in [typing.get_type_hints(cls)]
    for field in flags_of(cls)
}
_DTYPE_NAMES = {str(dtype): name for name, dtype in DTYPES.items()}
_LENGTHS = ("steps", "epochs")


def merged_values(config: StrPath | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's options, overridden by those given. A None there unsets the file's."""
    values = read_options(Path(config)) if config else {}
    if any(given.get(name) is not None for name in _LENGTHS):
        values = {key: value for key, value in values.items() if key not in _LENGTHS}
    return {key: value for key, value in values.items() if key not in given} | _checked(given, "")


def merged_options(
    config: StrPath | None, given: Mapping[str, Any]
) -> tuple[TrainOptions, DataOptions]:
    values = merged_values(config, given)
    return pick(TrainOptions, values), pick(DataOptions, values)


def read_options(path: Path) -> dict[str, Any]:
    as_text = {name for name, hint in _HINTS.items() if _is_text(hint)}
    return _checked(read_config(path, as_text=as_text), f"{path}: ")


def _checked(values: Mapping[str, Any], place: str) -> dict[str, Any]:
    for key in (key for key in values if key not in _HINTS):
        hint = did_you_mean(key, _HINTS) or " The keys are the flags that --help lists."
        raise UsageError(f"{place}{key!r} is not an option.{hint}")
    given = {key: value for key, value in values.items() if value is not None}
    return {key: _converted(value, _HINTS[key], place + key) for key, value in given.items()}


def _is_text(hint: Any) -> bool:
    return hint in (str, Path) or any(map(_is_text, typing.get_args(hint)))


def _converted(value: Any, hint: Any, place: str) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        (hint,) = set(typing.get_args(hint)) - {type(None)}
    if typing.get_origin(hint) is tuple:
        if isinstance(value, dict):
            return tuple(f"{name}={json.dumps(item, default=str)}" for name, item in value.items())
        value = value.tolist() if hasattr(value, "tolist") else value
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_converted(item, str, place) for item in items)
    if typing.get_origin(hint) is Literal:
        choices, value = typing.get_args(hint), _DTYPE_NAMES.get(str(value), value)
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
        return str(value) if isinstance(value, str | numbers.Real | os.PathLike) else None
    if kind is int and isinstance(value, numbers.Integral):
        return int(value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if kind is float else int(number) if number.is_integer() else None
