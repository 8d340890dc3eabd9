"""`--keep-best`: which checkpoint has the lowest validation loss."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from shardwise.checkpoint import DamagedCheckpoint, open_training
from shardwise.console import say, warn
from shardwise.train.job.metrics import as_points, read_metrics
from shardwise.train.job.run import Run


def best_checkpoint(run: Run) -> tuple[float, int] | None:
    """With --keep-best: the lowest validation loss that a checkpoint has, and its step."""
    key, stored = run.validation_key(), _validations(run) if run.options.keep_best else ()
    return min(((x["loss"], step) for step, x in stored if x.get("key") == key), default=None)


def spared_step(run: Run) -> int | None:
    """A resume that leaves the option out must not cost the run its best checkpoint."""
    if best := best_checkpoint(run):
        return best[1]
    return next((step for step, each in _validations(run) if each.get("is_best")), None)


def export_best(run: Run, last: int, export: Callable[[int], None]) -> None:
    """Exports the best step that is whole, or the last if there is no best."""
    loss, step = best_checkpoint(run) or (None, last)
    try:
        export(step)
    except DamagedCheckpoint as error:
        if step == last:
            raise
        kept = run.folder.set_aside(step).name
        warn(f"The best checkpoint, of step {step}, is damaged: {error} It is kept as {kept}.")
        export_best(run, last, export)
    else:
        if loss is not None:
            _tell_of_best(run, step, loss)


def _tell_of_best(run: Run, step: int, loss: float) -> None:
    say(f"The export is of step {step}, whose validation loss is {loss:.4f}.")
    points = (point for record in read_metrics(run.folder.metrics) for point in as_points(record))
    lowest, at = min([(loss, step), *((x["eval_loss"], n) for n, x in points if "eval_loss" in x)])
    if lowest < loss:
        when = f"at step {at}, which has no checkpoint" if at else "before training"
        warn(f"The validation loss was lower {when}: {lowest:.4f}.")


def _validations(run: Run) -> Iterator[tuple[int, dict[str, Any]]]:
    """Newest first."""
    for step in run.folder.saved_steps():
        with contextlib.suppress(DamagedCheckpoint):
            yield step, open_training(run.folder.checkpoint(step)).state.get("validation", {})
