"""A run's output folder: where things lie, and who may write there."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.checkpoint.native.training import MANIFEST
from shardwise.errors import UsageError
from shardwise.locks import locked
from shardwise.train.job.metrics import are_own_metrics

_STEP = re.compile(r"step-(\d{8,})")
# A checkpoint has such a name while it is being written or removed, and no reader sees it.
_INCOMPLETE = ".{}.partial"


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.checkpoints = root / "checkpoints"
        self.metrics = root / "metrics.jsonl"
        self.model = root / "model"
        self.adapter = root / "adapter"
        self.base = root / "base"
        self.trial = self.checkpoints / _INCOMPLETE.format("step-trial")
        self.picture = root / "training.png"
        self.events = root / "tensorboard"
        self.reference = root / "reference"
        self.tracked = root / ".trackers.json"
        self.finished = root / "finished.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        """Newest first."""
        names = (_STEP.fullmatch(path.name) for path in self.checkpoints.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def prune(self, keep: int, spared: int | None = None) -> None:
        for path in map(self.checkpoint, {*self.saved_steps()[keep:]} - {spared or 0}):
            _keep_others_files(path)
            path.rename(path.with_name(_INCOMPLETE.format(path.name)))
        self.remove_incomplete()

    def remove_incomplete(self) -> None:
        for path in self.checkpoints.glob(_INCOMPLETE.format("*step-*")):
            shutil.rmtree(path, ignore_errors=True)

    def set_aside(self, step: int) -> Path:
        """Keeps a damaged checkpoint, under a name that no run will resume from."""
        path, copy = self.checkpoint(step), 1
        while (target := path.with_name(f"{path.name}.damaged-{copy}")).exists():
            copy += 1
        return path.rename(target)

    def mark_finished(self, export: dict[str, Any] | None) -> None:
        """Records what was exported. None says that the export no longer matches the run."""
        if export is None:
            self.finished.unlink(missing_ok=True)
        else:
            self.finished.write_text(json.dumps(export) + "\n")

    def has_finished(self, export: dict[str, Any]) -> bool:
        try:
            return json.loads(self.finished.read_bytes()) == export
        except (OSError, ValueError):
            return False

    def check_usable(self) -> None:
        """As far as that shows without writing anything."""
        nearest = next(path for path in (self.root, *self.root.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UsageError(f"--out {self.root} cannot be used: {nearest} is not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"--out {self.root} cannot be used: {nearest} is not writable.")

    def check_own(self) -> None:
        """Refuses a file of another program's where the run would write its own."""
        for path, is_own in ((self.metrics, are_own_metrics), (self.finished, _is_own_record)):
            if path.exists() and not (path.is_file() and is_own(path)):
                raise UsageError(
                    f"{path} holds what no run of Shardwise wrote, and this one would replace it. "
                    "Move it away, or choose another --out."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        def refuse(holder: str) -> None:
            raise UsageError(
                f"{self.root} is in use by another run ({holder}). "
                "Wait for it, stop it, or choose another --out."
            )

        with contextlib.ExitStack() as held:
            try:
                self.root.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(self.root / ".lock", refuse))
            except OSError as error:
                raise UsageError(
                    f"--out {self.root} cannot be used as a folder: {error.strerror}."
                ) from error
            yield


def _is_own_record(path: Path) -> bool:
    """A crash may leave it empty."""
    text = path.read_bytes().strip(b"\0")
    return not text or bool(
        re.fullmatch(rb'\{"step": \d+, "export_dtype": "\w+"(, "merged": false)?\}\s*', text)
    )


def _keep_others_files(checkpoint: Path) -> None:
    """Moves all that its manifest does not list to a folder beside it."""
    own: set[str] = set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        own = {MANIFEST, *json.loads((checkpoint / MANIFEST).read_bytes())["files"]}
    for path in [path for path in checkpoint.rglob("*") if not path.is_dir()]:
        if (name := path.relative_to(checkpoint).as_posix()) not in own:
            kept = checkpoint.with_name(f"{checkpoint.name}.kept") / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.rename(kept)
