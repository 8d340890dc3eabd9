"""Records what ranks ask of gloo, and replays it under NCCL's rules, which are stricter.

- A communicator runs its calls one at a time, and matches them by their order alone. It ignores
  tags, and compares neither sizes nor dtypes.
- A send has no buffer: it ends only with its receive. A batch's sends and receives run together.
- A single send or receive uses a communicator of the two ranks, and a batch that of its group.
- The first call on a communicator blocks until all of its ranks have made one.
- Tensors are contiguous, and only some dtypes can be reduced.

Collectives count as blocking, since NCCL wants one order across communicators. The replay does not
see streams or memory, and takes every tensor for a GPU's.
"""

import collections
import contextlib
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from shardwise import compat

_COLLECTIVES = re.compile("_?(all|reduce|broadcast|gather|scatter|barrier)")
_REDUCIBLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool}
_REDUCIBLE |= {torch.int8, torch.uint8, torch.int32, torch.int64}


class Communicator(NamedTuple):
    name: str
    ranks: tuple[int, ...]


class Message(NamedTuple):
    source: int
    target: int
    contents: tuple


@dataclass(eq=False)
class Call:
    """A collective, or some sends and receives."""

    communicator: Communicator
    kind: str
    signature: tuple = ()
    """What must be the same on every rank."""
    splits: tuple = ()
    """Of an all-to-all: the elements from each rank, and to each."""
    messages: list[Message] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


class Wait(NamedTuple):
    call: Call


@contextlib.contextmanager
def recording():
    """Gives a list that grows by this rank's calls, and by its waits for them."""
    log, batches, calls_by_work = [], [], {}

    def collective(name, real):
        def call(group, *args, **kwargs):
            with compat.as_local_tensors():
                log.extend([made := _collective(name, group, args), Wait(made)])
            return real(group, *args, **kwargs)

        return call

    def point_to_point(name, real):
        def call(group, tensors, peer, tag):
            whole = _communicator(group)
            ends = (dist.get_rank(), whole.ranks[peer])[:: 1 if name == "send" else -1]
            pair = Communicator(f"{whole.name}, a pair", tuple(sorted(ends)))
            if not (batches and batches[-1]):
                log.append(Call(whole if batches else pair, "send and receive"))
            made = log[-1]
            batches[:] = [made] * len(batches)
            made.messages.append(Message(*ends, (_contents(tensors), tag)))
            made.faults += _gaps(name, tensors)
            work = real(group, tensors, peer, tag)
            calls_by_work[work] = made
            return work

        return call

    def batch(ops, real=dist.batch_isend_irecv):
        batches.append(None)
        try:
            return real(ops)
        finally:
            batches.clear()

    def wait(work, *args, real=dist.Work.wait):
        if made := calls_by_work.pop(work, None):
            log.append(Wait(made))
        return real(work, *args)

    with contextlib.ExitStack() as stack:
        for name in dir(dist.ProcessGroup):
            if name in ("send", "recv") or _COLLECTIVES.match(name):
                watch = point_to_point if name in ("send", "recv") else collective
                watched = watch(name, getattr(dist.ProcessGroup, name))
                stack.enter_context(mock.patch.object(dist.ProcessGroup, name, watched))
        stack.enter_context(mock.patch.object(dist, "batch_isend_irecv", batch))
        stack.enter_context(mock.patch.object(dist.Work, "wait", wait))
        yield log


def recorded(function, *args):
    """The function's result and every rank's log. Each rank calls it."""
    with recording() as log:
        result = function(*args)
    return result, of_all_ranks(log)


def of_all_ranks(log):
    logs = [None] * dist.get_world_size()
    dist.all_gather_object(logs, log)
    return logs


def _communicator(group):
    return Communicator(group.group_name, tuple(dist.get_process_group_ranks(group)))


def _contents(tensors):
    return tuple((x.numel(), x.dtype) for x in tensors)


def _gaps(name, tensors):
    return [f"{name} of a tensor that is not contiguous" for x in tensors if not x.is_contiguous()]


