"""A whole step of one rank: the traced blocks, in the order in which the schedule runs them."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan.fsdp import Ledger, Memory, Unit
from shardwise.plan.meter import Span
from shardwise.plan.trace import Block, Experts, Gradient, Pass, Trace, Weight
from shardwise.tensor.comm.transport import Collective
from shardwise.train.spec import TrainSpec


@dataclass(frozen=True)
class StageStep:
    """Of the first rank of a stage, which is its fullest."""

    memory: Memory
    """At the peak."""
    flops: float
    """Of one micro-batch."""
    each_micro_batch: Counter[Collective]
    fsdp: Counter[Collective]
    closing: Counter[Collective]
    """Made once, after the last micro-batch."""

    def collectives(self, micro_batches: int) -> Counter[Collective]:
        repeated = Counter({c: n * micro_batches for c, n in self.each_micro_batch.items()})
        return repeated + self.fsdp + self.closing


def replay_stages(spec: TrainSpec, trace: Trace, kept: Unsharded) -> list[StageStep]:
    """A middle stage that is like an earlier one stands for it, with no more in flight."""
    known: dict[object, StageStep] = {}
    stages, steps = spec.dims.stages, []
    for index, layers in enumerate(stages):
        key = (index == 0, index == len(stages) - 1, *(id(trace.layers[at]) for at in layers))
        if key not in known:
            known[key] = replay(spec, trace, index, kept)
        steps.append(known[key])
    return steps


def replay(spec: TrainSpec, trace: Trace, stage: int, kept: Unsharded) -> StageStep:
    rank = _Rank(spec, trace, stage, kept)
    rank.run_step()
    passes = [each for part in rank.parts for each in (part.block.forward, part.block.backward)]
    collectives = Counter(itertools.chain.from_iterable(each.collectives for each in passes))
    for has_peer, backward in ((not rank.is_last, False), (not rank.is_first, True)):
        if has_peer:
            collectives[Collective("send", trace.boundary_bytes, ("pp",), 2, "stage", backward)] = 1
    flops, closing = sum(each.flops for each in passes), _closing(spec, rank.tied_bytes)
    return StageStep(rank.ledger.peak, flops, collectives, rank.ledger.collectives, closing)


def _closing(spec: TrainSpec, tied_bytes: int) -> Counter[Collective]:
    dims, closing = spec.dims, Counter[Collective]()
    if tied_bytes:
        closing[Collective("all_reduce", tied_bytes, ("pp",), 2, "tied embedding", False)] = 1
    ranks, loads = dims.pp * dims.dp * dims.tp, len(spec.routed_layers)
    # Each is an fp64 or an int64: two losses with the experts' loads, the norm, and peak memory.
    numbers = [
        (2 + loads * spec.sizes.experts, "metrics"),
        (1, "gradient norm"),
        (1, "metrics"),
    ]
    for count, cause in numbers if ranks > 1 else ():
        closing[Collective("all_reduce", 8 * count, ("pp", "dp", "tp"), ranks, cause, False)] += 1
    return closing


@dataclass(frozen=True)
class _Part:
    block: Block
    unit: Unit
    experts: Unit | None = None
    """Layers have this, and a unit of their own. The embedding and the head share the root's."""


