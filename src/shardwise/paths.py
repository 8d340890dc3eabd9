"""Paths as users type them."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user. Path's own method raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
