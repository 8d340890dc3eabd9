"""The layouts that are worth a look, and the ways to run each.

A layout is the degrees that share out the devices, and ep. Its variants differ in replicas, vp,
micro-batch and recomputation.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from shardwise.errors import UsageError
from shardwise.options import flag
from shardwise.plan.ranking.request import DEGREES, Request
from shardwise.train.options import comma_separated
from shardwise.train.spec import TrainSpec

_MOST_MICRO_BATCH_TOKENS = 2**15
_LEAST_TOKENS_UNDER_CP = 2048
_WIDEST_TP = 8
_VP = (1, 2, 3, 4, 8)


def find_layouts(request: Request, alone: TrainSpec) -> tuple[list[TrainSpec], dict[str, str]]:
    """And why other degrees are ruled out. `alone` is the run on one device."""
    layouts, impossible = [], dict[str, str]()
    wanted = dataclasses.replace(request.options, batch=request.batch)
    for degrees in _degrees(request, alone.sizes.experts if alone.experts else 0):
        if objection := _objection(request, alone, **degrees):
            impossible.setdefault(*objection)
            continue
        try:
            layouts.append(alone.under(dataclasses.replace(wanted, **degrees)))
        except UsageError as error:
            named = (f"{k}={n}" for k, n in degrees.items() if n > 1 or k not in ("cp", "vp"))
            impossible[" ".join(named)] = str(error)
    if not layouts:
        raise UsageError(_why_none(request, impossible))
    return layouts, impossible


def variants(layout: TrainSpec, request: Request) -> Iterator[TrainSpec]:
    """Sequence parallelism sends the same bytes and keeps fewer, so it is on wherever tp is."""
    options, dims = layout.options, layout.dims
    choices: dict[str, Any] = {
        "sequence_parallel": [dims.tp > 1 and not layout.survey.has_custom_function],
        "recompute": [False, True],
        "vp": _chunks(layout),
        "replicas": _replicas(layout, request.machine.node_size),
        "micro_batch": _micro_batch_sizes(layout),
    }
    free = {name: values for name, values in choices.items() if name not in request.given}
    for values in itertools.product(*free.values()):
        yield layout.under(dataclasses.replace(options, **dict(zip(free, values, strict=True))))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _degrees(request: Request, experts: int) -> Iterator[dict[str, Any]]:
    devices, options, given = request.machine.devices, request.options, request.given
    stages, divisors = len(comma_separated(options.stage_layers)), _divisors(devices)

    def allowed(name: str, ranks: int) -> list[int]:
        values = [getattr(options, name)] if name in given else divisors
        return [value for value in values if ranks % value == 0]

    for tp in allowed("tp", devices):
        for pp in allowed("pp", devices // tp):
            # --stage-layers fixes pp x vp.
            vp = stages // pp if stages and "pp" in given and "vp" not in given else options.vp
            if stages not in (0, pp * vp) and "pp" not in given:
                continue
            for cp in allowed("cp", devices // (tp * pp)):
                dp = devices // (tp * pp * cp)
                if "dp" in given and dp != options.dp:
                    continue
                eps = [ep for ep in allowed("ep", dp * cp * tp) if ep <= max(experts, 1)]
                for ep in [options.ep] if "ep" in given else eps:
                    yield {"dp": dp, "cp": cp, "tp": tp, "pp": pp, "vp": max(vp, 1), "ep": ep}


def _objection(
    request: Request, alone: TrainSpec, *, cp: int, tp: int, pp: int, **_: int
) -> tuple[str, str] | None:
    """To degrees that the user has left open, and that would run but never be best."""
    sizes, given, attends = alone.sizes, request.given, alone.survey.attention
    if cp > 1 and "cp" not in given:
        most = max(alone.seq_len // _LEAST_TOKENS_UNDER_CP, 1)
        if not (attends and alone.paths.attention):
            return "cp above 1", "it splits Shardwise's attention, which this model does not use"
        if alone.own_mixing:
            return "cp above 1", "some layers would run whole rows on every rank; give --cp to try"
        if cp > most:
            return f"cp above {most}", f"a rank would get under {_LEAST_TOKENS_UNDER_CP:,} of a row"
        if cp * tp > sizes.heads:
            return f"cp x tp above {sizes.heads}", "some ranks would hold no attention heads"
    is_forced = "tp" in given or {"dp", "pp"} <= given
    if attends and tp > sizes.kv_heads and not is_forced:
        return f"tp above {sizes.kv_heads}", "some ranks would hold no attention heads"
    if tp > (widest := max(request.machine.node_size, _WIDEST_TP)) and not is_forced:
        return f"tp above {widest}", "every layer's collectives would cross nodes"
    if pp > 1 and alone.survey.crossing and "pp" not in given:
        return "pp above 1", alone.survey.crossing
    if pp > sizes.layers and "pp" not in given:
        return f"pp above {sizes.layers}", "some stages would hold no layers"
    return None


def _why_none(request: Request, impossible: dict[str, str]) -> str:
    names = [name for name in DEGREES if name in request.given]
    given = " ".join(f"{flag(name)} {getattr(request.options, name)}" for name in names)
    reasons = [f"with {degrees}, {why.rstrip('.')}" for degrees, why in impossible.items()]
    reason = "; ".join(reasons[:3]) or "dp x cp x tp x pp must equal the devices"
    return (
        f"No layout of --devices {request.machine.devices} has {given or 'these options'}: "
        f"{reason}. Change one of them, or leave degrees for the search to choose."
    )


def _chunks(layout: TrainSpec) -> list[int]:
    dims = layout.dims
    if dims.pp == 1 or layout.options.stage_layers:
        return [dims.vp]
    return [vp for vp in _VP if dims.pp * vp <= layout.sizes.layers]


def _replicas(layout: TrainSpec, node_size: int) -> list[int]:
    """Each of a node or more. A pipeline gathers about once a step, so has little to save."""
    dims = layout.dims
    ranks, experts = dims.dp * dims.cp * dims.tp, dims.ep * dims.etp
    more = _divisors(dims.dp)[1:] if dims.pp == 1 else []
    return [1, *(n for n in more if ranks // n >= node_size and ranks // n % experts == 0)]


def _micro_batch_sizes(layout: TrainSpec) -> list[int]:
    """Those that need no padding rows, each at most half the last."""
    dims, sizes = layout.dims, list[int]()
    rows, tokens = -(-layout.options.batch // dims.dp), _MOST_MICRO_BATCH_TOKENS * dims.cp * dims.tp
    for size in range(max(min(tokens // layout.seq_len, rows // dims.pp), 1), 0, -1):
        if rows % size == 0 and (not sizes or 2 * size <= sizes[-1]):
            sizes.append(size)
    return sizes[::-1]
