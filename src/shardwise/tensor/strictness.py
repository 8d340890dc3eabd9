"""What happens when an op has no rule: one warning, or an error in strict mode."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from shardwise.errors import UsageError
from shardwise.rules.registry import Op, name_of


class _State(threading.local):
    strict = False


state = _State()
_warned: set[Op] = set()


@contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Inside the block, an op with no sharding rule raises rather than replicate its operands."""
    before, state.strict = state.strict, enabled
    try:
        yield
    finally:
        state.strict = before


def report_missing_rule(op: Op) -> None:
    problem = f"{name_of(op)} has no sharding rule for these arguments"
    fix = "Give it one with shardwise.declare_rule, or pass it `.full()` tensors."
    if state.strict:
        raise UsageError(f"{problem}, and strict mode forbids replicating its operands. {fix}")
    if op not in _warned:
        _warned.add(op)
        warnings.warn(f"{problem}, so its operands are replicated. {fix}", stacklevel=5)
