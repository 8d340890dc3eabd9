"""Paths as users type them."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user. Path's own method raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    if chosen := os.environ.get("SHARDWISE_CACHE"):
        return expanded(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwise"
