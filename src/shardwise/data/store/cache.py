"""Where tokenized data is kept, so that it is built once and never seen half built."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from shardwise.data.store.dataset import Dataset
from shardwise.errors import UsageError
from shardwise.paths import cache_folder


def default_cache_dir() -> Path:
    return cache_folder() / "data"


def load_or_build(folder: Path, build: Callable[[Path], None]) -> Dataset:
    """Of several processes that ask at once, one builds and the others wait for it."""
    if (dataset := _load(folder)) is not None:
        return dataset
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The system frees the lock of a process that is killed.
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            print("Waiting for another process that is tokenizing this data", file=sys.stderr)
            held = lock.acquire()
        with held:
            if _load(folder) is None:
                _build_whole(folder, build)
    except OSError as error:
        raise UsageError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. Set "
            "SHARDWISE_CACHE to a writable folder with enough room."
        ) from None
    return Dataset(folder)


def _load(folder: Path) -> Dataset | None:
    try:
        return Dataset(folder)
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
