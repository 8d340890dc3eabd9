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
    seconds_a_step = 0.0

    def update(record: Record) -> None:
        nonlocal seconds_a_step
        step, seconds = record["step"], record["seconds"]
        seconds_a_step = 0.7 * (seconds_a_step or seconds) + 0.3 * seconds
        left = datetime.timedelta(0, round((steps - step) * seconds_a_step))
        accuracy = f"  accuracy {record['accuracy']:.2f}" if "accuracy" in record else ""
        text = (
            f"step {step}/{steps}  loss {record['loss']:.4f}{accuracy}  lr {record['lr']:.1e}  "
            f"grad norm {record['grad_norm']:.3g}  {record['tokens_per_s']:,.0f} tokens/s  "
            f"{record['peak_memory_bytes'] / 2**30:.1f} GiB  {left} left"
        )
        show(step, steps, text, now=step == steps or "eval_loss" in record)
        if "eval_loss" in record:
            show(step, steps, f"step {step}/{steps}  {validation_line(record)}", now=True)
            show(step, steps, text)

    with progress(sys.stdout, first=0, every=_SECONDS_BETWEEN_LINES) as show:
        yield update


def validation_line(record: Record) -> str:
    shown = (name for name in record if name.startswith(("eval_loss", "eval_accuracy")))
    return "validation " + "  ".join(f"{name[5:]} {record[name]:.4f}" for name in shown)
