"""Requests to save and stop."""

import contextlib
import enum
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


class Ending(enum.IntEnum):
    """Of several reasons, the highest counts."""

    FINISHED = enum.auto()
    STOP_AT = enum.auto()
    TIME_LIMIT = enum.auto()
    CALLBACK = enum.auto()
    SIGNAL = enum.auto()
    CALLBACK_RAISED = enum.auto()


@dataclass(frozen=True)
class Outcome:
    step: int
    ending: Ending


def abandon(_signal: int) -> NoReturn:
    """Outside the loop there is nothing to save: every write is whole or absent."""
    raise KeyboardInterrupt


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Sends stop signals to `handler`, those too that arrived while they were blocked.

    A second Ctrl-C does not wait: it raises KeyboardInterrupt.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupts = 0

    def on_signal(number: int, _frame: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:
            raise KeyboardInterrupt
        handler(number)

    # Under nohup, the run is meant to outlive its terminal.
    ignored = signal.SIGHUP if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else None
    before = {each: signal.signal(each, on_signal) for each in STOP_SIGNALS if each != ignored}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, old in before.items():
            signal.signal(number, old)
