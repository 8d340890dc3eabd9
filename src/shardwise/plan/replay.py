"""A whole step of one rank: the traced blocks, in the order in which the schedule runs them."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from shardwise.parallel.dims import ParallelDims
from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan import schedule
from shardwise.plan.fsdp import Ledger, Memory, Unit
from shardwise.plan.meter import Span
from shardwise.plan.schedule import Action
from shardwise.plan.trace import Block, Experts, Gradient, Pass, Trace, Weight
from shardwise.tensor.comm.transport import Collective
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.copies import BUCKET_BYTES

_EVERY_AXIS = ("pp", "dp", "cp", "tp")


@dataclass(frozen=True)
class RankStep:
    """Of the first of the ranks that hold the same stages, which is their fullest."""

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


def replay_ranks(spec: TrainSpec, trace: Trace, kept: Unsharded) -> list[RankStep]:
    """Along the pipeline. A middle rank stands for later ones like it, with no more in flight."""
    known: dict[object, RankStep] = {}
    dims, steps = spec.dims, []
    for rank in range(dims.pp):
        stages = dims.stages[rank :: dims.pp]
        blocks = (tuple(id(trace.layers[at]) for at in layers) for layers in stages)
        if (key := (rank == 0, rank == dims.pp - 1, *blocks)) not in known:
            known[key] = replay(spec, trace, rank, kept)
        steps.append(known[key])
    return steps


def replay(spec: TrainSpec, trace: Trace, rank: int, kept: Unsharded) -> RankStep:
    """`rank` is a place in the pipeline."""
    dims, ledger = spec.dims, Ledger(spec.dims.replicas)
    indices = range(rank, len(dims.stages), dims.pp)
    stages = [_Stage(spec, trace, index, kept, ledger) for index in indices]
    blocks = [part.block for stage in stages for part in stage.parts]
    passes = [each for block in blocks for each in (block.forward, block.backward)]
    collectives = Counter(itertools.chain.from_iterable(each.collectives for each in passes))
    sent = [False for s in stages if not s.is_last] + [True for s in stages if not s.is_first]
    collectives.update(
        Collective("send", trace.boundary_bytes, ("pp",), 2, "stage", x) for x in sent
    )
    # The schedule allocates a place for every message that the step will receive before it begins.
    ledger.now.buffers += len(sent) * dims.micro_batches * trace.boundary_bytes
    if dims.vp == 1:
        _run_1f1b(stages[0], ledger, dims, rank)
    else:
        _run_interleaved(stages, ledger, dims, rank, trace.boundary_bytes)
    units = [unit for stage in stages for unit in stage.units]
    for unit in units:
        unit.sum_over_replicas()
    tied_bytes = sum(stage.tied_bytes for stage in stages)
    buckets = _buckets([size for unit in units for size in unit.own_gradients if dims.replicas > 1])
    # A bucket is joined, and then copied for its all-reduce.
    ledger.watch(buffers=max(tied_bytes, 2 * max(buckets, default=0)))
    flops, closing = sum(each.work.flops for each in passes), _closing(spec, tied_bytes, buckets)
    return RankStep(ledger.peak, flops, collectives, ledger.collectives, closing)


def _run_1f1b(stage: "_Stage", ledger: Ledger, dims: ParallelDims, rank: int) -> None:
    """One stage alone follows it too. Passes that only repeat the last are counted."""

    def repeat(times: int, *passes: Callable[[], None]) -> None:
        before, ledger.times = ledger.now.activations, times
        for run in passes if times > 0 else ():
            run()
        ledger.now.activations += (ledger.now.activations - before) * (times - 1)
        ledger.times = 1

    count, in_flight = dims.micro_batches, schedule.in_flight(dims, rank)
    for times in (1, in_flight - 2, min(in_flight - 1, 1)):
        repeat(times, stage.forward)
    for times in (min(count - in_flight, 1), count - in_flight - 1):
        repeat(times, stage.backward, stage.forward)
    # A pipeline reduces only after its last backward pass.
    stage.is_ending = dims.pp == 1
    for _ in range(min(in_flight, 2)):
        repeat(1, stage.backward)
    ledger.now.activations = 0
    stage.reduce()


def _run_interleaved(
    stages: list["_Stage"], ledger: Ledger, dims: ParallelDims, rank: int, message: int
) -> None:
    actions, now = schedule.shortened(dims, rank), ledger.now
    # This schedule also keeps what it has sent, until the step ends.
    sends = {(Action.FORWARD, at): not stage.is_last for at, stage in enumerate(stages)}
    sends |= {(Action.BACKWARD, at): not stage.is_first for at, stage in enumerate(stages)}
    left_out = dims.micro_batches - actions.count((Action.FORWARD, 0))
    before = now.buffers
    now.buffers += left_out * sum(sends.values()) * message
    for action, at in actions:
        stage = stages[at]
        if action in (Action.FORWARD, Action.BACKWARD):
            stage.await_gather()
        _ACTIONS[action](stage)
        if action is Action.BACKWARD:
            now.buffers += (sends[Action.FORWARD, at] + sends[action, at]) * message
    now.buffers, now.activations = before, 0
    for at, count in enumerate(schedule.gathers(dims, rank)):
        ledger.times = count - actions.count((Action.GATHER, at))
        for unit in stages[at].units:
            unit.log_gather()


def _buckets(sizes: list[int]) -> list[int]:
    buckets = [0]
    for size in sizes:
        if buckets[-1] + size > BUCKET_BYTES:
            buckets.append(0)
        buckets[-1] += size
    return list(filter(None, buckets))


def _closing(spec: TrainSpec, tied_bytes: int, buckets: list[int]) -> Counter[Collective]:
    dims, closing = spec.dims, Counter[Collective]()
    for size in buckets:
        closing[Collective("all_reduce", size, ("replica",), dims.replicas, "replicas", False)] += 1
    if tied_bytes:
        closing[Collective("all_reduce", tied_bytes, ("pp",), 2, "tied embedding", False)] = 1
    ranks, loads = dims.pp * dims.dp * dims.cp * dims.tp, len(spec.routed_layers)
    # Each is an fp64 or an int64: two losses with the experts' loads, the norm, and peak memory.
    numbers = [
        (2 + loads * spec.sizes.experts, "metrics"),
        (1, "gradient norm"),
        (1, "metrics"),
    ]
    for count, cause in numbers if ranks > 1 else ():
        closing[Collective("all_reduce", 8 * count, _EVERY_AXIS, ranks, cause, False)] += 1
    return closing


@dataclass(frozen=True)
class _Part:
    block: Block
    unit: Unit
    experts: Unit | None = None
    """Layers have this, and a unit of their own. The embedding and the head share the root's."""


