"""A plain connection from each of torchrun's ranks to the first, made before any work.

The kernel closes one when its process dies, and probes it when it is idle. So a lost rank shows
with no heartbeat, which a busy process might fail to send.
"""

import contextlib
import datetime
import functools
import itertools
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shardwise.console import remark, warn
from shardwise.train.faults import RunFailed

SILENT_SECONDS = 60
"""A machine that answers no probe for this long is lost."""
_START_SECONDS, _CONNECT_SECONDS, _POLL_SECONDS = 900, 30, 0.1
_FIRST_LINE_SECONDS, _NEXT_LINE_SECONDS = 5, 60
_PROBES = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": (SILENT_SECONDS - 10) // 5,
    "TCP_USER_TIMEOUT": SILENT_SECONDS * 1000,
}
_runs = itertools.count()


@dataclass(eq=False)
class Link:
    """To `rank`, on `host`. A message is a JSON list on a line."""

    socket: socket.socket
    rank: int
    host: str
    _unread: bytes = b""

    def __post_init__(self) -> None:
        self.socket.settimeout(None)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in filter(functools.partial(hasattr, socket), _PROBES):
            self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBES[name])

    def send(self, *message: object) -> None:
        with contextlib.suppress(OSError):  # The reader finds out why.
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[list[Any]]:
        """Raises ConnectionError if the process is gone, and another OSError if its machine is."""
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionResetError
        *lines, self._unread = (self._unread + data).split(b"\n")
        return list(map(json.loads, lines))


class Waiting:
    """Says when a wait has earned a line in the log."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._due: float = _FIRST_LINE_SECONDS

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def is_due(self) -> bool:
        if is_due := self.seconds >= self._due:
            self._due = self.seconds + _NEXT_LINE_SECONDS
        return is_due


def name_ranks(ranks: Collection[int]) -> str:
    """As in "rank 3" and "ranks 0, 8-15"."""
    spans = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    runs = ([rank for _, rank in span] for _, span in spans)
    listed = ", ".join(f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def connect(rank: int, size: int) -> tuple[list[Link], Store]:
    """This rank's links, and a store that holds no key of an attempt that torchrun has restarted.

    No rank keeps a link if the network lets some rank reach only torchrun's own port.
    """
    try:
        world = dist.group.WORLD
        shared = world.get_group_store() if world else _torchruns_store()
        store = PrefixStore(f"shardwise/{next(_runs)}", shared)
        links, token = _call(store, rank) if rank else _accept(store, size)
    except dist.DistError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RunFailed(
            f"Rank {rank} could not meet the others at {place}. If the first machine's run has "
            f"ended, its log has the cause.\n\n{error}"
        ) from None
    return links, PrefixStore(token, store)


@functools.cache
def _torchruns_store() -> Store:
    """Kept, since this process may be its server."""
    limit = datetime.timedelta(seconds=_START_SECONDS)
    return next(rendezvous("env://", timeout=limit))[0]


def _call(store: Store, rank: int) -> tuple[list[Link], str]:
    for _ in _until_started(lambda: [] if store.check(["address"]) else [0]):
        time.sleep(_POLL_SECONDS)
    trying = Waiting()
    while True:
        # Read each time: it may be that of an attempt that died.
        address, port, host, token = json.loads(store.get("address"))
        try:
            link = Link(socket.create_connection((address, port), _CONNECT_SECONDS), 0, host)
        except OSError as error:
            if trying.seconds < _CONNECT_SECONDS:
                time.sleep(1)
                continue
            warn(
                f"Rank {rank} cannot reach port {port} of {address}: {error.strerror or error}. "
                "So only --timeout will tell a slow machine from a lost one."
            )
            store.add("unreachable", 1)
            return [], token
        link.send(token, rank, socket.gethostname())
        return [link], token


def _accept(store: Store, size: int) -> tuple[list[Link], str]:
    links: dict[int, Link] = {}
    token, (listener, address) = secrets.token_hex(16), _listen(size)

    def missing() -> list[int]:
        absent = [rank for rank in range(1, size) if rank not in links]
        return absent if len(absent) > store.add("unreachable", 0) else []

    with listener:
        listener.settimeout(_POLL_SECONDS)
        port = listener.getsockname()[1]
        store.set("address", json.dumps([address, port, socket.gethostname(), token]))
        try:
            for _ in _until_started(missing):
                with contextlib.suppress(TimeoutError):
                    if link := _greeted(listener.accept()[0], token):
                        links[link.rank] = link
        finally:
            store.delete_key("address")
            store.delete_key("unreachable")
    if len(links) == size - 1:
        return list(links.values()), token
    for link in links.values():
        link.send("bye")
        link.socket.close()
    return [], token


def _listen(size: int) -> tuple[socket.socket, str]:
    """With the address at which the others find it. It is open only until all have called."""
    address, is_local = os.environ["MASTER_ADDR"], os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    if is_local or address in ("localhost", "127.0.0.1"):
        return socket.create_server(("127.0.0.1", 0), backlog=size), "127.0.0.1"
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=both), address


def _greeted(caller: socket.socket, token: str) -> Link | None:
    """A caller that lacks the token is no rank of this run."""
    caller.settimeout(_CONNECT_SECONDS)
    # With no buffer, so that what follows the greeting stays for the link.
    with contextlib.suppress(OSError, ValueError, TypeError), caller.makefile("rb", 0) as stream:
        shown, rank, host = json.loads(stream.readline(1000))
        if shown == token:
            return Link(caller, rank, host)
    caller.close()
    return None


def _until_started(missing: Callable[[], list[int]]) -> Iterator[None]:
    waiting = Waiting()
    while ranks := missing():
        if waiting.seconds > _START_SECONDS:
            raise RunFailed(
                f"Waited {_START_SECONDS} seconds for {name_ranks(ranks)} to start. That machine's "
                "log has the cause."
            )
        if waiting.is_due() and os.environ.get("LOCAL_RANK", "0") == "0":
            remark(f"Waiting for {name_ranks(ranks)} to start.")
        yield
