"""The layouts that fit, best first.

A trace takes a moment, so each arrangement of a layer is traced once, on one row. Scaling that
gives every variant a time and a floor under its memory. Only those that can win are then traced.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardwise.errors import UsageError
from shardwise.options import flag
from shardwise.plan.estimate import Estimate, estimate
from shardwise.plan.machine import Machine
from shardwise.plan.meter import Span
from shardwise.plan.trace import Block, Pass, Trace, Tracer
from shardwise.tensor.comm.transport import Collective
from shardwise.train.options import TrainOptions, comma_separated
from shardwise.train.spec import TrainSpec
from shardwise.train.trials.trial import tried_spec

DEGREES = ("dp", "tp", "pp", "ep")
CHOICES = (*DEGREES, "sequence_parallel", "micro_batch", "recompute")
"""The options that the search sets, unless the user has."""
_MOST_MICRO_BATCH_TOKENS = 2**15


@dataclass(frozen=True)
class Request:
    options: TrainOptions
    seq_len: int
    machine: Machine
    given: frozenset[str]
    """The names of the options that the user has set."""

    def with_options(self, **values: Any) -> "Request":
        options = dataclasses.replace(self.options, **values)
        return dataclasses.replace(self, options=options, given=self.given | set(values))

    @property
    def batch(self) -> int:
        """Left out, it gives every device a row."""
        batch = self.options.batch
        return batch if "batch" in self.given else max(batch, self.machine.devices)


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
    slower: list[Estimate]
    """Scaled from one row. Whether they fit is not settled."""
    too_large: list[Estimate]
    """Of each such layout, the variant that needs least. It needs at least this."""
    impossible: list[tuple[str, str]]
    """Degrees, and why they are ruled out."""


class Planner:
    """For one model. It keeps its traces from one request to the next."""

    def __init__(self, config: Any, request: Request) -> None:
        self._config, self._alone = config, dict[object, TrainSpec]()
        self.tracer = Tracer(self.one_device(request))

    def one_device(self, request: Request) -> TrainSpec:
        options = dataclasses.replace(
            request.options, dp=1, tp=1, pp=1, ep=1, etp=None, stage_layers=(), micro_batch=1
        )
        if (key := (options.lora, options.quantize)) not in self._alone:
            self._alone[key] = tried_spec(self._config, options, request.seq_len)
        options = dataclasses.replace(options, sequence_parallel=False, batch=request.batch)
        alone = dataclasses.replace(self._alone[key], seq_len=request.seq_len)
        alone = alone.under(options)
        return alone.with_pairs() if options.objective == "dpo" else alone

    def rank(self, request: Request, top: int) -> Ranking:
        layouts, impossible = self._layouts(request)
        guesses = [
            (index, self._guess(request, variant))
            for index, layout in enumerate(layouts)
            for variant in _variants(layout, request)
        ]
        usable, fits = request.machine.usable_bytes, dict[int, Fit]()
        slower, needs = dict[int, Estimate](), dict[int, list[Estimate]]()
        for index, guess in sorted(guesses, key=lambda each: each[1].seconds):
            if index in fits or index in slower:
                continue
            if guess.memory.total > usable:
                needs.setdefault(index, []).append(guess)
            elif len(fits) >= top:
                slower[index] = guess
            elif (skewed := self._exact(request, guess.spec, skew=True)).memory.total > usable:
                needs.setdefault(index, []).append(skewed)
            else:
                fits[index] = Fit(self._exact(request, guess.spec, skew=False), skewed)
        too_large = [min(needs[i], key=_bytes) for i in needs if i not in fits and i not in slower]
        best = sorted(fits.values(), key=lambda fit: fit.balanced.seconds)
        return Ranking(best, list(slower.values()), sorted(too_large, key=_bytes), impossible)

    def evaluate(self, request: Request, spec: TrainSpec) -> Fit:
        return Fit(*(self._exact(request, spec, skew=skew) for skew in (False, True)))

    def _exact(self, request: Request, spec: TrainSpec, *, skew: bool) -> Estimate:
        trace = self.tracer.trace(spec, request.machine.skew if skew else 1.0)
        return self._estimate(request, spec, trace)

    def _guess(self, request: Request, spec: TrainSpec) -> Estimate:
        options = dataclasses.replace(spec.options, micro_batch=1, recompute=False)
        row, again = self.tracer.trace(spec.under(options)), 0.0
        if spec.options.recompute:
            # Recomputation stops once it has all that backward needs, short of the layer's end.
            once, twice = (self._one_row(request, recompute) for recompute in (False, True))
            again = (twice.flops - once.flops) / sum(block.forward.flops for block in once.layers)
        return self._estimate(request, spec, _scaled(row, spec, again))

    def _estimate(self, request: Request, spec: TrainSpec, trace: Trace) -> Estimate:
        row = self._one_row(request, spec.options.recompute)
        return estimate(spec, trace, request.machine, row.flops)

    def _one_row(self, request: Request, recompute: bool) -> Trace:
        return self.tracer.trace(self.one_device(request.with_options(recompute=recompute)))

    def _layouts(self, request: Request) -> tuple[list[TrainSpec], list[tuple[str, str]]]:
        alone, layouts, impossible = self.one_device(request), [], {}
        sizes, wanted = alone.sizes, dataclasses.replace(request.options, batch=request.batch)
        for degrees in _degrees(request, sizes.experts if alone.experts else 0):
            tp, pp = degrees["tp"], degrees["pp"]
            if (
                alone.survey.attention
                and tp > sizes.kv_heads
                and "tp" not in request.given
                and not _is_forced(request)
            ):
                impossible[f"tp above {sizes.kv_heads}"] = (
                    "some ranks would hold no attention heads"
                )
            elif pp > 1 and alone.survey.crossing and "pp" not in request.given:
                impossible["pp above 1"] = alone.survey.crossing
            elif pp > sizes.layers and "pp" not in request.given:
                impossible[f"pp above {sizes.layers}"] = "some stages would hold no layers"
            else:
                try:
                    layouts.append(alone.under(dataclasses.replace(wanted, **degrees)))
                except UsageError as error:
                    impossible[" ".join(f"{k}={n}" for k, n in degrees.items())] = str(error)
        if not layouts:
            raise UsageError(_why_none(request, impossible))
        return layouts, list(impossible.items())


def _bytes(estimate: Estimate) -> int:
    return estimate.memory.total


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _is_forced(request: Request) -> bool:
    return {"dp", "pp"} <= request.given


def _degrees(request: Request, experts: int) -> Iterator[dict[str, Any]]:
    devices, options = request.machine.devices, request.options
    stages = len(comma_separated(options.stage_layers))

    def allowed(name: str, values: list[int]) -> list[int]:
        return [v for v in values if name not in request.given or v == getattr(options, name)]

    for tp in allowed("tp", _divisors(devices)):
        for pp in allowed("pp", _divisors(devices // tp)):
            if stages not in (0, pp) and "pp" not in request.given:
                continue
            for dp in allowed("dp", [devices // (tp * pp)]):
                eps = [ep for ep in _divisors(dp * tp) if ep <= max(experts, 1)]
                for ep in [options.ep] if "ep" in request.given else eps:
                    yield {"dp": dp, "tp": tp, "pp": pp, "ep": ep}


def _why_none(request: Request, impossible: dict[str, str]) -> str:
    names = [name for name in DEGREES if name in request.given]
    given = " ".join(f"{flag(name)} {getattr(request.options, name)}" for name in names)
    reasons = [f"with {degrees}, {why.rstrip('.')}" for degrees, why in impossible.items()]
    reason = "; ".join(reasons[:3]) or "dp x tp x pp must equal the devices"
    return (
        f"No layout of --devices {request.machine.devices} has {given or 'these options'}: "
        f"{reason}. Change one of them, or leave degrees for the search to choose."
    )


def _variants(layout: TrainSpec, request: Request) -> Iterator[TrainSpec]:
    """Sequence parallelism sends the same bytes and keeps fewer, so it is on wherever tp is."""
    given, options, dims = request.given, layout.options, layout.dims
    if "sequence_parallel" not in given:
        options = dataclasses.replace(
            options, sequence_parallel=dims.tp > 1 and not layout.survey.has_custom_function
        )
    sizes = [dims.micro_batch] if "micro_batch" in given else _micro_batch_sizes(layout)
    for recompute in [options.recompute] if "recompute" in given else [False, True]:
        for size in sizes:
            yield layout.under(dataclasses.replace(options, micro_batch=size, recompute=recompute))


def _micro_batch_sizes(layout: TrainSpec) -> list[int]:
    """Those that need no padding rows, each at most half the last."""
    rows, sizes = -(-layout.options.batch // layout.dims.dp), list[int]()
    most = max(min(_MOST_MICRO_BATCH_TOKENS // layout.seq_len, rows // layout.dims.pp), 1)
    for size in range(most, 0, -1):
        if rows % size == 0 and (not sizes or 2 * size <= sizes[-1]):
            sizes.append(size)
    return sizes[::-1]


def _scaled(row: Trace, spec: TrainSpec, again: float) -> Trace:
    """From one row with nothing recomputed. `again` is the share of a layer that runs twice."""
    rows, recompute = spec.dims.micro_batch, spec.options.recompute

    def sent(each: Pass, times: float) -> list[Collective]:
        return [dataclasses.replace(c, bytes=round(c.bytes * times)) for c in each.collectives]

    def scaled(each: Pass) -> Pass:
        return Pass(list(each.events), sent(each, rows), each.flops * rows)

    def block(one: Block) -> Block:
        return Block(one.weights, scaled(one.forward), scaled(one.backward))

    def layer(one: Block) -> Block:
        """What it keeps for backward grows with the rows, unless it is recomputed."""
        grown, more = block(one), one.forward.net * (-1 if recompute else rows - 1)
        grown.forward.events.append(Span(max(more, 0), more))
        if grown.backward.events:
            grown.backward.events.insert(0, Span(max(-more, 0), -more))
        if recompute:
            grown.backward.collectives += sent(one.forward, rows * again)
            grown.backward.flops += grown.forward.flops * again
        return grown

    layers = {key: layer(one) for key, one in {id(one): one for one in row.layers}.items()}
    return Trace(
        block(row.embedding),
        [layers[id(one)] for one in row.layers],
        block(row.head),
        row.boundary_bytes * rows,
    )
