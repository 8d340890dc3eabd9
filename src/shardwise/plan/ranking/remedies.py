"""When no layout fits: the changes that would make one, each of them planned to be sure."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardwise.errors import UsageError
from shardwise.options import MOST_RANKS, flag
from shardwise.plan.ranking.planner import Fit, Planner, Ranking
from shardwise.plan.ranking.request import CHOICES, Request

_LORA_RANK = 16
_SHORTEST_ROW = 128
_CLOSEST = 3


@dataclass(frozen=True)
class Remedy:
    change: str
    fit: Fit


def find_remedies(planner: Planner, request: Request, ranking: Ranking) -> list[Remedy]:
    """The first is a device large enough for the leanest layout."""
    closest = (planner.evaluate(request, each.spec) for each in ranking.too_large[:_CLOSEST])
    leanest = min(closest, key=lambda fit: fit.peak)
    gigabytes = -int(-leanest.peak / (1 - request.machine.headroom) // 1e9)
    remedies = [Remedy(f"--memory {gigabytes}GB", leanest)]
    # Its layers' arrangement is kept, so that each attempt takes few new traces.
    dims = leanest.spec.dims
    narrow = request.with_options(tp=dims.tp, ep=dims.ep)
    if "micro_batch" not in request.given:
        narrow = narrow.with_options(micro_batch=1)
    savings = _cheaper(narrow), _quantized(narrow), _shorter(narrow)
    for attempts in (_more_devices(narrow), _unpinned(request), *savings):
        if remedy := _first_that_fits(planner, attempts):
            remedies.append(remedy)
    return remedies


def _first_that_fits(planner: Planner, attempts: Iterable[tuple[str, Request]]) -> Remedy | None:
    for change, request in attempts:
        try:
            fits = planner.rank(request, top=1).fits
        except UsageError:  # The change does not apply to this model.
            return None
        if fits:
            return Remedy(change, fits[0])
    return None


def _more_devices(request: Request) -> Iterator[tuple[str, Request]]:
    machine, given = request.machine, request.given - {"dp"}
    while 2 * machine.devices <= MOST_RANKS:
        machine = dataclasses.replace(machine, devices=2 * machine.devices)
        change = f"--devices {machine.devices}" + (" without --dp" * ("dp" in request.given))
        yield change, dataclasses.replace(request, machine=machine, given=given)


def _unpinned(request: Request) -> Iterator[tuple[str, Request]]:
    if pinned := [name for name in CHOICES if name in request.given]:
        free = dataclasses.replace(request, given=request.given - set(pinned))
        yield f"leaving {', '.join(map(flag, pinned))} to the search", free


def _cheaper(request: Request) -> Iterator[tuple[str, Request]]:
    if request.options.dtype != "bf16":
        yield "--dtype bf16", request.with_options(dtype="bf16")
    if not request.options.lora:
        lora = request.with_options(dtype="bf16", lora=_LORA_RANK)
        yield f"--dtype bf16 --lora {_LORA_RANK}", lora


def _quantized(request: Request) -> Iterator[tuple[str, Request]]:
    options = request.options
    if not (options.quantize or options.stored_quantization):
        needed = {"dtype": "bf16", "lora": options.lora or _LORA_RANK, "quantize": "nf4"}
        changes = (f"{flag(k)} {v}" for k, v in needed.items() if getattr(options, k) != v)
        yield " ".join(changes), request.with_options(**needed)


def _shorter(request: Request) -> Iterator[tuple[str, Request]]:
    seq_len = request.seq_len
    while (seq_len := seq_len // 2) >= _SHORTEST_ROW:
        yield f"--seq-len {seq_len}", dataclasses.replace(request, seq_len=seq_len)
