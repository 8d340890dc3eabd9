"""The error for a checkpoint whose bytes cannot be trusted."""

import contextlib
from collections.abc import Iterator

from shardwise.errors import UsageError


class DamagedCheckpoint(UsageError):
    """A file is missing, cut short or changed, or contradicts the rest of its checkpoint."""

    @staticmethod
    def because(reason: str) -> "DamagedCheckpoint":
        return DamagedCheckpoint(f"{reason}. Restore the checkpoint from a whole copy.")


@contextlib.contextmanager
def parsing(label: str, kind: str) -> Iterator[None]:
    """Whatever a parser raises on bytes that we did not write becomes a refusal of that file."""
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        detail = f"{type(error).__name__}: {str(error)[:300]}"
        raise DamagedCheckpoint.because(f"{label} is not a whole {kind} ({detail})") from error
