"""Progress of tokenizing, on stderr."""

import sys
import time


class Progress:
    """One line that is redrawn on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, total_bytes: int) -> None:
        self._total = max(1, total_bytes)
        self._is_terminal = sys.stderr.isatty()
        self._started = self._shown = time.monotonic()
        self._width = 0

    def update(self, done_bytes: int, samples: int) -> None:
        now = time.monotonic()
        if now - self._shown < (0.2 if self._is_terminal else 10):
            return
        self._shown = now
        share = max(1, done_bytes) / self._total
        left = (now - self._started) * (1 - share) / share
        self._show(f"Tokenizing: {share:.0%}, {samples:,} samples, {left:,.0f} s left")

    def finish(self, samples: int) -> None:
        self._show(f"Tokenized {samples:,} samples in {time.monotonic() - self._started:.1f} s")

    def close(self) -> None:
        if self._width:
            print(file=sys.stderr)

    def _show(self, line: str) -> None:
        if self._is_terminal:
            print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            print(line, file=sys.stderr, flush=True)
