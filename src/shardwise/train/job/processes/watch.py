"""Under torchrun: who is still preparing, who has failed, and who is gone.

torchrun watches only its own machine, and NCCL notices nothing before its timeout. So a thread of
each rank listens on the links, and the first rank passes the first failure on to all.
"""

import collections
import contextlib
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from shardwise.console import flush, remark, warn
from shardwise.errors import UsageError
from shardwise.train.faults import RunFailed
from shardwise.train.job.processes.diagnosis import (
    RAISE_TIMEOUT,
    Diagnosis,
    loopback_suspicion,
    may_follow_anothers_failure,
)
from shardwise.train.job.processes.links import SILENT_SECONDS, Link, Waiting, connect, name_ranks

_KINDS = {kind.__name__: kind for kind in (UsageError, KeyboardInterrupt, RunFailed)}
_MOST_NAMED = 4
_TICK_SECONDS = 0.5
# A broken connection may be seen a moment before its cause is told.
_SETTLE_SECONDS = 2
# For a rank to raise by itself. One that waits in NCCL never does.
_GRACE_SECONDS = 10


def launched_world_size() -> int | None:
    """Of torchrun, or of a group that the user has started."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_world_size()
    is_launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if is_launched else None


@contextlib.contextmanager
def watching() -> Iterator["Watch"]:
    """What the block raises is told to the other ranks, if there are any."""
    size, watch = launched_world_size() or 1, Watch()
    if size > 1 and all(name in os.environ for name in ("RANK", "MASTER_ADDR", "MASTER_PORT")):
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])
        watch = Watch(rank, *connect(rank, size))
    try:
        yield watch
    except BaseException as error:
        watch.tell(error)
        raise
    finally:
        watch.close()


class Watch:
    """With no links it does nothing."""

    def __init__(self, rank: int = 0, links: list[Link] | None = None, store: Store | None = None):
        self.store, self.diagnosis = store, Diagnosis(float("inf"))
        self._rank, self._links = rank, {link.rank: link for link in links or ()}
        self._hosts = {rank: socket.gethostname()} | {x.rank: x.host for x in links or ()}
        self._changed = threading.Condition()
        self._cause: BaseException | None = None
        self._deadline: float | None = None
        self._ready: dict[int, str | None] = {}
        self._waiting: Waiting | None = None
        self._are_all_ready = self._is_leaving = self._may_interrupt = self._has_warned = False
        self._last_step: float | None = None
        if links:
            threading.Thread(target=self._listen, args=(links,), daemon=True).start()

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Ends when every rank's block has, however long that takes, or when one rank fails.

        SIGTERM must raise meanwhile, since that is how the block is cut short.
        """
        try:
            with self._changed:
                if self._cause:
                    raise self._cause
                self._may_interrupt = threading.current_thread() is threading.main_thread()
            try:
                yield
            finally:
                with self._changed:
                    self._may_interrupt = False
            suspicion = loopback_suspicion() if self._links else None
            with self._changed:
                self._to_first("ready", self._rank, suspicion)
                self._changed.wait_for(
                    lambda: self._are_all_ready or self._cause or not self._links
                )
        except KeyboardInterrupt:
            if not self._cause:
                raise
        if self._cause:
            raise self._cause from None

    @contextlib.contextmanager
    def expecting_steps(self) -> Iterator[None]:
        self.step_ended()
        try:
            yield
        finally:
            self._last_step = None

    def step_ended(self, _metrics: object = None) -> None:
        if self._rank == 0:  # No other is told of steps.
            self._last_step, self._has_warned = time.monotonic(), False

    def explained(self, error: Exception, rank: int) -> BaseException:
        """The first cause, where this rank's error only follows from it."""
        with self._changed:
            if self._links and may_follow_anothers_failure(error):
                self._changed.wait_for(lambda: self._cause, _SETTLE_SECONDS)
            is_own = isinstance(error, UsageError | RunFailed) or not self._cause
            shown = self.diagnosis.error(error, rank) if is_own else self._cause
            assert shown
            self.tell(shown)
            return shown

    def tell(self, error: BaseException) -> None:
        with self._changed:
            if self._links and not self._is_leaving:
                self._is_leaving = True
                if isinstance(error, Exception):
                    error = self.diagnosis.error(error, self._rank)
                    kind, text = type(error).__name__, str(error)
                elif isinstance(error, KeyboardInterrupt):
                    kind, text = "KeyboardInterrupt", "It was stopped by a signal."
                else:
                    kind, text = "RunFailed", f"It raised {error!r}."
                who = f"Rank {self._rank} on {self._hosts[self._rank]}"
                self._to_first("failed", kind, f"{who} ended the run: {text:.10000}")

    def close(self) -> None:
        """From here on, no rank's end concerns another."""
        with self._changed:
            self._is_leaving = True
            self._to_links("bye")
            for link in self._links.values():
                with contextlib.suppress(OSError):
                    link.socket.shutdown(socket.SHUT_RDWR)
            self._links = {}

    def _to_first(self, *message: Any) -> None:
        if self._rank:
            self._to_links(*message)
        else:
            self._handle(*message)

    def _to_links(self, *message: Any) -> None:
        for link in self._links.values():
            link.send(*message)

    def _listen(self, links: list[Link]) -> None:
        with selectors.DefaultSelector() as selector:
            for link in links:
                selector.register(link.socket, selectors.EVENT_READ, link)
            while not self._is_leaving or self._links:
                events = selector.select(_TICK_SECONDS)
                with self._changed:
                    for key, _ in events:
                        if not self._read(key.data):
                            selector.unregister(key.fileobj)
                            self._links.pop(key.data.rank, None)
                    self._tick()
                    self._changed.notify_all()
        for link in links:
            link.socket.close()

    def _read(self, link: Link) -> bool:
        """Whether the link is still of use."""
        who = f"rank {link.rank} on {link.host}"
        try:
            messages = link.receive()
        except ConnectionError:
            self._handle("failed", "RunFailed", self.diagnosis.death(who, None, self._quiet()))
            return False
        except OSError:
            text = (
                f"Lost {who}: its machine has not answered for {SILENT_SECONDS} seconds, so it or "
                "the network is down. Run the same command again to go on from the last checkpoint."
            )
            self._handle("failed", "RunFailed", text)
            return False
        for message in messages:
            self._handle(*message)
        return ["bye"] not in messages

    def _handle(self, what: str, *details: Any) -> None:
        if what == "ready":
            self._ready[details[0]] = details[1]
            self._waiting = self._waiting or Waiting()
            if len(self._ready) == len(self._hosts):
                suspects = sorted({each for each in self._ready.values() if each})[:_MOST_NAMED]
                self._to_links("go", *suspects)
                self._handle("go", *suspects)
        elif what == "go":
            self.diagnosis, self._are_all_ready = replace(self.diagnosis, suspects=details), True
        elif what == "remark":
            remark(details[0])
        elif what == "failed" and not self._cause:
            self._cause = _KINDS.get(details[0], RunFailed)(details[1])
            self._deadline = time.monotonic() + _GRACE_SECONDS
            if self._rank == 0:
                self._to_links(what, *details)
            if self._may_interrupt:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _tick(self) -> None:
        if self._is_leaving:
            return
        if self._deadline and time.monotonic() > self._deadline:
            # As safe as kill -9: every write is whole or absent.
            remark(f"error: {self._cause}")
            flush()
            os._exit(1)
        if self._waiting and not (self._are_all_ready or self._cause) and self._waiting.is_due():
            self._name_the_slow()
        if not self._has_warned and self._quiet() >= self.diagnosis.timeout:
            # NCCL's watchdog may abort all ranks at once, and leave none to explain.
            self._has_warned = True
            warn(
                f"No step has ended for {self.diagnosis.timeout:g} seconds. If the run has "
                f"stalled, NCCL's watchdog will now end it with SIGABRT. {RAISE_TIMEOUT}"
            )

    def _name_the_slow(self) -> None:
        """In the log of the first rank that waits."""
        slow = collections.defaultdict(list)
        for rank in sorted(self._hosts.keys() - self._ready.keys()):
            slow[self._hosts[rank]].append(rank)
        named = [f"{name_ranks(ranks)} on {host}" for host, ranks in slow.items()]
        more = f"; and {len(named) - _MOST_NAMED} more machines" * (len(named) > _MOST_NAMED)
        who = "; ".join(named[:_MOST_NAMED]) + more
        line = f"Waiting for {who} to fetch the model and prepare the data."
        if link := self._links.get(min(self._ready)):
            link.send("remark", line)
        else:
            remark(line)

    def _quiet(self) -> float:
        last = self._last_step
        return 0.0 if last is None else time.monotonic() - last
