"""Requests to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

RUN_AGAIN = 75
"""The exit status of a run that was interrupted and lost nothing: EX_TEMPFAIL of sysexits.h."""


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

    before = [signal.signal(number, on_signal) for number in STOP_SIGNALS]
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, old in zip(STOP_SIGNALS, before, strict=True):
            signal.signal(number, old)
