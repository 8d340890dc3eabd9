"""The layouts that fit, best first.

A trace takes a moment, so every variant first gets bounds on its memory and time. They are then
traced in the order of those bounds, until none that is left could be among the best.
"""

import dataclasses
import heapq
from dataclasses import dataclass
from typing import Any

from shardwise.plan.estimate import Cost, Estimate, estimate
from shardwise.plan.ranking.bounds import Bounds
from shardwise.plan.ranking.layouts import find_layouts, variants
from shardwise.plan.ranking.request import DEGREES, Request
from shardwise.plan.trace import Trace, Tracer
from shardwise.train.spec import TrainSpec
from shardwise.train.trials.trial import tried_spec


@dataclass(frozen=True)
class Fit:
    balanced: Estimate
    skewed: Estimate

    @property
    def spec(self) -> TrainSpec:
        return self.balanced.spec

    @property
    def peak(self) -> int:
        return max(self.balanced.memory.total, self.skewed.memory.total)


@dataclass(frozen=True)
class Ranking:
    fits: list[Fit]
    """By their time under skewed routing."""
    slower: list[Cost]
    """Of each such layout, the variant that could be fastest. Whether it fits may be open."""
    too_large: list[Cost]
    """Of each such layout, the variant that needs least. It needs at least this."""
    impossible: list[tuple[str, str]]
    """Degrees, and why they are ruled out."""


class Planner:
    """For one model. It keeps its traces from one request to the next."""

    def __init__(self, config: Any, request: Request) -> None:
        self._config, self._alone = config, dict[object, TrainSpec]()
        self.tracer = Tracer(self.one_device(request))

    def one_device(self, request: Request) -> TrainSpec:
        ones: dict[str, Any] = dict.fromkeys((*DEGREES, "micro_batch"), 1)
        options = dataclasses.replace(request.options, **ones, etp=None, stage_layers=())
        if (key := (options.lora, options.quantize)) not in self._alone:
            self._alone[key] = tried_spec(self._config, options, request.seq_len)
        options = dataclasses.replace(options, sequence_parallel=False, batch=request.batch)
        alone = dataclasses.replace(self._alone[key], seq_len=request.seq_len)
        alone = alone.under(options)
        return alone.with_pairs() if options.objective == "dpo" else alone

    def rank(self, request: Request, top: int) -> Ranking:
        layouts, impossible = find_layouts(request, self.one_device(request))
        bounds, usable = Bounds(self.tracer, request.machine, layouts), request.machine.usable_bytes
        queue: list[tuple[float, int, int, Cost]] = []
        fits, needs = dict[int, Fit](), dict[int, Cost]()

        def consider(layout: int, number: int, cost: Cost) -> None:
            if cost.memory.total <= usable:
                heapq.heappush(queue, (cost.seconds, layout, number, cost))
            else:
                needs[layout] = min(needs.get(layout, cost), cost, key=_bytes)

        for layout, spec in enumerate(layouts):
            for number, variant in enumerate(variants(spec, request)):
                consider(layout, number, bounds.of(variant))
        while queue and len(fits) < top:
            _, layout, number, cost = heapq.heappop(queue)
            if layout in fits:
                continue
            if isinstance(cost, Estimate):
                fits[layout] = Fit(self._estimate(request, cost.spec, 1.0), cost)
            else:
                consider(layout, number, self._skewed(request, cost.spec))
        slower = dict[int, Cost]()
        for _, layout, _, cost in sorted(each for each in queue if each[1] not in fits):
            slower.setdefault(layout, cost)
        too_large = [cost for at, cost in needs.items() if at not in fits and at not in slower]
        best = sorted(fits.values(), key=lambda fit: fit.skewed.seconds)
        return Ranking(
            best, [*slower.values()], sorted(too_large, key=_bytes), [*impossible.items()]
        )

    def evaluate(self, request: Request, spec: TrainSpec) -> Fit:
        return Fit(self._estimate(request, spec, 1.0), self._skewed(request, spec))

    def _skewed(self, request: Request, spec: TrainSpec) -> Estimate:
        skew = request.machine.skew_at(spec.sizes.experts, spec.dims.ep)
        return self._estimate(request, spec, skew)

    def _estimate(self, request: Request, spec: TrainSpec, skew: float) -> Estimate:
        row = self._one_row(request, spec.options.recompute)
        return estimate(spec, self.tracer.trace(spec, skew), request.machine, row.flops)

    def _one_row(self, request: Request, recompute: bool) -> Trace:
        return self.tracer.trace(self.one_device(request.with_options(recompute=recompute)))


def _bytes(cost: Cost) -> int:
    return cost.memory.total
