"""What `train` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrainResult:
    """A run that has finished, or that has saved and stopped.

    Attributes:
        metrics: a dict for each step so far, those before a resume included.
        model: the folder for transformers. None if it was not exported.
        adapter: the folder for PEFT. None without LoRA, or if it was not exported.
        step: the last step that is done.
        best_step: with `keep_best`, the step that has the lowest validation loss.
        stopped: None after the last step, and else "stop_at", "time_limit" or "callback".
    """

    metrics: list[dict[str, Any]] = field(repr=False)
    model: Path | None
    adapter: Path | None
    step: int
    best_step: int | None
    stopped: str | None
