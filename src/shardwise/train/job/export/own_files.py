"""The files that a run has put in its folder for its user. It replaces these and no others."""

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardwise.checkpoint.engine.files import Extent, crc32
from shardwise.console import warn

# One of these that is left over would be loaded in place of new weights.
WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_RECORD = ".written.json"


class OwnFiles:
    """Kept in the folder as each file's path, with the checksums that it may have."""

    def __init__(self, root: Path) -> None:
        self._root, self._path = root, root / _RECORD
        self.is_recorded = self._path.exists()
        self._sums: dict[str, list[int]] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._sums = {k: list(v) for k, v in dict(json.loads(self._path.read_bytes())).items()}

    def adopt(self, paths: list[Path]) -> None:
        """For what a run wrote before runs kept this record."""
        self._sums |= {self._name(path): [_checksum(path)] for path in paths if path.is_file()}
        self._save()

    def under(self, folder: Path) -> list[Path]:
        return [path for name in self._sums if (path := self._root / name).is_relative_to(folder)]

    def is_unchanged(self, path: Path) -> bool:
        name = self._name(path)
        return name in self._sums and path.is_file() and _checksum(path) in self._sums[name]

    @contextlib.contextmanager
    def replacing(self, target: Path, known: Mapping[str, int] | None = None) -> Iterator[Path]:
        """Yields a path at which to make a file or a folder, whose files then go to `target`.

        If the block puts all files' checksums in `known`, by name, they are not read again.
        """
        # Inside a folder that exists, which may be a link to another disk.
        workspace = (target if target.is_dir() else self._root) / f".{target.name}.export"
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir()
        try:
            yield (staged := workspace / target.name)
            self._move(staged, target, known or {})
        finally:
            shutil.rmtree(workspace, ignore_errors=True)

    def _move(self, staged: Path, target: Path, known: Mapping[str, int]) -> None:
        # On a network file system, a listing may lack what other machines have just written.
        listed = (path for path in (staged, *staged.rglob("*")) if path.is_file())
        files = {staged / name: checksum for name, checksum in known.items()}
        files = files or {path: _checksum(path) for path in listed}
        new = {target / path.relative_to(staged): path for path in sorted(files)}
        sums = {path: files[source] for path, source in new.items()}
        rivals = {path for path in target.glob("*") if WEIGHTS.fullmatch(path.name)}
        old = set(self.under(target))
        for path in sorted({*new, *old, *rivals}):
            is_own = not path.exists() or self.is_unchanged(path)
            if not is_own and (path in new or path in rivals):
                if not (path.is_file() and _checksum(path) == sums.get(path)):
                    _set_aside(path)
            elif is_own and path not in new:
                path.unlink(missing_ok=True)
        # While files move, either version is the run's own.
        for path, checksum in sums.items():
            self._sums.setdefault(self._name(path), []).append(checksum)
        self._save()
        if not target.exists():
            staged.rename(target)
        else:
            for path, source in new.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                source.replace(path)
        for path in old:
            del self._sums[self._name(path)]
        self._sums |= {self._name(path): [checksum] for path, checksum in sums.items()}
        self._save()

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _save(self) -> None:
        draft = self._path.with_suffix(".partial")
        draft.write_text(json.dumps(self._sums, indent=1) + "\n")
        draft.replace(self._path)


def _checksum(path: Path) -> int:
    return crc32(Extent.of(path).stream())


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.kept-{copy}") for copy in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    warn(f"{path} is not as this run wrote it, so it is kept as {kept.name}.")
