"""What is told of a run, in the process that asked for it. Only the first rank reports."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from shardwise.console import byte_progress, say
from shardwise.train.job.metrics import MetricsLog
from shardwise.train.job.report.display import showing_steps, validation_line
from shardwise.train.job.report.trackers import Trackers
from shardwise.train.job.run import Run
from shardwise.train.job.stopping import Ending
from shardwise.train.trainer import Record

Callback = Callable[[Record], object]
"""It gets each step's metrics, and returns True to stop the run."""


class Reporter:
    def __init__(
        self, run: Run, callbacks: Sequence[Callback] = (), on_step: Callback | None = None
    ) -> None:
        """`callbacks` are the user's."""
        self._run, self._callbacks, self._on_step = run, callbacks, on_step
        self.error: BaseException | None = None
        """What a callback raised. It waits until the step is saved."""
        self._trackers: Trackers | None = None
        # A terminal has room for one live bar.
        self._bar, self._doing = contextlib.ExitStack(), ""
        self._show: Callable[..., None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._bar.close()
        if self._trackers:
            self._trackers.close(has_failed=bool(kind or self.error))

    def progress(self, doing: str, done: int, total: int, unit: str | None = None) -> None:
        self._turn_to(doing, lambda: byte_progress(doing, unit))
        self._show(done, total)

    def begin(self, step: int) -> None:
        """`step` is the last that is done."""
        self._bar.close()
        if step:
            say(f"Resuming from step {step}.")
        if step < self._run.steps:
            self._run.folder.mark_finished(None)
        self._log = MetricsLog(self._run.folder.metrics, step)
        self._trackers = Trackers(self._run, step)

    def validated(self, before_training: Record) -> None:
        if before_training:
            say(f"step 0/{self._run.steps}  {validation_line(before_training)}")

    def step(self, record: Record) -> Ending | None:
        """Why a callback stops the run, if one does."""
        assert self._trackers
        self._log.append(record)
        if self._on_step:
            self._on_step(record)
        self._turn_to("steps", lambda: showing_steps(self._run.steps))
        self._show(record)
        self._trackers.log(record)
        try:
            answers = [callback(copy.deepcopy(record)) for callback in self._callbacks]
        except BaseException as error:  # It is the user's own, and may be `sys.exit`.
            self.error = error
            return Ending.CALLBACK_RAISED
        return Ending.CALLBACK if any(map(_is_true, answers)) else None

    def has_callbacks(self) -> bool:
        return bool(self._callbacks)

    def sync(self) -> None:
        self._log.sync()

    def _turn_to(self, doing: str, bar: Callable[[], Any]) -> None:
        if doing != self._doing:
            self._bar.close()
            self._doing, self._show = doing, self._bar.enter_context(bar())


class Silent:
    """The reporter of the other ranks."""

    def __getattr__(self, _name: str) -> Callable[..., Any]:
        return lambda *_, **__: None


def _is_true(answer: Any) -> bool:
    """Only a truth counts: `lambda metrics: file.write(...)` returns a number."""
    is_array = isinstance(answer, np.generic | np.ndarray | torch.Tensor)
    return (answer.tolist() if is_array else answer) is True
