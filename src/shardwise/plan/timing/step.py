"""The seconds of a step, by what they are spent on.

A kernel takes the time of its FLOPs and that of its bytes, so a matmul of few rows pays for reading
its weight. Collectives inside a layer hide behind nothing. FSDP2's hide behind their layer's pass.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from shardwise.parallel.dims import ParallelDims
from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan import schedule
from shardwise.plan.timing.loads import FP32, Held, Load, Loads, PassLoad, each_once
from shardwise.plan.timing.rates import Rates
from shardwise.tensor.comm.transport import Collective
from shardwise.train.spec import TrainSpec

AXES = ("dp", "replica", "cp", "tp", "ep", "etp", "expert_dp", "pp", "all")
Times = defaultdict[str, float]
"""By mesh axis, or for compute, memory, host, optimizer or bubble."""

_IDLE_ROWS = 64
"""A grouped matmul pads each expert's rows to a tile of 128, by half of one on average."""
_GRADIENT_BYTES = 12
"""For each element and micro-batch: it is written, read, and added to a sum in fp32."""
_UPDATE_BYTES = 32
"""For each element: the norm reads its gradient, and AdamW reads four numbers and writes three."""
# The host's time, in ops.
_A_COLLECTIVE, _A_SHARDED_WEIGHT = 10, 4


def axis_of(collective: Collective) -> str:
    """Dispatch runs over ep and etp together, and counts as ep."""
    return "all" if len(collective.axes) > 2 else collective.axes[0]


def step_times(spec: TrainSpec, loads: Loads, kept: Unsharded, rates: Rates) -> Times:
    """Of the pipeline's slowest rank, which works but while the pipeline fills and drains."""
    dims, prices = spec.dims, _Prices(spec, kept, rates)
    layers = each_once(prices.of_block, loads.layers)
    stages = [layers[stage.start : stage.stop] for stage in dims.stages]
    stages[0].append(prices.of_block(loads.embedding, is_layer=False))
    stages[-1].append(prices.of_block(loads.head, is_layer=False))
    message = prices.of_message(loads.boundary_bytes)
    for index, stage in enumerate(stages):
        stage += [message] * ((index > 0) + (index < len(stages) - 1))
    paces = [
        sum(price.pace for stage in stages[rank :: dims.pp] for price in stage)
        for rank in range(dims.pp)
    ]
    slowest, times = paces.index(max(paces)), Times(float)
    # The first rank's count stands for all: they differ by a round at most.
    for stage, gathers in zip(stages[slowest :: dims.pp], schedule.gathers(dims, 0), strict=True):
        for price, count in Counter(stage).items():
            _add(times, price.each_micro_batch, count * dims.micro_batches)
            _add(times, price.each_gather, count * gathers)
            _add(times, price.once, count)
    if spec.aliases:
        times["pp"] += prices.of_tied(loads.embedding)
    times["bubble"] = (sum(paces) - paces[slowest]) / dims.vp
    return times


@dataclass(frozen=True, eq=False, slots=True)
class _Price:
    each_micro_batch: Times
    each_gather: Times
    once: Times
    pace: float
    """The sum of the first."""


def _add(total: Times, more: Times, count: float = 1) -> None:
    for cause, seconds in more.items():
        total[cause] += count * seconds


