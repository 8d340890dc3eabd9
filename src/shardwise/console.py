"""All that Shardwise shows to people: messages and progress.

Text from files and their names passes through here, so this is where it is made harmless. The
reader may go away, as after `| head` or a lost terminal, and that never ends the work.
"""

import contextlib
import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TextIO, cast

from rich import progress as bars
from rich.console import Console
from rich.filesize import decimal

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FIRST_LINE_SECONDS, _NEXT_LINE_SECONDS = 1.0, 10.0


def _printable(text: str) -> str:
    """Text with escapes in place of whatever a terminal would act on, but for newline and tab."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str, *, green: bool = False) -> None:
    """A result, on standard output."""
    outlet, text = _Outlet(sys.stdout), _printable(message)
    is_coloured = green and outlet.isatty() and not os.environ.get("NO_COLOR")
    outlet.write(f"\x1b[32m{text}\x1b[0m\n" if is_coloured else f"{text}\n")


def remark(message: str) -> None:
    """What is no part of the result, on standard error."""
    _Outlet(sys.stderr).write(f"{_printable(message)}\n")


def warn(message: str) -> None:
    remark(f"warning: {message}")


def flush() -> None:
    """Also what other libraries have printed."""
    for stream in (sys.stdout, sys.stderr):
        _Outlet(stream).write("")


class Show(Protocol):
    def __call__(self, done: int, total: int, text: str, *, now: bool = False) -> None: ...


@contextlib.contextmanager
def progress(stream: TextIO, *, first: float, every: float) -> Iterator[Show]:
    """A live bar on a terminal. A log gets a line after `first` seconds, and then now and then."""
    outlet, due = _Outlet(stream), time.monotonic() + first
    columns = bars.BarColumn(bar_width=20), bars.TextColumn("{task.description}", markup=False)
    console = Console(file=cast(TextIO, outlet), highlight=False, force_jupyter=False)
    bar = bars.Progress(*columns, console=console, transient=True)
    task, is_live = bar.add_task("", total=None), outlet.isatty()

    def show(done: int, total: int, text: str, *, now: bool = False) -> None:
        nonlocal due
        bar.update(task, completed=done, total=total, description=text)
        if now or (not is_live and time.monotonic() >= due):
            due = time.monotonic() + every
            console.out(text)

    with bar if is_live else contextlib.nullcontext():
        yield show


@contextlib.contextmanager
def byte_progress(doing: str, unit: str | None = None) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of the bytes done and the bytes in all, or of another `unit`."""
    started = time.monotonic()

    def update(done: int, total: int) -> None:
        if done:
            left = (time.monotonic() - started) * (total - done) / done
            whole = f"{total:,} {unit}" if unit else decimal(total)
            show(done, total, f"{doing}: {done / total:.0%} of {whole}, {left:.0f} s left")

    with progress(sys.stderr, first=_FIRST_LINE_SECONDS, every=_NEXT_LINE_SECONDS) as show:
        yield update


class _Outlet(io.TextIOBase):
    """A standard stream that cannot fail. Python has None for one that was closed at the start."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def write(self, text: str) -> int:
        if self._stream is not None:
            try:
                spelled = text.encode(self.encoding, "backslashreplace").decode(self.encoding)
                self._stream.write(spelled)
                self._stream.flush()
            except OSError:
                # What stays in the stream's buffer would fail again at exit, and set the status.
                with contextlib.suppress(OSError), open(os.devnull, "wb") as void:  # noqa: PTH123
                    os.dup2(void.fileno(), self._stream.fileno())
        return len(text)
