"""A plan as text."""

import itertools
from collections.abc import Iterator, Sequence

from shardwise.options import flag
from shardwise.plan.ranking.request import DEGREES
from shardwise.plan.summary import Json, size
from shardwise.plan.timing.step import AXES

_PARTS = ("weights", "gradients", "optimizer", "activations", "buffers", "total")
_CAUSES = ("compute", "memory", "host", "optimizer", "bubble", *AXES)
_LOSERS_SHOWN = 6


def render(plan: Json) -> str:
    sections = [_heading(plan)]
    if plan["layouts"]:
        sections += [_speeds(plan), _causes(plan), _memories(plan), _traffic(plan)]
    sections += [_losers(plan), _assumptions(plan)]
    if "explain" in plan:
        sections.append(_explanation(plan["explain"]))
    sections.append(_command(plan) if plan["layouts"] else _remedies(plan))
    return "\n\n".join(text for section in sections if (text := "\n".join(section)))


def table(rows: Sequence[Sequence[str]], left: int) -> Iterator[str]:
    """The first `left` columns are text, and the rest figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        padded = (c.ljust(w) if at < left else c.rjust(w) for at, (c, w) in enumerate(cells))
        yield f"  {'  '.join(padded)}".rstrip()


def _degrees(layout: Json) -> str:
    named = [f"{name}={layout[name]}" for name in DEGREES if layout[name] > 1]
    return " ".join(named) or "one device"


def _name(layout: Json) -> str:
    switches = ["sp"] * layout["sequence_parallel"] + ["recompute"] * layout["recompute"]
    return " ".join([_degrees(layout), *switches])


def _routings(plan: Json) -> list[str]:
    return ["balanced", "skewed"] if plan["experts"] else ["balanced"]


def _heading(plan: Json) -> Iterator[str]:
    machine, lora = plan["machine"], f", LoRA of rank {plan['lora']}" * bool(plan["lora"])
    lora += f" on {plan['quantized']}" * bool(plan["quantized"])
    yield f"{plan['model']}: {plan['parameters']:,} parameters, {plan['dtype']}{lora}"
    yield (
        f"{machine['devices']:,} x {machine['gpu']} of {size(machine['memory'])}, with "
        f"{size(machine['usable_memory'])} for tensors; a step is {plan['batch']:,} "
        f"{'pairs of twice' if plan['pairs'] else 'rows of'} "
        f"{plan['seq_len']:,} tokens"
    )
    yield "Every figure is an estimate, from a trace on meta tensors. Nothing was run."


def _speeds(plan: Json) -> Iterator[str]:
    routings, whole = _routings(plan), [f"{plan['steps']:,} steps"] if plan["steps"] else []
    yield "Layouts that fit, best first" + " by skewed routing (balanced / skewed)" * bool(
        plan["experts"]
    )
    rows = [
        ["#", "layout", "micro-batches", "imbalance", "seconds a step", "tokens/s", "MFU", *whole]
    ]
    for number, layout in enumerate(plan["layouts"], 1):
        rows.append(
            [
                f"{number}",
                _name(layout),
                f"{layout['micro_batches']} of {layout['micro_batch']}",
                " / ".join(f"{layout['imbalance'][name]:.2f}" for name in routings),
                " / ".join(_rounded(layout["seconds"][name]) for name in routings),
                _rounded(layout["tokens_per_s"]),
                f"{layout['mfu']:.0%}",
                *(_duration(layout["run_seconds"]) for _ in whole),
            ]
        )
    yield from table(rows, left=2)


def _rounded(number: float) -> str:
    """To three digits."""
    return f"{float(f'{number:.3g}'):,.12g}"


def _duration(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{_rounded(seconds / length)} {name}"


def _causes(plan: Json) -> Iterator[str]:
    yield "Where a step's time goes; under a mesh axis, to traffic that nothing hides"
    shares = [
        {
            cause: part / each["seconds"]["skewed"]
            for cause, part in each["seconds_by_cause"].items()
        }
        for each in plan["layouts"]
    ]
    shown = [cause for cause in _CAUSES if any(each.get(cause, 0) >= 0.005 for each in shares)]
    rows = [
        [f"{number}", *(f"{each.get(cause, 0):.0%}" for cause in shown)]
        for number, each in enumerate(shares, 1)
    ]
    yield from table([["#", *shown], *rows], left=1)


def _memories(plan: Json) -> Iterator[str]:
    yield "Memory of the fullest rank, at its peak"
    rows = [["#", "routing" * bool(plan["experts"]), "rank", *_PARTS]]
    for (number, layout), name in itertools.product(enumerate(plan["layouts"], 1), _routings(plan)):
        memory = layout["memory"][name]
        sizes = (size(memory[part]) for part in _PARTS)
        rows.append([f"{number}", name * bool(plan["experts"]), f"{memory['rank']}", *sizes])
    yield from table(rows, left=2)


def _traffic(plan: Json) -> Iterator[str]:
    sent = [layout["traffic"] for layout in plan["layouts"]]
    axes = [axis for axis in AXES if axis != "all" and any(axis in each for each in sent)]
    if axes:
        yield "Bytes that a rank sends in a step, by mesh axis"
        rows = [
            [f"{number}", *(size(each[axis]) if axis in each else "-" for axis in axes)]
            for number, each in enumerate(sent, 1)
        ]
        yield from table([["#", *axes], *rows], left=1)


def _losers(plan: Json) -> Iterator[str]:
    rows = []
    for cause, same in itertools.groupby(plan["rejected"], key=lambda each: each["cause"]):
        losers = list(same)
        rows += [
            [each.get("degrees") or _name(each), each["reason"]] for each in losers[:_LOSERS_SHOWN]
        ]
        if more := losers[_LOSERS_SHOWN:]:
            words = {"time": "slower still", "memory": "larger still", "shape": "impossible"}
            rows.append([f"{len(more)} more", f"{words[cause]}; --json lists them"])
    if rows:
        yield "Why the others lost" if plan["layouts"] else "No layout fits"
        yield from table(rows, left=2)


def _assumptions(plan: Json) -> Iterator[str]:
    machine = plan["machine"]
    yield f"Assumed, from --gpu {machine['gpu']} where you gave no figure"
    meanings = {
        "peak_tflops": "the maker's, of which MFU is a share",
        "tflops": "sustained by a device in large matmuls",
        "memory_bandwidth": "GB/s, the maker's",
        "node_size": "devices in a node",
        "switch_size": "nodes under one switch; a ring over more runs at half speed",
        "node_bandwidth": "GB/s a device, within its node",
        "network_bandwidth": "GB/s a device, between nodes",
        "latency": "microseconds for each doubling of a group",
        "host_time": "microseconds for each op",
        "overlap": "of FSDP2's traffic can hide behind compute; no other",
        "headroom": "of memory is left for all that is not a tensor",
    }
    if plan["experts"]:
        meanings["skew"] = "times their share goes to one rank's experts, in the best layout"
    rows = [[f"{flag(name)} {machine[name]:.4g}", words] for name, words in meanings.items()]
    yield from table(rows, left=2)


def _explanation(explanation: Json) -> Iterator[str]:
    yield f"Layer {explanation['layer']} under {_name(explanation)}, for one micro-batch"
    yield "Over tp, a tensor is R replicated, Sn split along dimension n, or P a pending sum."
    yield "One with no letter is this rank's own. FSDP2's collectives surround the layer."
    rows = [["module", "op", "operands -> results"]]
    for op in explanation["forward"]:
        if op["results"]:
            tensors = f"{' '.join(op['operands'])} -> {' '.join(op['results'])}"
            rows.append([op["module"] or "layer", op["name"], tensors])
        rows += [_collective(op["module"] or "layer", each) for each in op["collectives"]]
    rows += [_collective("backward", each) for each in explanation["backward"]]
    yield from table(rows, left=3)


def _collective(place: str, collective: Json) -> list[str]:
    axes, moved = " x ".join(collective["axes"]), size(collective["bytes"])
    return [place, collective["op"], f"* {collective['kind']} of {moved} over {axes}"]


def _remedies(plan: Json) -> Iterator[str]:
    yield "Any one of these would fit"
    rows = [
        [each["change"], f"{_name(each)} then needs {size(each['memory']['skewed']['total'])}"]
        for each in plan["remedies"]
    ]
    yield from table(rows, left=2)


def _command(plan: Json) -> Iterator[str]:
    devices, node_size = plan["machine"]["devices"], plan["machine"]["node_size"]
    if devices > node_size and devices % node_size == 0:
        yield "To train with the best, run this on every node, with the first node's name for HOST:"
        yield (
            f"torchrun --nnodes {devices // node_size} --nproc-per-node {node_size} "
            "--rdzv-backend c10d --rdzv-endpoint HOST -m \\"
        )
    elif devices > node_size:
        yield (
            f"To train with the best, start this under torchrun on {devices} devices in all, or "
            "as it is on one node that has so many:"
        )
    else:
        yield "To train with the best:"
    yield plan["layouts"][0]["command"]
