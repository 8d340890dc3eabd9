"""Progress of a long copy, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console
from rich.filesize import decimal

_FIRST_LINE_SECONDS, _NEXT_LINE_SECONDS = 1.0, 10.0


@contextlib.contextmanager
def showing_progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the bytes done and in all: a bar on a terminal, and lines in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _lines(doing)
        return
    columns = (bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn())
    with bars.Progress(
        doing, *columns, bars.TimeRemainingColumn(), console=console, transient=True
    ) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _lines(doing: str) -> Callable[[int, int], None]:
    due = time.monotonic() + _FIRST_LINE_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due and total:
            due = time.monotonic() + _NEXT_LINE_SECONDS
            print(f"{doing}: {done / total:.0%} of {decimal(total)}", file=sys.stderr, flush=True)

    return report
