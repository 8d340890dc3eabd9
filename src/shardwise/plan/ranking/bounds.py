"""About the least memory and time that a layout can take, without a trace of its own.

One row is traced for each tp, with the experts spread as little as the layout's kind allows. That
is scaled to the micro-batch, and to cp and ep as if they split everything evenly.
"""

import dataclasses
import itertools
import math
from collections import Counter

from shardwise.parallel.dims import ParallelDims
from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan import schedule
from shardwise.plan.estimate import Cost
from shardwise.plan.fsdp import Memory
from shardwise.plan.machine import Machine
from shardwise.plan.routing import AssumedRouting
from shardwise.plan.timing.loads import FP32, TOKEN_MOVES, Load, Loads, PassLoad, each_once
from shardwise.plan.timing.step import Times, step_times
from shardwise.plan.trace import Tracer
from shardwise.tensor.comm.transport import Collective
from shardwise.train.spec import TrainSpec

_HEAD_COPIES = 3
"""Passes over attention's operands, to trade tokens for heads."""


class Bounds:
    def __init__(self, tracer: Tracer, machine: Machine, layouts: list[TrainSpec]) -> None:
        self._tracer, self._machine = tracer, machine
        self._rates = machine.rates(layouts[0].options.dtype_name)
        by_leanness = sorted((each.dims for each in layouts), key=lambda dims: (dims.etp, dims.ep))
        self._leanest = {_kind(dims): dims for dims in reversed(by_leanness)}
        self._shares: dict[object, Loads] = {}

    def of(self, spec: TrainSpec) -> Cost:
        """One that cannot fit is given no time."""
        loads, usable = self._share(spec), self._machine.usable_bytes
        # A rank of a pipeline keeps both. Otherwise, the most that could fit is the fastest.
        for kept in sorted(Unsharded, reverse=True) if spec.dims.pp == 1 else [Unsharded.GRADIENTS]:
            if (memory := _least_memory(spec, loads, kept)).total <= usable:
                return Cost(spec, memory, step_times(spec, loads, kept, self._rates))
        return Cost(spec, memory, Times(float))

    def _share(self, spec: TrainSpec) -> Loads:
        dims = spec.dims
        key = dims.cp, dims.tp, dims.ep, dims.micro_batch, spec.options.recompute
        if key not in self._shares:
            lean = self._leanest[_kind(dims)]
            traced = dataclasses.replace(
                lean, cp=1, micro_batch=1, stages=(range(spec.sizes.layers),), vp=1
            )
            trace = self._tracer.trace(dataclasses.replace(spec, dims=traced))
            row = Loads.of(trace, spec.compute_dtype)
            scale = _Scale(spec, traced, self._machine.skew_at(spec.sizes.experts, dims.ep))
            layers, boundary = each_once(scale, row.layers), row.boundary_bytes * scale.rows
            self._shares[key] = Loads(scale(row.embedding), layers, scale(row.head), boundary)
        return self._shares[key]


def _kind(dims: ParallelDims) -> tuple[int, bool]:
    """Its tp, and whether tokens travel to their experts."""
    return dims.tp, dims.ep * dims.etp not in (1, dims.tp)


class _Scale:
    """From a block's load under the `traced` degrees and even routing, to that under a spec's."""

    def __init__(self, spec: TrainSpec, traced: ParallelDims, skew: float) -> None:
        dims = self._dims = spec.dims
        self.rows = dims.micro_batch / dims.cp
        self._spread = dims.ep * dims.etp / (traced.ep * traced.etp)
        self._slots = self._arrivals = 1.0
        if spec.experts:
            many = math.lcm(spec.seq_len, spec.sizes.experts)
            now = AssumedRouting(spec.sizes, dims, skew)
            then = AssumedRouting(spec.sizes, traced, 1.0)
            self._slots = now.slots(many) * dims.ep / (then.slots(many) * traced.ep)
            self._arrivals = sum(now.counts(many)[1]) / sum(then.counts(many)[1])

    def __call__(self, load: Load) -> Load:
        passes = self._pass(load.forward), self._pass(load.backward)
        return Load(*passes, load.dense, load.experts.over(self._spread), load.saved * self.rows)

    def _pass(self, row: PassLoad) -> PassLoad:
        dims, rows, collectives = self._dims, self.rows, Counter[Collective]()
        for each, count in row.collectives.items():
            size = each.bytes * rows * (self._arrivals if each.op in TOKEN_MOVES else 1)
            ranks = dims.ep * dims.etp if each.axes == ("ep", "etp") else each.ranks
            collectives[dataclasses.replace(each, bytes=round(size), ranks=ranks)] += count
        if heads := round(row.work.head_bytes * rows * (dims.cp > 1)):
            collectives[Collective("all_to_all", heads, ("cp",), dims.cp, "", False)] = 1
        work = dataclasses.replace(
            row.work,
            matmul=row.work.matmul * rows,
            grouped_matmul=row.work.grouped_matmul * rows * self._slots,
            attention=row.work.attention * rows,
            bytes=row.work.bytes * rows + _HEAD_COPIES * heads,
        )
        return PassLoad(work, collectives)


def _least_memory(spec: TrainSpec, loads: Loads, kept: Unsharded) -> Memory:
    """The first rank has the most in flight. A later one may hold larger layers."""
    dims, usual = spec.dims, loads.layers[-1]
    firsts = (loads.layers[stage.start] for stage in dims.stages[: dims.pp])
    later = next((rank for rank, first in enumerate(firsts) if first is usual), 0)
    memories = (_least_on(rank, dims, loads, kept) for rank in {0, later})
    return max(memories, key=lambda each: each.total)


def _least_on(rank: int, dims: ParallelDims, loads: Loads, kept: Unsharded) -> Memory:
    stages = [loads.layers[stage.start : stage.stop] for stage in dims.stages[rank :: dims.pp]]
    ends = [loads.embedding] * (rank == 0) + [loads.head] * (rank == dims.pp - 1)
    blocks = Counter(itertools.chain(ends, *stages))
    weights = gradients = optimizer = whole = 0.0
    for load, count in blocks.items():
        for held, ranks in ((load.dense, dims.shards), (load.experts, dims.expert_shards)):
            weights += count * held.stored / ranks
            optimizer += count * held.moments / ranks
            stays_whole = kept is Unsharded.GRADIENTS
            gradients += count * FP32 * held.trained / (1 if stays_whole else ranks)
            whole += count * held.bytes * (ranks > 1 and bool(kept))
    if dims.vp > schedule.GATHERED_STAGES:
        whole /= dims.vp
    messages = (2 * dims.vp - 1) * (dims.pp > 1) * dims.micro_batches * loads.boundary_bytes
    saved = min(sum(max(load.saved, 0) for load in stage) for stage in stages)
    in_flight = schedule.in_flight(dims, rank)

    def memory(gradients: float, passes: int) -> Memory:
        return Memory(*map(int, (weights, gradients, optimizer, passes * saved, whole + messages)))

    # Gradients come with the first backward passes, and a stage's go with its last.
    if dims.vp == 1:
        later = memory(gradients, min(in_flight, dims.micro_batches - 1))
    elif (rounds := dims.micro_batches // dims.pp) > 1:
        later = memory(gradients, min(in_flight - 1, (rounds - 1) * dims.pp * dims.vp - 1))
    else:
        later = memory(gradients / dims.vp / 2, 0)
    return max(memory(0, in_flight), later, key=lambda each: each.total)
