"""Work of any length, such as an export, which no rank may time out on.

While ranks work or wait, a thread of each tells the others how far it is, several times a second.
So no collective is ever long, and one rank's failure stops the rest.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from shardwise.errors import UsageError
from shardwise.train.faults import RunFailed
from shardwise.train.job.processes.diagnosis import Diagnosis

T = TypeVar("T")
Count = Callable[[int], None]
"""Called with how much is done so far."""
Job = Callable[[int, int, Count], T]
"""Does one share, given its number and how many there are."""

_POLL_SECONDS = 0.25


class Share(Protocol):
    def __call__(self, job: Job[T], count: Count, useful: int) -> list[T]:
        """Each share's result. `useful` is how many processes would be worth starting for it."""


@dataclass(frozen=True)
class Status:
    is_done: bool = False
    result: Any = None
    error: BaseException | None = None


def results_of(statuses: list[Status]) -> list[Any]:
    errors = [each.error for each in statuses if each.error]
    # An InterruptedError only follows from another rank's error.
    for error in sorted(errors, key=lambda error: isinstance(error, InterruptedError)):
        raise error
    return [each.result for each in statuses]


def do_share(job: Job[Any], diagnosis: Diagnosis, count: Count | None = None) -> list[Status]:
    """Every rank calls it. When it returns, none is at work any more."""
    stint = _Stint(None if dist.get_rank() else count)
    work = functools.partial(job, dist.get_rank(), dist.get_world_size(), stint.count)
    return stint.end(_attempt(work, diagnosis))


def lead(work: Callable[[Share], T], diagnosis: Diagnosis) -> T:
    """Every rank calls it. The first runs `work`, and the others do their share of its jobs."""
    stint = _Stint()

    def share(job: Job[Any], count: Count, useful: int) -> list[Any]:
        nonlocal stint
        try:
            statuses = stint.end(Status(True, _Order(job)))
            if not any(each.error for each in statuses):
                statuses = do_share(job, diagnosis, count)
        finally:
            stint = _Stint()
        return results_of(statuses)

    if dist.get_rank() == 0:
        status = _attempt(functools.partial(work, share), diagnosis)
        return results_of(stint.end(status))[0]
    while isinstance(order := (statuses := stint.end(Status(True)))[0].result, _Order):
        if not any(each.error for each in statuses):
            do_share(order.job, diagnosis)
        stint = _Stint()
    return results_of(statuses)[0]


@dataclass(frozen=True)
class _Order:
    job: Job[Any]


def _attempt(work: Callable[[], Any], diagnosis: Diagnosis) -> Status:
    try:
        return Status(True, work())
    except (UsageError, RunFailed, OSError, KeyboardInterrupt) as error:
        return Status(True, error=error)
    except Exception as error:
        return Status(True, error=diagnosis.error(error, dist.get_rank()))


class _Stint:
    """Lasts until every rank has ended its own. No other collective may run meanwhile."""

    def __init__(self, show: Count | None = None) -> None:
        self._show, self._status, self._done, self._must_stop = show, Status(), 0, False
        self._has_ended, self._all = threading.Event(), Future[list[Status]]()
        threading.Thread(target=self._poll, daemon=True).start()

    def count(self, done: int) -> None:
        if self._must_stop:
            raise InterruptedError
        self._done = done

    def end(self, status: Status) -> list[Status]:
        try:
            self._status = status
            self._has_ended.set()
            wait([self._all])
        except KeyboardInterrupt as interrupt:
            # The others stop first, so that none writes in a folder that is being cleared.
            self._status = Status(True, status.result, interrupt)
            self._has_ended.set()
            if not any(each.error for each in self._all.result()):
                raise
        return self._all.result()

    def _poll(self) -> None:
        try:
            while not self._all.done():
                self._has_ended.wait(_POLL_SECONDS)
                told: list[Any] = [None] * dist.get_world_size()
                dist.all_gather_object(told, (self._status, self._done))
                statuses = [status for status, _ in told]
                self._must_stop = any(each.error for each in statuses)
                if self._show:
                    self._show(sum(done for _, done in told))
                if all(each.is_done for each in statuses):
                    self._all.set_result(statuses)
        except Exception as error:
            self._must_stop = True
            self._all.set_exception(error)
