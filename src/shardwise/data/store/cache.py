"""Where tokenized data is kept, so that it is built once and never seen half built."""

import shutil
from collections.abc import Callable
from pathlib import Path

from shardwise.console import remark
from shardwise.data.store.dataset import Dataset
from shardwise.errors import UsageError
from shardwise.locks import locked
from shardwise.paths import cache_folder


def default_cache_dir() -> Path:
    return cache_folder() / "data"


def load_or_build(folder: Path, build: Callable[[Path], None]) -> Dataset:
    """Of several processes that ask at once, one builds and the others wait for it."""
    if (dataset := _load(folder)) is not None:
        return dataset
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), _say_why_we_wait):
            if _load(folder) is None:
                _build_whole(folder, build)
    except OSError as error:
        raise UsageError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. Set "
            "SHARDWISE_CACHE to a writable folder with enough room."
        ) from None
    return Dataset(folder)


def _say_why_we_wait(holder: str) -> None:
    remark(f"Waiting for {holder}, which is tokenizing this data")


def _load(folder: Path) -> Dataset | None:
    try:
        return Dataset(folder, verify=True)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _build_whole(folder: Path, build: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (folder, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
