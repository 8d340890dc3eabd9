"""The one kind of error that is the user's to fix."""

import difflib
import importlib.util
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the value, the rule that it breaks and the fix.

    The command line prints it without a traceback and exits with status 2.
    """


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message: the closest choice, or nothing if none is close."""
    closest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""


def require(module: str, extra: str, what: str) -> None:
    """Refuses `what` if the package that it needs is not installed."""
    if not importlib.util.find_spec(module):
        raise UsageError(
            f"{what} needs the package {module}. Install Shardwise's `{extra}` extra, as with "
            f"pip install '.[{extra}]' in its clone."
        )