class _Rank:
    def __init__(self, spec: TrainSpec, trace: Trace, stage: int, kept: Unsharded) -> None:
        dims, self.ledger = spec.dims, Ledger()
        self._dims, self._stage, self._kept = dims, stage, kept
        self._is_ending = False
        self.is_first, self.is_last = stage == 0, stage == dims.pp - 1
        expert_dp = dims.dp * dims.tp // (dims.ep * dims.etp)

        def unit(weights: list[Weight], of_experts: bool = False) -> Unit:
            group = ("expert_dp", expert_dp) if of_experts else ("dp", dims.dp)
            own = [weight for weight in weights if weight.is_expert == of_experts]
            return Unit(self.ledger, own, *group, spec.compute_dtype)

        before, after = [trace.embedding] * self.is_first, [trace.head] * self.is_last
        self._root = unit([weight for block in (*before, *after) for weight in block.weights])
        layers = [trace.layers[index] for index in dims.stages[stage]]
        self.parts = [
            *(_Part(block, self._root) for block in before),
            *(_Part(block, unit(block.weights), unit(block.weights, True)) for block in layers),
            *(_Part(block, self._root) for block in after),
        ]
        own = [[part.unit, part.experts] for part in self.parts if part.experts]
        self._units = [self._root, *(unit for layer in own for unit in reversed(layer))]
        self._next_in_forward, self._next_in_backward = (
            {one[0]: following for one, following in itertools.pairwise([[self._root], *order])}
            for order in (own, own[::-1])
        )
        self._saved = 0
        self.tied_bytes = 0
        if spec.config.tie_word_embeddings and self.is_first != self.is_last:
            table = (trace.embedding if self.is_first else trace.head).weights[-1]
            self.tied_bytes = (
                table.trains * table.stored.itemsize * self._root.shard_elements(table)
            )
        # The schedule allocates a place for every message of the step before it begins.
        peers = (not self.is_first) + (not self.is_last)
        self.ledger.now.buffers += peers * dims.micro_batches * trace.boundary_bytes

    def run_step(self) -> None:
        """1F1B, which one stage follows too. Passes that only repeat the last are counted."""
        count = self._dims.micro_batches
        in_flight = min(count, self._dims.pp - self._stage)
        for times in (1, in_flight - 2, min(in_flight - 1, 1)):
            self._repeat(times, self._forward)
        for times in (min(count - in_flight, 1), count - in_flight - 1):
            self._repeat(times, self._backward, self._forward)
        # A pipeline reduces only after its last backward pass.
        self._is_ending = self._dims.pp == 1
        for _ in range(min(in_flight, 2)):
            self._repeat(1, self._backward)
        self.ledger.now.activations, self._is_ending = 0, True
        self._finish_the_rest()
        self.ledger.watch(buffers=self.tied_bytes)

    def _repeat(self, times: int, *passes: Callable[[], None]) -> None:
        if times < 1:
            return
        now = self.ledger.now
        before, self.ledger.times = now.activations, times
        for run in passes:
            run()
        now.activations += (now.activations - before) * (times - 1)
        self.ledger.times = 1

    def _forward(self) -> None:
        before = self.ledger.now.activations
        self._before_forward(self._root)
        for part in self.parts:
            if part.experts:
                self._before_forward(part.unit)
            self._play(part, part.block.forward, self._before_forward, self._after_forward)
            if part.experts:
                self._after_forward(part.unit)
        self.ledger.keep("all_gather", 0)
        self._saved = self.ledger.now.activations - before

    def _backward(self) -> None:
        after = self.ledger.now.activations - self._saved
        self._before_backward(self._root)
        for part in reversed(self.parts):
            if not part.block.backward.events:
                continue
            if part.experts:
                self._before_backward(part.unit)
            self._play(part, part.block.backward, self._before_backward, self._after_backward)
            if part.experts:
                self._after_backward(part.experts)
                self._after_backward(part.unit)
        self.ledger.now.activations = after
        self._finish_the_rest()

    def _play(
        self, part: _Part, each: Pass, enter: Callable[[Unit], None], leave: Callable[[Unit], None]
    ) -> None:
        for event in each.events:
            if isinstance(event, Span):
                self.ledger.watch(activations=event.peak)
                self.ledger.now.activations += event.net
            elif isinstance(event, Gradient):
                (part.experts if part.experts and event.weight.is_expert else part.unit).receive(
                    event
                )
            elif part.experts:
                (enter if event is Experts.ENTERED else leave)(part.experts)

    def _before_forward(self, unit: Unit) -> None:
        unit.gather(forward=True)
        for following in self._next_in_forward.get(unit, ()):
            following.prefetch()

    def _after_forward(self, unit: Unit) -> None:
        if not self._kept:
            unit.reshard()

    def _before_backward(self, unit: Unit) -> None:
        unit.gather(forward=False)
        for following in self._next_in_backward.get(unit, ()):
            following.prefetch()

    def _after_backward(self, unit: Unit) -> None:
        if self._is_ending or not self._kept:
            unit.reshard()
        if self._is_ending or self._kept < Unsharded.GRADIENTS:
            unit.reduce()
        else:
            unit.accumulate()

    def _finish_the_rest(self) -> None:
        for unit in self._units:
            self._after_backward(unit)
        self.ledger.keep("reduce_scatter", 0)
