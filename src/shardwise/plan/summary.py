"""A plan as plain data: what `--json` prints, and what the tables are drawn from."""

import dataclasses
import shlex
from collections.abc import Sequence
from typing import Any

from shardwise.options import flag
from shardwise.plan.estimate import Cost
from shardwise.plan.explain import explain
from shardwise.plan.ranking.planner import Fit, Planner, Ranking
from shardwise.plan.ranking.remedies import find_remedies
from shardwise.plan.ranking.request import DEGREES, Request
from shardwise.plan.timing.gpus import GPUS
from shardwise.train.spec import TrainSpec
from shardwise.train.throughput import Work
from shardwise.train.trials.rows import FullRows

Json = dict[str, Any]
_CAUSES = {"memory": "memory-bound work", "host": "the host", "optimizer": "the optimizer"}


def make_plan(
    config: Any, request: Request, *, top: int, explained: bool = False, words: Sequence[str] = ()
) -> Json:
    """`words` are the user's own arguments for `train`, which each command repeats."""
    planner = Planner(config, request)
    ranking, alone = planner.rank(request, top), planner.one_device(request)
    remedies = [] if ranking.fits else find_remedies(planner, request, ranking)
    best = (ranking.fits[0] if ranking.fits else remedies[0].fit).spec
    plan = {
        "estimate": True,
        "model": request.options.model,
        "parameters": sum(p.numel() for p in alone.meta_model().parameters()),
        "experts": alone.sizes.experts,
        "batch": request.batch,
        "seq_len": request.seq_len,
        "steps": request.options.steps,
        "pairs": alone.pairs,
        "dtype": request.options.dtype_name,
        "lora": request.options.lora,
        "quantized": (encoding := alone.options.held_encoding) and encoding.name,
        "machine": _machine(request, best),
        "layouts": [
            _fit(fit, request) | {"command": _command(fit.spec, request, words)}
            for fit in ranking.fits
        ],
        "rejected": _rejected(ranking),
        "remedies": [{"change": each.change, **_fit(each.fit, request)} for each in remedies],
    }
    if explained:
        plan["explain"] = _layout(best) | dataclasses.asdict(explain(planner.tracer, best))
    return plan


def size(count: float) -> str:
    unit = next((unit for unit in (4, 3, 2, 1) if count >= 1000**unit), 0)
    value = count / 1000**unit
    return f"{value:.{0 if value >= 100 or not unit else 1}f} {'kMGT'[unit - 1] * bool(unit)}B"


def _machine(request: Request, best: TrainSpec) -> Json:
    """With the figures in effect for those that were left out."""
    machine = request.machine
    rates = machine.rates(request.options.dtype_name)
    return dataclasses.asdict(machine) | {
        "memory": machine.memory_bytes,
        "usable_memory": machine.usable_bytes,
        "peak_tflops": rates.peak / 1e12,
        "memory_bandwidth": machine.memory_bandwidth or GPUS[machine.gpu].memory_bandwidth,
        "tflops": machine.tflops or rates.matmul / 1e12,
        "node_bandwidth": machine.node_bandwidth or rates.node / 1e9,
        "network_bandwidth": machine.network_bandwidth or rates.network / 1e9,
        "skew": machine.skew or machine.skew_at(best.sizes.experts, best.dims.ep),
    }


def _layout(spec: TrainSpec) -> Json:
    dims, options = spec.dims, spec.options
    return {
        **{name: getattr(dims, name) for name in (*DEGREES, "etp", "micro_batch")},
        "micro_batches": dims.micro_batches,
        "sequence_parallel": options.sequence_parallel,
        "recompute": options.recompute,
    }


def _fit(fit: Fit, request: Request) -> Json:
    balanced, routings = fit.balanced, {"balanced": fit.balanced, "skewed": fit.skewed}
    return {
        **_layout(fit.spec),
        **_speed(fit.skewed, request),
        "skew": request.machine.skew_at(fit.spec.sizes.experts, fit.spec.dims.ep),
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


def _speed(cost: Cost, request: Request) -> Json:
    """MFU counts what `train` reports as `flops_per_s`."""
    spec, steps = cost.spec, request.options.steps
    rows, devices = spec.options.batch, spec.dims.mesh.size
    row = FullRows(1, spec.seq_len, spec.sizes.vocabulary, packed=spec.pairs).batch([0])
    peak = request.machine.rates(spec.options.dtype_name).peak
    return {
        "tokens_per_s": rows * spec.seq_len / cost.seconds,
        "mfu": rows * Work.of(spec).flops(row, spec.seq_len) / (cost.seconds * devices * peak),
        "run_seconds": steps and steps * cost.seconds,
        "seconds_by_cause": {cause: seconds for cause, seconds in cost.times.items() if seconds},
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
        {"cause": "time", "reason": _why_slower(each, ranking.fits[0].skewed)} | _layout(each.spec)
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


def _why_too_large(cost: Cost) -> str:
    parts = dataclasses.asdict(cost.memory)
    largest = max(parts, key=parts.__getitem__)
    return f"needs {size(cost.memory.total)} or more, {size(parts[largest])} of it {largest}"


def _why_slower(cost: Cost, best: Cost) -> str:
    cause = max(cost.times, key=lambda name: cost.times[name] - best.times.get(name, 0))
    options, dims = cost.spec.options, cost.spec.dims
    if cause == "bubble":
        words = f"a pipeline bubble of {cost.bubble:.0%}"
    elif cause != "compute":
        words = _CAUSES.get(cause, f"traffic over {cause}")
    elif dims.dp * dims.micro_batch * dims.micro_batches > options.batch:
        words = f"padding, as --batch {options.batch} does not fill its micro-batches"
    elif options.recompute and not best.spec.options.recompute:
        words = "recomputation"
    else:
        words = "work that is shared unevenly"
    return f"{cost.seconds / best.seconds:.2f} times as long or more, most of all from {words}"
