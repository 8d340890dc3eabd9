"""Making a folder or a file appear whole or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import UsageError
from shardwise.locks import locked


@contextlib.contextmanager
def atomic_folder(target: str | os.PathLike[str], *, force: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which becomes `target` if the block ends without an error."""
    with atomic_path(target, force=force) as folder:
        folder.mkdir()
        yield folder


@contextlib.contextmanager
def atomic_path(target: str | os.PathLike[str], *, force: bool = False) -> Iterator[Path]:
    """Yields a path for the block to create, which then becomes `target`.

    The path is in `.NAME.partial` beside the target, a folder that also serves as scratch space. If
    a killed process leaves it behind, the next attempt at the same target clears it.
    """
    target = Path(target).resolve()
    _require_movable(target)
    _require_free(target, force)
    with _workspace(target) as workspace:
        _require_free(target, force)
        staged = workspace / "new"
        yield staged
        for path in (*staged.rglob("*"), staged):
            _sync(path)
        _require_free(target, force)
        if target.is_dir() or (target.exists() and staged.is_dir()):
            target.rename(workspace / "old")
        staged.replace(target)
        _sync(target.parent)


def _require_movable(target: Path) -> None:
    """A mount point cannot be renamed, and a shell would be left in a deleted folder."""
    if not target.is_dir():
        return
    is_mount = os.path.ismount(target)
    if is_mount or Path.cwd().is_relative_to(target):
        what = "is a mount point" if is_mount else "is or holds the working directory"
        raise UsageError(
            f"{target} {what}, so it cannot be replaced as a whole. "
            f"Name a new path within it, such as {target / 'converted'}."
        )


def _require_free(target: Path, force: bool) -> None:
    if target.exists() and not force and not (target.is_dir() and not any(target.iterdir())):
        what = "it and delete all that it holds" if target.is_dir() else "it"
        raise UsageError(
            f"{target} exists already. Choose another name, or pass --force to replace {what}."
        )


@contextlib.contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    workspace = target.parent / f".{target.name}.partial"
    workspace.mkdir(parents=True, exist_ok=True)

    def refuse(_holder: str) -> None:
        raise UsageError(
            f"Another process is writing {target}. Wait for it, or choose another name."
        )

    with locked(workspace / "lock", refuse):
        try:
            _clear(workspace, target)
            yield workspace
        finally:
            _clear(workspace, target)
            shutil.rmtree(workspace, ignore_errors=True)
    with contextlib.suppress(OSError):
        workspace.rmdir()  # NFS keeps a deleted file in its folder until it is closed.


def _clear(workspace: Path, target: Path) -> None:
    old, staged = workspace / "old", workspace / "new"
    # Both are there only between the two renames that replace a folder.
    if old.exists() and staged.exists() and not target.exists():
        old.rename(target)
    for path in workspace.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != "lock":
            path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Not every file system can sync a folder.
        if error.errno != errno.EINVAL or not path.is_dir():
            raise
    finally:
        os.close(descriptor)
