"""How a run fails through no mistake in its options."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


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