def _collective(name, group, args):
    tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    call = Call(_communicator(group), name, faults=_gaps(name, tensors))
    if "reduce" in name:
        call.faults += [f"{name} in {x.dtype}" for x in tensors if x.dtype not in _REDUCIBLE]
    if name in ("all_to_all_single", "alltoall_base"):
        call.signature = tuple(x.dtype for x in tensors)
        call.splits = tuple(map(_elements, tensors, args[2:4], [group.size()] * 2))
        return call
    options = args[-1] if args else None
    operation = options.reduceOp.op.name if hasattr(options, "reduceOp") else None
    if name in ("gather", "scatter"):  # Only the root has a tensor for each rank.
        tensors = tensors[:1]
    call.signature = _contents(tensors), operation, getattr(options, "rootRank", None)
    return call


def _elements(x, rows, ranks):
    return [n * x.shape[1:].numel() for n in rows or [len(x) // ranks] * ranks]


def faults_under_nccl(logs):
    """What would go wrong, given each rank's log."""
    replay = _Replay(logs)
    while any([*map(replay.advance, range(len(logs))), *map(replay.finish, replay.queues)]):
        pass
    stuck = {rank: pending[0] for rank, pending in enumerate(replay.pending) if pending}
    for queues in replay.queues.values():
        stuck = {rank: queue[0] for rank, queue in queues.items() if queue} | stuck
    return replay.faults + [f"rank {rank} would hang at {at}" for rank, at in stuck.items()]


class _Replay:
    def __init__(self, logs):
        self.pending = [collections.deque(log) for log in logs]
        self.queues = {}
        """By communicator and rank, the calls that have been made and have not ended."""
        self.faults, self._ended, self._delivered = [], set(), collections.defaultdict(set)

    def advance(self, rank):
        """Runs the rank until it blocks. Whether it moved."""
        pending, before = self.pending[rank], len(self.pending[rank])
        while pending:
            if isinstance(event := pending[0], Wait):
                if event.call not in self._ended:
                    break
            elif self._connect(event.communicator):
                self.queues[event.communicator][rank].append(event)
                self.faults += event.faults
            else:
                break
            pending.popleft()
        return len(pending) < before

    def _connect(self, communicator):
        heads = (self.pending[rank] and self.pending[rank][0] for rank in communicator.ranks)
        if communicator not in self.queues and all(
            isinstance(head, Call) and head.communicator == communicator for head in heads
        ):
            self.queues[communicator] = {rank: collections.deque() for rank in communicator.ranks}
        return communicator in self.queues

    def finish(self, communicator):
        """Matches the calls that are running. Whether anything came of it."""
        queues = self.queues[communicator]
        running = {rank: queue[0] for rank, queue in queues.items() if queue}
        if len(running) == len(queues) and not any(call.messages for call in running.values()):
            self._compare(list(running.values()))
            ended, moved = list(running), True
        else:
            moved = any([self._deliver(rank, running) for rank in running])  # noqa: C419
            ended = [r for r, call in running.items() if 0 < len(call.messages) == self._done(call)]
        self._ended.update(queues[rank].popleft() for rank in ended)
        return moved

    def _done(self, call):
        return len(self._delivered[call])

    def _compare(self, calls):
        if len({(call.kind, call.signature) for call in calls}) > 1:
            self.faults.append(f"ranks disagree: {calls}")
        elif calls[0].splits:
            incoming, outgoing = zip(*(call.splits for call in calls), strict=True)
            if list(map(tuple, incoming)) != list(zip(*outgoing, strict=True)):
                self.faults.append(f"ranks disagree on an all-to-all's sizes: {calls}")

    def _deliver(self, source, running):
        """One message from this rank to each that is waiting for one."""
        moved = False
        for target, receiver in running.items():
            calls = running[source], receiver
            places = [self._next_message(call, source, target) for call in calls]
            if None not in places:
                sent, wanted = (call.messages[at] for call, at in zip(calls, places, strict=True))
                if sent != wanted:
                    self.faults.append(f"{sent} would be taken for {wanted}")
                for call, at in zip(calls, places, strict=True):
                    self._delivered[call].add(at)
                moved = True
        return moved

    def _next_message(self, call, source, target):
        places = (at for at, each in enumerate(call.messages) if each[:2] == (source, target))
        return next((at for at in places if at not in self._delivered[call]), None)