class _Stage:
    def __init__(
        self, spec: TrainSpec, trace: Trace, index: int, kept: Unsharded, ledger: Ledger
    ) -> None:
        dims, self.ledger, self._kept = spec.dims, ledger, kept
        self.is_ending = False
        self.is_first, self.is_last = index == 0, index == len(dims.stages) - 1

        def unit(weights: list[Weight], of_experts: bool = False) -> Unit:
            group = ("expert_dp", dims.expert_shards) if of_experts else ("dp", dims.shards)
            own = [weight for weight in weights if weight.is_expert == of_experts]
            return Unit(self.ledger, own, *group, spec.compute_dtype)

        before, after = [trace.embedding] * self.is_first, [trace.head] * self.is_last
        self._root = unit([weight for block in (*before, *after) for weight in block.weights])
        layers = [trace.layers[at] for at in dims.stages[index]]
        self.parts = [
            *(_Part(block, self._root) for block in before),
            *(_Part(block, unit(block.weights), unit(block.weights, True)) for block in layers),
            *(_Part(block, self._root) for block in after),
        ]
        own = [[part.unit, part.experts] for part in self.parts if part.experts]
        self.units = [self._root, *(unit for layer in own for unit in reversed(layer))]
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

    def start_gather(self) -> None:
        for unit in self.units:
            unit.prefetch()

    def await_gather(self) -> None:
        for unit in self.units:
            unit.gather(forward=False)

    def reshard(self) -> None:
        for unit in self.units:
            unit.reshard()

    def reduce(self) -> None:
        self.is_ending = True
        self._finish_the_rest()

    def forward(self) -> None:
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

    def backward(self) -> None:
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
        if self.is_ending or not self._kept:
            unit.reshard()
        if self.is_ending or self._kept < Unsharded.GRADIENTS:
            unit.reduce()
        else:
            unit.accumulate()

    def _finish_the_rest(self) -> None:
        for unit in self.units:
            self._after_backward(unit)
        self.ledger.keep("reduce_scatter", 0)


_ACTIONS = {
    Action.GATHER: _Stage.start_gather,
    Action.FORWARD: _Stage.forward,
    Action.BACKWARD: _Stage.backward,
    Action.REDUCE: _Stage.reduce,
    Action.RESHARD: _Stage.reshard,
}
