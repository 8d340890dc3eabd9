"""The order in which torch's interleaved 1F1B schedule has one rank compute, gather and reduce."""

import enum
import functools
from collections import Counter
from collections.abc import Iterator

from shardwise.parallel.dims import ParallelDims

GATHERED_STAGES = 3
"""A rank keeps the weights of the stages that it will use next, and gives up the others'."""
_ROUNDS = 5
"""Enough to warm up, reach a steady state and cool down."""


class Action(enum.Enum):
    GATHER = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    REDUCE = enum.auto()
    RESHARD = enum.auto()


def in_flight(dims: ParallelDims, rank: int) -> int:
    """The most forward passes of a stage that wait for their backward pass on this rank."""
    if dims.vp == 1:
        return min(dims.pp - rank, dims.micro_batches)
    warmup = _warmup(dims.pp, dims.vp, rank, _rounds(dims)[1])
    return min(warmup + 1, dims.micro_batches * dims.vp)


def shortened(dims: ParallelDims, rank: int) -> list[tuple[Action, int]]:
    """Each action with the rank's own number for its stage. Rounds that repeat are left out."""
    rounds, length = _rounds(dims)
    return list(_actions(dims.pp, dims.vp, rank, min(rounds, _ROUNDS), length))


def gathers(dims: ParallelDims, rank: int) -> list[int]:
    """How often a step gathers each of the rank's stages."""
    if dims.vp <= GATHERED_STAGES:
        return [1] * dims.vp
    rounds, length = _rounds(dims)
    few, more = (
        _gathers(dims.pp, dims.vp, rank, min(rounds, most), length)
        for most in (_ROUNDS, _ROUNDS + 1)
    )
    return [few[at] + (more[at] - few[at]) * (rounds - _ROUNDS) for at in range(dims.vp)]


def _rounds(dims: ParallelDims) -> tuple[int, int]:
    """How many, and the micro-batches of each. A round passes one stage before the next."""
    rounds = max(dims.micro_batches // dims.pp, 1)
    return rounds, dims.micro_batches // rounds


def _warmup(pp: int, vp: int, rank: int, length: int) -> int:
    return (vp - 1) * length + 2 * (pp - 1 - rank)


@functools.lru_cache(maxsize=1024)
def _gathers(*shape: int) -> Counter[int]:
    return Counter(stage for action, stage in _actions(*shape) if action is Action.GATHER)


def _actions(pp: int, vp: int, rank: int, rounds: int, length: int) -> Iterator[tuple[Action, int]]:
    count, warmup, passes = rounds * length * vp, _warmup(pp, vp, rank, length), []
    for at in range(count + warmup):
        if at < count:
            passes.append((Action.FORWARD, at // length % vp))
        if at >= warmup:
            passes.append((Action.BACKWARD, vp - 1 - (at - warmup) // length % vp))
    upcoming: list[list[int]] = [[]]
    for _, stage in reversed(passes):
        upcoming.append([stage, *(x for x in upcoming[-1] if x != stage)][:GATHERED_STAGES])
    held, done = list[int](), Counter[int]()
    for (action, stage), needed in zip(passes, reversed(upcoming), strict=False):
        yield from ((Action.RESHARD, each) for each in held if each not in needed)
        yield from ((Action.GATHER, each) for each in needed if each not in held)
        yield action, stage
        held, done[stage] = needed, done[stage] + (action is Action.BACKWARD)
        if done[stage] == rounds * length:
            yield Action.REDUCE, stage
