"""A cell's value as the kind of thing that a sample needs: text, a list, an object or a truth."""

import ast
import math
from typing import Any

from shardwise.data.read.json_file import parse_json
from shardwise.data.records import BadRow, Spelled, as_object, brief, fold

_TRUTHS = {"true": True, "false": False}
# Python's parser takes about 10 kB for each.
_MOST_PYTHON_OBJECTS = 20_000


def is_absent(value: Any) -> bool:
    """pandas writes an empty cell as NaN, the one value that differs from itself."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value


def fold_keys(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"expected {what} to be an object, but found {brief(value)}.")
    return as_object((fold(str(key)), item) for key, item in value.items())


def as_text(value: Any, what: str) -> str:
    """A string, or a number as it was written."""
    if isinstance(value, str):
        return value
    if isinstance(value, Spelled):
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    found = "null" if value is None else brief(value)
    raise BadRow(f"expected {what} to be text, but found {found}.")


def as_number(value: Any) -> bool | float | None:
    """A truth or a number, which a table holds as text. None for anything else."""
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            return _TRUTHS.get(value.strip().lower())
    return value if isinstance(value, int | float) else None


def unpacked(value: Any, what: str) -> Any:
    """A list or an object, which a table's cell holds as JSON or, from pandas, as Python."""
    if is_absent(value):
        return None
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as fault:
        if value.count("{") > _MOST_PYTHON_OBJECTS:
            raise BadRow(
                f"{what} is {fault} As Python, it is past the limit of {_MOST_PYTHON_OBJECTS:,} "
                "objects."
            ) from None
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            is_numpy = "}\n {" in value or "} {" in value or "array(" in value
            hint = " NumPy's printed form cannot be read back: save with to_json." * is_numpy
            raise BadRow(
                f"expected {what} to be a list or an object; it is {fault}{hint}"
            ) from None


def as_list(value: Any, what: str) -> list[Any]:
    items = unpacked(value, what)
    if items is not None and not isinstance(items, list):
        raise BadRow(f"expected {what} to be a list, but found {brief(items)}.")
    return items or []
