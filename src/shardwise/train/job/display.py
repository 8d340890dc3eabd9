"""What a run shows while it trains."""

import contextlib
import datetime
import sys
from collections.abc import Callable, Iterator

from shardwise.console import progress
from shardwise.train.trainer import Record

_SECONDS_BETWEEN_LINES = 2.0


@contextlib.contextmanager
def showing_steps(steps: int) -> Iterator[Callable[[Record], None]]:
    seconds_a_step, held_out = 0.0, ""

    def update(record: Record) -> None:
        nonlocal seconds_a_step, held_out
        step, seconds = record["step"], record["seconds"]
        seconds_a_step = 0.7 * (seconds_a_step or seconds) + 0.3 * seconds
        if "eval_loss" in record:
            held_out = f"  held out {record['eval_loss']:.4f}"
        left = datetime.timedelta(0, round((steps - step) * seconds_a_step))
        text = (
            f"step {step}/{steps}  loss {record['loss']:.4f}{held_out}  "
            f"{record['tokens_per_s']:,.0f} tokens/s  {left} left"
        )
        show(step, steps, text, now=step == steps or "eval_loss" in record)

    with progress(sys.stdout, first=0, every=_SECONDS_BETWEEN_LINES) as show:
        yield update
