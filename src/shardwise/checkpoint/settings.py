"""Reading settings that people also edit by hand."""

import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.errors import UsageError
from shardwise.options import MOST_DEPTH

T = TypeVar("T")
_SIZE_LIMIT = 1 << 31


def read_json(file: Extent) -> dict[str, Any]:
    """A JSON object, in UTF-8, 16 or 32, with or without a byte order mark."""
    try:
        value = json.loads(file.read())
    except UsageError:
        raise
    except RecursionError:
        raise DamagedCheckpoint(
            f"{file.label} is nested past the limit of {MOST_DEPTH} levels. Correct it."
        ) from None
    except ValueError as error:
        raise DamagedCheckpoint(f"{file.label} is not valid JSON: {error}. Correct it.") from None
    if not isinstance(value, dict):
        raise DamagedCheckpoint(f"{file.label} must hold one JSON object, {{...}}. Correct it.")
    return value


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


@dataclass(frozen=True)
class Settings:
    """Typed access by key. A null counts as absent, and a number may be spelled as text."""

    values: Mapping[str, Any]
    label: str

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def first(self, *spellings: str) -> str:
        """The spelling that is in use, or else the first."""
        return next((key for key in spellings if self.get(key) is not None), spellings[0])

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise self.refusal(key, "a number, not negative")
        return number

    def size(self, key: str, default: int | None = None, *, limit: int = _SIZE_LIMIT) -> int:
        """A whole number, which may be 0 only where that is the default."""
        lowest = 0 if default == 0 else 1
        try:
            number = self.number(key, default)
        except UsageError:
            number = -1.0
        if not (number.is_integer() and lowest <= number <= limit):
            raise self.refusal(key, f"a whole number, from {lowest} to the limit of {limit:,}")
        return int(number)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if isinstance(value, str):
            value = {"true": True, "false": False}.get(value.strip().lower())
        if value not in (True, False):
            raise self.refusal(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.refusal(key, "text")
        return value.strip()

    def choice(self, key: str, meanings: Mapping[str, T], default: str | None = None) -> T:
        lowered = {name.lower(): meaning for name, meaning in meanings.items()}
        text = self.text(key, default).lower()
        if text not in lowered:
            raise self.refusal(key, f"one of {', '.join(meanings)}")
        return lowered[text]

    def section(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.refusal(key, "a mapping")
        return Settings(values, f"{key} in {self.label}")

    def unusual(self, neutral: Mapping[str, Any]) -> tuple[str, ...]:
        """The settings of `neutral` that are given another value here."""
        return tuple(
            self.quote(key)
            for key, usual in neutral.items()
            if (self.get(key, usual) or None) != (usual or None)
        )

    def quote(self, *keys: str) -> str:
        given = (key for key in keys if key in self.values)
        return ", ".join(f"{key}={reprlib.repr(self.values[key])}" for key in given)

    def refusal(self, key: str, rule: str) -> UsageError:
        found = f"gives {self.quote(key)}" if key in self.values else f"lacks {key}"
        return UsageError(f"{self.label} {found}, which must be {rule}. Correct it there.")
