"""A run's output folder: where things lie, and who may write there."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise.errors import UsageError
from shardwise.locks import locked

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
        self.picture = root / "training.png"
        self.events = root / "tensorboard"
        self._finished = root / "finished.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        """Newest first."""
        names = (_STEP.fullmatch(path.name) for path in self.checkpoints.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def prune(self, keep: int) -> None:
        for path in map(self.checkpoint, self.saved_steps()[keep:]):
            path.rename(path.with_name(_INCOMPLETE.format(path.name)))
        self.remove_incomplete()

    def remove_incomplete(self) -> None:
        for path in self.checkpoints.glob(_INCOMPLETE.format("step-*")):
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
            self._finished.unlink(missing_ok=True)
        else:
            self._finished.write_text(json.dumps(export) + "\n")

    def has_finished(self, export: dict[str, Any]) -> bool:
        try:
            return self.model.is_dir() and json.loads(self._finished.read_bytes()) == export
        except (OSError, ValueError):
            return False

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
