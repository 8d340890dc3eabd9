"""The least memory and time that a layout can take, from one row's trace on one device.

Everything is taken to split evenly, with only the collectives that no such layout can do without.
"""

import dataclasses
import itertools
from collections import Counter

from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan import schedule
from shardwise.plan.estimate import Cost
from shardwise.plan.fsdp import Memory
from shardwise.plan.machine import Machine
from shardwise.plan.meter import Work
from shardwise.plan.routing import AssumedRouting
from shardwise.plan.timing.loads import FP32, Load, Loads, PassLoad, each_once
from shardwise.plan.timing.step import Times, step_times
from shardwise.tensor.comm.transport import Collective
from shardwise.train.spec import TrainSpec


class Bounds:
    def __init__(self, machine: Machine, dtype: str, rows: dict[bool, Loads]) -> None:
        """`rows` are without recomputation and with it."""
        self._machine, self._rates, self._rows = machine, machine.rates(dtype), rows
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
        dims, recompute = spec.dims, spec.options.recompute
        if (key := (dims.cp, dims.tp, dims.ep, dims.micro_batch, recompute)) not in self._shares:
            row = self._rows[recompute]
            split = _Split(spec, self._machine.skew_at(spec.sizes.experts, dims.ep))
            ends = split.of(row.embedding, is_layer=False), split.of(row.head, is_layer=False)
            layers = each_once(split.of, row.layers)
            self._shares[key] = Loads(ends[0], layers, ends[1], row.boundary_bytes * split.share)
        return self._shares[key]


class _Split:
    def __init__(self, spec: TrainSpec, skew: float) -> None:
        dims = self._dims = spec.dims
        self._recompute = spec.options.recompute
        self.share = dims.micro_batch / (dims.cp * dims.tp)
        """A rank's part of a micro-batch, in rows."""
        tokens, token = (
            int(spec.seq_len * self.share),
            spec.sizes.hidden * spec.compute_dtype.itemsize,
        )
        self._hidden_bytes, self._dispatched, self._skew = tokens * dims.tp * token, 0, 1.0
        if (group := dims.ep * dims.etp) > 1 and spec.experts:
            routing, all_tokens = AssumedRouting(spec.sizes, dims, skew), spec.seq_len * group
            self._skew = routing.slots(all_tokens) * dims.ep / (all_tokens * spec.sizes.top_k)
            self._dispatched = (group != dims.tp) * sum(routing.counts(tokens)[1]) * token

    def of(self, load: Load, *, is_layer: bool = True) -> Load:
        dims, again = self._dims, is_layer and self._recompute
        forward, backward = (
            PassLoad(
                self._work(each.work),
                self._collectives(load, each, runs) if is_layer else Counter(),
            )
            for each, runs in ((load.forward, 1), (load.backward, 1 + again))
        )
        held = load.dense.over(dims.tp), load.experts.over(dims.ep * dims.etp)
        return Load(forward, backward, *held, load.saved * self.share)

    def _work(self, row: Work) -> Work:
        names = ("matmul", "grouped_matmul", "attention", "bytes")
        work = dataclasses.replace(row, **{n: getattr(row, n) * self.share for n in names})
        work.grouped_matmul *= self._skew
        return work

    def _collectives(self, load: Load, each: PassLoad, runs: int) -> Counter[Collective]:
        """In a pass that goes through the layer `runs` times. Recomputation may skip its last."""
        dims, found = self._dims, Counter[Collective]()
        dispatches = bool(load.experts.count and self._dispatched)

        def add(kind: str, size: float, axes: tuple[str, ...], ranks: int, count: int) -> None:
            if ranks > 1 and size and each.work.ops:
                found[Collective(kind, round(size), axes, ranks, "", False)] += count

        blocks = max(bool(each.work.attention) + (not dispatches), 1)
        add("all_gather", self._hidden_bytes, ("tp",), dims.tp, 2 * blocks * runs - runs + 1)
        add("all_to_all", each.work.head_bytes * self.share, ("cp",), dims.cp, 1)
        group = dims.ep * dims.etp
        add("all_to_all", dispatches * self._dispatched, ("ep", "etp"), group, runs + 1)
        return found


def _least_memory(spec: TrainSpec, loads: Loads, kept: Unsharded) -> Memory:
    """Of the pipeline's first rank, which has the most in flight."""
    dims = spec.dims
    stages = [loads.layers[stage.start : stage.stop] for stage in dims.stages[:: dims.pp]]
    blocks = Counter([loads.embedding, *itertools.chain(*stages), *[loads.head] * (dims.pp == 1)])
    weights = gradients = optimizer = whole = 0.0
    for load, count in blocks.items():
        for held, ranks in ((load.dense, dims.shards), (load.experts, dims.expert_shards)):
            weights += count * held.stored / ranks
            optimizer += count * held.moments / ranks
            stays_whole = kept is Unsharded.GRADIENTS
            gradients += count * FP32 * held.trained / (1 if stays_whole else ranks)
            whole += count * held.bytes * (ranks > 1 and bool(kept))
    whole *= dims.vp <= schedule.GATHERED_STAGES
    messages = (2 * dims.vp - 1) * (dims.pp > 1) * dims.micro_batches * loads.boundary_bytes
    saved = min(sum(max(load.saved, 0) for load in stage) for stage in stages)
    activations = schedule.in_flight(dims, 0) * saved
    if dims.micro_batches <= dims.pp * min(dims.vp, 2):  # Gradients may come only as those go.
        gradients = 0
    return Memory(*map(int, (weights, gradients, optimizer, activations, whole + messages)))
