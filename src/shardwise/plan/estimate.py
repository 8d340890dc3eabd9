"""From the trace of a layout to its memory, traffic and time."""

from collections import Counter
from dataclasses import dataclass

from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan.fsdp import Memory
from shardwise.plan.machine import Machine
from shardwise.plan.replay import replay_ranks
from shardwise.plan.timing.loads import Loads
from shardwise.plan.timing.rates import bytes_sent
from shardwise.plan.timing.step import AXES, Times, axis_of, step_times
from shardwise.plan.trace import Trace
from shardwise.tensor.comm.transport import Collective
from shardwise.train.spec import TrainSpec
from shardwise.train.unsharded import kept_unsharded


@dataclass(frozen=True)
class Cost:
    """Of one step, or the least that it can be."""

    spec: TrainSpec
    memory: Memory
    times: Times

    @property
    def seconds(self) -> float:
        return sum(self.times.values())

    @property
    def bubble(self) -> float:
        """The share of the step in which the pipeline's slowest rank waits."""
        return self.times["bubble"] / self.seconds


@dataclass(frozen=True)
class Estimate(Cost):
    """From the layout's own trace, under one assumption about routing."""

    rank: int
    """The fullest."""
    collectives: Counter[Collective]
    """Of the fullest rank."""
    traffic: dict[str, float]
    """By mesh axis, the most bytes that any rank sends."""
    imbalance: float
    """The busiest rank's FLOPs, over an equal share of what one device would need."""


def estimate(spec: TrainSpec, trace: Trace, machine: Machine, row_flops: float) -> Estimate:
    """`row_flops` is what one row costs a single device."""
    kept = kept_on(machine, spec)
    dims, ranks = spec.dims, replay_ranks(spec, trace, kept)
    count, group = dims.micro_batches, dims.dp * dims.cp * dims.tp
    fullest = max(range(dims.pp), key=lambda index: ranks[index].memory.total)
    distinct = {id(rank): rank for rank in ranks}.values()
    fair_share = spec.options.batch * row_flops / (group * dims.pp)
    loads = Loads.of(trace, spec.compute_dtype)
    return Estimate(
        spec=spec,
        memory=ranks[fullest].memory,
        times=step_times(spec, loads, kept, machine.rates(spec.options.dtype_name)),
        rank=fullest * group,
        collectives=ranks[fullest].collectives(count),
        traffic=_traffic([rank.collectives(count) for rank in distinct]),
        imbalance=count * max(rank.flops for rank in distinct) / fair_share,
    )


def kept_on(machine: Machine, spec: TrainSpec) -> Unsharded:
    return kept_unsharded(spec, None if spec.options.device == "cpu" else machine.memory_bytes)


def _traffic(ranks: list[Counter[Collective]]) -> dict[str, float]:
    def sent(collectives: Counter[Collective], axis: str) -> float:
        return sum(n * bytes_sent(c) for c, n in collectives.items() if axis_of(c) == axis)

    return {axis: most for axis in AXES if (most := max(sent(rank, axis) for rank in ranks))}
