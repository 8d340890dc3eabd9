"""Requests to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)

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
