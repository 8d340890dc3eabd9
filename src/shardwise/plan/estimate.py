"""The cost model: from the replayed stages of a layout to its memory, traffic and time."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from shardwise.parallel.dims import ParallelDims
from shardwise.plan.fsdp import Memory
from shardwise.plan.machine import Machine, bytes_sent
from shardwise.plan.replay import StageStep, replay_stages
from shardwise.plan.trace import Trace
from shardwise.tensor.comm.transport import Collective
from shardwise.train.spec import TrainSpec
from shardwise.train.unsharded import kept_unsharded

AXES = ("dp", "tp", "ep", "etp", "expert_dp", "pp", "all")


@dataclass(frozen=True)
class Estimate:
    """Of one step, under one assumption about routing."""

    spec: TrainSpec
    rank: int
    """The fullest."""
    memory: Memory
    collectives: Counter[Collective]
    """Of the fullest rank."""
    traffic: dict[str, float]
    """By mesh axis, the most bytes that any rank sends."""
    bubble: float
    """The share of the pipeline's time in which its slowest stage waits."""
    imbalance: float
    """The busiest rank's FLOPs, over an equal share of what one device would need."""
    times: dict[str, float]
    """Seconds of the slowest stage, by what it spends them on."""

    @property
    def seconds(self) -> float:
        return sum(self.times.values())


def estimate(spec: TrainSpec, trace: Trace, machine: Machine, row_flops: float) -> Estimate:
    """`row_flops` is what one row costs a single device."""
    kept = kept_unsharded(spec, None if spec.options.device == "cpu" else machine.memory_bytes)
    dims, stages = spec.dims, replay_stages(spec, trace, kept)
    count, group = dims.micro_batches, dims.dp * dims.tp
    fullest = max(range(dims.pp), key=lambda index: stages[index].memory.total)
    distinct = {id(stage): stage for stage in stages}
    paces = {key: _micro_batch_times(spec, stage, machine) for key, stage in distinct.items()}
    slowest = max(paces, key=lambda key: sum(paces[key].values()))
    times = {cause: count * seconds for cause, seconds in paces[slowest].items()}
    # The slowest stage works all the time but while one micro-batch passes the others.
    busy = sum(times.values())
    times["bubble"] = sum(sum(paces[id(stage)].values()) for stage in stages) - busy / count
    bubble = times["bubble"] / (busy + times["bubble"])
    for axis, seconds in _exposed_times(dims, distinct[slowest], machine, times).items():
        times[axis] = times.get(axis, 0.0) + seconds
    fair_share = spec.options.batch * row_flops / (group * dims.pp)
    return Estimate(
        spec=spec,
        rank=fullest * group,
        memory=stages[fullest].memory,
        collectives=stages[fullest].collectives(count),
        traffic=_traffic([stage.collectives(count) for stage in distinct.values()]),
        bubble=max(bubble, 0.0),
        imbalance=count * max(stage.flops for stage in stages) / fair_share,
        times=times,
    )


def axis_of(collective: Collective) -> str:
    """Dispatch runs over ep and etp together, and counts as ep."""
    return "all" if len(collective.axes) > 2 else collective.axes[0]


def _traffic(ranks: list[Counter[Collective]]) -> dict[str, float]:
    def sent(collectives: Counter[Collective], axis: str) -> float:
        return sum(n * bytes_sent(c) for c, n in collectives.items() if axis_of(c) == axis)

    return {axis: most for axis in AXES if (most := max(sent(rank, axis) for rank in ranks))}


def _micro_batch_times(spec: TrainSpec, stage: StageStep, machine: Machine) -> dict[str, float]:
    compute = stage.flops / machine.flops_per_second(spec.options.dtype_name)
    return {"compute": compute, **_times(spec.dims, stage.each_micro_batch, machine)}


def _exposed_times(
    dims: ParallelDims, stage: StageStep, machine: Machine, times: dict[str, float]
) -> dict[str, float]:
    """FSDP2's collectives, less what hides behind compute, and those that close the step."""
    fsdp, exposed = _times(dims, stage.fsdp, machine), _times(dims, stage.closing, machine)
    for axis, seconds in fsdp.items():
        exposed[axis] += seconds * (1 - min(machine.overlap, times["compute"] / sum(fsdp.values())))
    return exposed


def _times(
    dims: ParallelDims, collectives: Counter[Collective], machine: Machine
) -> defaultdict[str, float]:
    strides = {
        "pp": dims.dp * dims.tp,
        "dp": dims.tp,
        "expert_dp": dims.ep * dims.etp,
    }
    times: defaultdict[str, float] = defaultdict(float)
    for collective, count in collectives.items():
        stride = strides.get(collective.axes[-1], 1)
        times[axis_of(collective)] += count * machine.seconds(collective, stride)
    return times
