"""What a run shows while it trains: a live bar on a terminal, plain lines elsewhere."""

import contextlib
import datetime
import math
import sys
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from shardwise.train.trainer import Record

_SECONDS_BETWEEN_LINES = 2.0


def say(message: str) -> None:
    # A closed pipe, as after `| head` or a lost terminal, must not end the run.
    with contextlib.suppress(OSError):
        print(message, flush=True)


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"warning: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing_progress(done: int, steps: int) -> Iterator[Callable[[Record], None]]:
    status = _Status(steps)
    if not sys.stdout.isatty():
        yield status.print_line
        return
    columns = (MofNCompleteColumn(), BarColumn(bar_width=20), TextColumn("{task.description}"))
    with Progress(*columns) as progress:
        task = progress.add_task("", total=steps, completed=done)
        yield lambda record: progress.update(
            task, completed=record["step"], description=status.describe(record)
        )


class _Status:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._seconds_a_step: float | None = None
        self._eval_loss: float | None = None
        self._printed_at = -math.inf

    def describe(self, record: Record) -> str:
        seconds = record["seconds"]
        self._seconds_a_step = 0.7 * (self._seconds_a_step or seconds) + 0.3 * seconds
        self._eval_loss = record.get("eval_loss", self._eval_loss)
        left = datetime.timedelta(0, round((self._steps - record["step"]) * self._seconds_a_step))
        held_out = "" if self._eval_loss is None else f"  held out {self._eval_loss:.4f}"
        return (
            f"loss {record['loss']:.4f}{held_out}  {record['tokens_per_s']:,.0f} tokens/s  "
            f"{left} left"
        )

    def print_line(self, record: Record) -> None:
        text, now = self.describe(record), time.monotonic()
        is_due = now - self._printed_at >= _SECONDS_BETWEEN_LINES
        if is_due or record["step"] == self._steps or "eval_loss" in record:
            say(f"step {record['step']}/{self._steps}  {text}")
            self._printed_at = now
