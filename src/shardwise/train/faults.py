"""How a run fails through no mistake in its options."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import UsageError


class RunFailed(RuntimeError):
    """The run cannot go on. Its last checkpoint is whole, and the message gives the cause."""


@contextlib.contextmanager
def writing(what: str, path: Path) -> Iterator[None]:
    """Names the place of a failed write, such as one to a full disk."""
    try:
        yield
    except OSError as error:
        raise RunFailed(
            f"Could not write {what} in {path}: {error.strerror or error}. Earlier checkpoints "
            "are whole. Mend that, then run the same command again."
        ) from error


def describe_failure(error: Exception, rank: int, timeout: float) -> Exception:
    """The error as the user should see it: a traceback only if its cause is not understood."""
    # torch's pipeline wraps what a stage raises.
    if cause := next((x for x in (error, error.__cause__) if isinstance(x, UsageError)), None):
        return UsageError(str(cause))
    if isinstance(error, RunFailed):
        return error
    details = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, RuntimeError) and any(
        words in details.lower() for words in ("timed out", "wait timeout")
    ):
        return RunFailed(
            f"The run stalled: rank {rank} waited {timeout:g} seconds for another rank. "
            "If a step or a save can take that long, raise --timeout."
        )
    return RunFailed(f"Rank {rank} raised {type(error).__name__}: {error}\n\n{details}")
