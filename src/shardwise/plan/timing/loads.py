"""Traced blocks, boiled down to the sums that decide their time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from shardwise.plan.meter import Work
from shardwise.plan.trace import Block, Pass, Trace, Weight
from shardwise.tensor.comm.transport import Collective

T = TypeVar("T")
R = TypeVar("R")

FP32 = torch.float32.itemsize
TOKEN_MOVES = ("dispatch", "combine")


@dataclass(frozen=True, slots=True)
class Held:
    """Weights that FSDP2 gathers together, before it cuts them."""

    count: int
    bytes: float
    """As a pass reads them."""
    trained: float
    """Elements."""
    stored: float
    """Bytes, between steps."""
    moments: float
    """Bytes."""

    @staticmethod
    def of(weights: list[Weight], dtype: torch.dtype) -> "Held":
        return Held(
            count=len(weights),
            bytes=sum(
                w.stored.numel() * (dtype if w.is_cast else w.stored).itemsize for w in weights
            ),
            trained=sum(w.stored.numel() * w.trains for w in weights),
            stored=sum(w.stored.nbytes for w in weights),
            moments=sum(w.stored.numel() * w.moments * FP32 for w in weights),
        )

    def over(self, ranks: float) -> "Held":
        sizes = self.bytes, self.trained, self.stored, self.moments
        return Held(self.count, *(size / ranks for size in sizes))


@dataclass(frozen=True, slots=True)
class PassLoad:
    work: Work
    collectives: Counter[Collective]


@dataclass(frozen=True, eq=False, slots=True)
class Load:
    """Of one block, for one micro-batch."""

    forward: PassLoad
    backward: PassLoad
    dense: Held
    experts: Held
    saved: float
    """Bytes that are kept for the backward pass."""


@dataclass(frozen=True)
class Loads:
    embedding: Load
    layers: list[Load]
    """Like layers share one."""
    head: Load
    boundary_bytes: float

    @staticmethod
    def of(trace: Trace, dtype: torch.dtype) -> "Loads":
        def load(block: Block) -> Load:
            dense, experts = (
                Held.of([w for w in block.weights if w.is_expert == kind], dtype)
                for kind in (False, True)
            )
            passes = _pass_load(block.forward), _pass_load(block.backward)
            return Load(*passes, dense, experts, block.forward.net)

        layers = each_once(load, trace.layers)
        return Loads(load(trace.embedding), layers, load(trace.head), trace.boundary_bytes)


def each_once(function: Callable[[T], R], items: list[T]) -> list[R]:
    """`map`, with one call for all the places of an object."""
    results = {key: function(item) for key, item in {id(item): item for item in items}.items()}
    return [results[id(item)] for item in items]


def _pass_load(traced: Pass) -> PassLoad:
    """The busiest experts' rank receives more than it sends, and a collective logs what is sent."""
    most = max((c.bytes for c in traced.collectives if c.op in TOKEN_MOVES), default=0)
    evened = (replace(c, bytes=most) if c.op in TOKEN_MOVES else c for c in traced.collectives)
    return PassLoad(traced.work, Counter(evened))