class _Prices:
    def __init__(self, spec: TrainSpec, kept: Unsharded, rates: Rates) -> None:
        self._spec, self._dims, self._kept, self._rates = spec, spec.dims, kept, rates
        self._strides = _strides(spec.dims)

    def of_message(self, size: float) -> _Price:
        seconds = self._seconds("send", size, "pp", min(self._dims.pp, 2))
        return _Price(Times(float, pp=seconds), Times(float), Times(float), seconds)

    def of_tied(self, embedding: Load) -> float:
        """The pipeline's ends sum its gradient."""
        size = FP32 * embedding.dense.trained / self._dims.shards
        return self._seconds("all_reduce", size, "pp", min(self._dims.pp, 2))

    def of_block(self, load: Load, *, is_layer: bool = True) -> _Price:
        kept, memory = self._kept, self._rates.memory
        gather, reduce, between, once = (Times(float) for _ in range(4))
        copied = sharded = 0.0
        for held, axis, ranks in self._units(load):
            gradients = FP32 * held.trained
            gather[axis] = self._seconds("all_gather", held.bytes, axis, ranks)
            reduce[axis] = self._seconds("reduce_scatter", gradients, axis, ranks)
            replicas = self._dims.replicas
            between["replica"] += self._seconds(
                "all_reduce", gradients / ranks, "replica", replicas
            )
            once["optimizer"] += _UPDATE_BYTES * held.trained / ranks / memory
            # FSDP2 copies what it has gathered out of its buffer.
            copied += 2 * held.bytes * (ranks > 1) / memory
            sharded += held.count * (ranks > 1)
        forward = self._pass(load, load.forward, sharded, reads=1, written=0)
        reads = 1 + (is_layer and self._spec.options.recompute)
        trained = load.dense.trained + load.experts.trained
        backward = self._pass(load, load.backward, sharded, reads=reads, written=trained)
        # Nothing runs beside the root's traffic, and a pipeline's schedule waits for all of it.
        hides = is_layer and self._dims.pp == 1
        before, after = (hides * sum(times.values()) for times in (forward, backward))

        arrival, each = self._exposed(before, gather), Times(float)
        arrival["memory"] += copied
        in_backward = [reduce] if kept < Unsharded.GRADIENTS else []
        if not kept and is_layer:
            in_backward.append(gather)
            each["memory"] += copied
        usual = self._exposed(after, *in_backward)
        for times in (forward, backward, usual, *([] if kept else [arrival])):
            _add(each, times)
        # The last backward pass has more to send than the others.
        _add(once, self._exposed(after, *(in_backward or [reduce]), between))
        _add(once, usual, -1)
        return _Price(each, arrival if kept else Times(float), once, sum(each.values()))

    def _units(self, load: Load) -> list[tuple[Held, str, int]]:
        dims = self._dims
        units = (load.dense, "dp", dims.shards), (load.experts, "expert_dp", dims.expert_shards)
        return [unit for unit in units if unit[0].count]

    def _pass(
        self, load: Load, each: PassLoad, sharded: float, reads: int, written: float
    ) -> Times:
        work, rates = each.work, self._rates
        reads *= bool(work.flops)  # An embedding reads only its tokens' rows.
        idle = 2 * _IDLE_ROWS * reads * load.experts.bytes / self._spec.compute_dtype.itemsize
        weights = reads * (load.dense.bytes + load.experts.bytes) + _GRADIENT_BYTES * written
        times = Times(float)
        times["compute"] = (
            work.matmul / rates.matmul
            + work.attention / rates.attention
            + (work.grouped_matmul + idle) / rates.grouped_matmul
        )
        times["memory"] = (work.bytes + weights) / rates.memory
        for collective, count in each.collectives.items():
            stride = self._strides.get(collective.axes[-1], 1)
            times[axis_of(collective)] += count * rates.seconds(collective, stride)
        ops = work.ops + _A_COLLECTIVE * each.collectives.total() + _A_SHARDED_WEIGHT * sharded
        times["host"] = max(ops * rates.op - sum(times.values()), 0.0)
        return times

    def _exposed(self, compute: float, *traffic: Times) -> Times:
        times = Times(float)
        for each in traffic:
            _add(times, each)
        total = sum(times.values())
        share = total and self._rates.exposed(total, compute) / total
        return Times(float, {axis: share * seconds for axis, seconds in times.items()})

    def _seconds(self, kind: str, size: float, axis: str, ranks: int) -> float:
        if ranks == 1 or not size:
            return 0.0
        collective = Collective(kind, round(size), (axis,), ranks, "", False)
        return self._rates.seconds(collective, self._strides[axis])


def _strides(dims: ParallelDims) -> dict[str, int]:
    """How far apart the ranks along each axis are. FSDP2's "dp" runs through cp's ranks too."""
    return {
        # Some message of a pipeline leaves its node if the run does.
        "pp": -(-dims.pp * dims.dp * dims.cp * dims.tp // 2),
        "replica": dims.shards * dims.tp,
        "dp": dims.tp,
        "cp": dims.tp,
        "expert_dp": dims.ep * dims.etp,
    }
