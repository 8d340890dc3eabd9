"""A plan as plain data: what `--json` prints, and what the tables are drawn from."""

import dataclasses
import shlex
from collections.abc import Sequence
from typing import Any

from shardwise.options import flag
from shardwise.plan.estimate import Estimate
from shardwise.plan.explain import explain
from shardwise.plan.remedies import find_remedies
from shardwise.plan.search import DEGREES, Fit, Planner, Ranking, Request
from shardwise.train.spec import TrainSpec

Json = dict[str, Any]


def make_plan(
    config: Any, request: Request, *, top: int, explained: bool = False, words: Sequence[str] = ()
) -> Json:
    """`words` are the user's own arguments for `train`, which each command repeats."""
    planner, machine = Planner(config, request), request.machine
    ranking, alone = planner.rank(request, top), planner.one_device(request)
    remedies = [] if ranking.fits else find_remedies(planner, request, ranking)
    plan = {
        "estimate": True,
        "model": request.options.model,
        "parameters": sum(p.numel() for p in alone.meta_model().parameters()),
        "experts": alone.sizes.experts,
        "batch": request.batch,
        "seq_len": request.seq_len,
        "pairs": alone.pairs,
        "dtype": request.options.dtype_name,
        "lora": request.options.lora,
        "quantized": (encoding := alone.options.held_encoding) and encoding.name,
        "machine": dataclasses.asdict(machine)
        | {
            "memory": machine.memory_bytes,
            "usable_memory": machine.usable_bytes,
            "tflops": machine.flops_per_second(request.options.dtype_name) / 1e12,
        },
        "layouts": [
            _fit(fit) | {"command": _command(fit.spec, request, words)} for fit in ranking.fits
        ],
        "rejected": _rejected(ranking),
        "remedies": [{"change": each.change, **_fit(each.fit)} for each in remedies],
    }
    if explained:
        spec = (ranking.fits[0] if ranking.fits else remedies[0].fit).spec
        plan["explain"] = _layout(spec) | dataclasses.asdict(explain(planner.tracer, spec))
    return plan


def size(count: float) -> str:
    unit = next((unit for unit in (4, 3, 2, 1) if count >= 1000**unit), 0)
    value = count / 1000**unit
    return f"{value:.{0 if value >= 100 or not unit else 1}f} {'kMGT'[unit - 1] * bool(unit)}B"


def _layout(spec: TrainSpec) -> Json:
    dims, options = spec.dims, spec.options
    return {
        **{name: getattr(dims, name) for name in (*DEGREES, "etp", "micro_batch")},
        "micro_batches": dims.micro_batches,
        "sequence_parallel": options.sequence_parallel,
        "recompute": options.recompute,
    }


def _fit(fit: Fit) -> Json:
    balanced, routings = fit.balanced, {"balanced": fit.balanced, "skewed": fit.skewed}
    return {
        **_layout(fit.spec),
        "memory": {
            name: {**dataclasses.asdict(each.memory), "total": each.memory.total, "rank": each.rank}
            for name, each in routings.items()
        },
        "traffic": {axis: round(sent) for axis, sent in balanced.traffic.items()},
        "bubble": balanced.bubble,
        "imbalance": {name: each.imbalance for name, each in routings.items()},
        "seconds": {name: each.seconds for name, each in routings.items()},
        "collectives": [
            dataclasses.asdict(collective) | {"count": count}
            for collective, count in balanced.collectives.items()
        ],
    }


def _command(spec: TrainSpec, request: Request, words: Sequence[str]) -> str:
    options, chosen = spec.options, []
    for name, placeholder in (("data", "DATA"), ("out", "OUT")):
        if name not in request.given:
            chosen += [flag(name), placeholder]
    for name in ("batch", *DEGREES, "micro_batch"):
        if name not in request.given and (getattr(options, name) > 1 or name not in DEGREES[1:]):
            chosen += [flag(name), str(getattr(options, name))]
    for name in ("sequence_parallel", "recompute"):
        if name not in request.given and getattr(options, name):
            chosen.append(flag(name))
    return shlex.join(["shardwise", "train", *words, *chosen])


def _rejected(ranking: Ranking) -> list[Json]:
    slower = [
        {"cause": "time", "reason": _why_slower(each, ranking.fits[0].balanced)}
        | _layout(each.spec)
        for each in ranking.slower
    ]
    too_large = [
        {"cause": "memory", "reason": _why_too_large(each)} | _layout(each.spec)
        for each in ranking.too_large
    ]
    impossible = [
        {"cause": "shape", "degrees": degrees, "reason": reason}
        for degrees, reason in ranking.impossible
    ]
    return [*slower, *too_large, *impossible]


def _why_too_large(estimate: Estimate) -> str:
    parts = dataclasses.asdict(estimate.memory)
    largest = max(parts, key=parts.__getitem__)
    return f"needs {size(estimate.memory.total)} or more, {size(parts[largest])} of it {largest}"


def _why_slower(estimate: Estimate, best: Estimate) -> str:
    cause = max(estimate.times, key=lambda name: estimate.times[name] - best.times.get(name, 0))
    options, dims = estimate.spec.options, estimate.spec.dims
    if cause == "bubble":
        words = f"a pipeline bubble of {estimate.bubble:.0%}"
    elif cause != "compute":
        words = f"traffic over {cause} ({size(estimate.traffic.get(cause, 0))} a step)"
    elif dims.dp * dims.micro_batch * dims.micro_batches > options.batch:
        words = f"padding, as --batch {options.batch} does not fill its micro-batches"
    elif options.recompute and not best.spec.options.recompute:
        words = "the recomputation that it needs to fit"
    else:
        words = f"a load imbalance of {estimate.imbalance:.2f}"
    return f"{estimate.seconds / best.seconds:.2f} times as long, most of all from {words}"
