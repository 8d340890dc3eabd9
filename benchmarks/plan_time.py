"""The planner's seconds against published runs, and the measurements behind its constants.

fit      fits the shares in `plan/timing/gpus.py` to half of the runs, and prints them beside those
runs     `plan` at each run's layout, with the shares as they are in the source
choices  `plan`'s own layout for each of those jobs, and for some that have no published run
host     the CPU time of a layer too small to have any other, against the planner's host time
routing  the busiest rank's load in a trained model, against the planner's. It downloads Granite
"""

import dataclasses
import itertools
import math
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan.estimate import kept_on
from shardwise.plan.machine import Machine
from shardwise.plan.routing import busiest_load
from shardwise.plan.timing.gpus import Efficiency
from shardwise.plan.timing.loads import Loads
from shardwise.plan.timing.step import step_times
from shardwise.plan.trace import Tracer
from tests.plan.published_runs import BETWEEN_NODES, FITTED, HELD_OUT, planner_for
from tests.plan.real_runs import new_trainer, spec_of

_GROUPS = {"fitted": FITTED, "held out": HELD_OUT, "DeepEP between nodes": BETWEEN_NODES}
_SHARES = ("matmul", "memory")
_OTHER_JOBS = [
    ("Llama-3-405B", {"devices": 1024, "batch": 512, "seq_len": 8192}),
    ("Llama-3-405B", {"devices": 1024, "batch": 1536, "seq_len": 8192}),
    ("Llama-3-70B", {"devices": 64, "batch": 16, "seq_len": 2**18}),
    ("Llama-3-8B", {"devices": 32, "batch": 4, "seq_len": 2**20}),
]
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_TEXTS = ("examples/chat.jsonl", "docs/tutorial.md", "src/shardwise/train/trainer.py")


def _seconds_by_efficiency(run):
    """A function, so that the run is traced once."""
    spec, request, planner = run.planned()
    machine = request.machine
    loads, kept = Loads.of(planner.tracer.trace(spec), spec.compute_dtype), kept_on(machine, spec)
    return lambda shares: sum(step_times(spec, loads, kept, machine.rates("bf16", shares)).values())


def fit():
    """Least squares of the errors' logarithms, downhill on a grid of hundredths."""
    runs = [(_seconds_by_efficiency(run), run.seconds) for run in FITTED]

    def error(point):
        shares = Efficiency(**{name: x / 100 for name, x in zip(_SHARES, point, strict=True)})
        return sum(math.log(seconds(shares) / published) ** 2 for seconds, published in runs)

    best, last = (50,) * len(_SHARES), None
    while best != last:
        around = (range(max(x - 1, 1), min(x + 1, 100) + 1) for x in best)
        best, last = min([best, *itertools.product(*around)], key=error), best
    return [
        {"share": name, "fitted": x / 100, "in the source": getattr(Efficiency(), name)}
        for name, x in zip(_SHARES, best, strict=True)
    ]


def _name(spec):
    return (
        f"{spec.dims} micro-batch={spec.dims.micro_batch}" + " recompute" * spec.options.recompute
    )


def runs():
    def row(group, run):
        estimate = run.estimate()
        return {
            "group": group,
            "source": run.source,
            "model": run.model + ", LoRA" * bool(run.job["lora"]),
            "GPUs": f"{run.job['devices']} {run.job['gpu']}",
            "layout": _name(estimate.spec),
            "published s": f"{run.seconds:.2f}",
            "planned s": f"{estimate.seconds:.2f}",
            "error": f"{estimate.seconds / run.seconds - 1:+.0%}",
            "GB": estimate.memory.total / 1e9,
        }

    return [row(group, run) for group, its in _GROUPS.items() for run in its]


def choices():
    def row(model, job):
        planner, request = planner_for(model, job)
        fits = planner.rank(request, top=1).fits
        return {
            "model": model + ", LoRA" * bool(job.get("lora")),
            "job": f"{job['devices']} GPUs, {job['batch']} x {job['seq_len']}",
            "choice": _name(fits[0].spec) if fits else "none fits",
            "planned s": f"{fits[0].skewed.seconds:.2f}" if fits else "",
            "GB": fits[0].peak / 1e9 if fits else "",
        }

    published = [(run.model, run.job) for its in _GROUPS.values() for run in its]
    return [row(*each) for each in published + _OTHER_JOBS]


def _host_seconds(family, layers, options):
    """Measured and planned. One rank runs, on a process group that sends nothing."""
    sizes = {"num_hidden_layers": layers, "num_attention_heads": 8, "num_key_value_heads": 8}
    ranks = options.get("dp", 1) * options.get("tp", 1)
    spec = spec_of(family, sizes, 16, batch=options.get("dp", 1), dtype="bf16", **options)
    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    (trainer, rows), seconds = new_trainer(spec, Unsharded.NOTHING), []
    for _ in range(30):
        start = time.thread_time()
        trainer.accumulate_gradients(rows, list(range(spec.options.batch)))
        seconds.append(time.thread_time() - start)
    rates = dataclasses.replace(Machine().rates("bf16"), latency=0.0)
    loads = Loads.of(Tracer(spec).trace(spec), spec.compute_dtype)
    return min(seconds), sum(step_times(spec, loads, Unsharded.NOTHING, rates).values())


def _host_row(family, options):
    few, many = (_host_seconds(family, layers, options) for layers in (2, 10))
    measured, planned = (1e3 * (b - a) / 8 for a, b in zip(few, many, strict=True))
    layout = " ".join(f"{name}={value}" for name, value in options.items())
    return {"model": family, "layout": layout, "measured ms": measured, "planned ms": planned}


def host():
    split = {"sequence_parallel": True}
    cases = [("llama", {}), ("llama", {"recompute": True}), ("llama", {"lora": 4}), ("mixtral", {})]
    cases += [("llama", {"dp": 8}), ("llama", {"tp": 8}), ("llama", {"tp": 2} | split)]
    cases += [("llama", {"tp": 8} | split)]
    return [harness.in_new_process(_host_row, *case, threads=1) for case in cases]


def routing():
    model = AutoModelForCausalLM.from_pretrained(_GRANITE, dtype=torch.bfloat16)
    tokenizer, experts = AutoTokenizer.from_pretrained(_GRANITE), model.config.num_local_experts
    counts = []
    for layer in model.model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(
            lambda _, args: counts.append(args[1].flatten().bincount(minlength=experts))
        )
    for path in _TEXTS:
        with torch.no_grad():
            model.model(tokenizer(Path(path).read_text(), return_tensors="pt").input_ids[:, :1024])
    loads = torch.stack(counts).float()
    loads /= loads.mean(dim=1, keepdim=True)
    return [
        {
            "ep": ep,
            "spread": loads.std(dim=1).mean().item(),
            "measured": loads.unflatten(1, (ep, -1)).mean(dim=2).amax(dim=1).mean().item(),
            "planned": busiest_load(experts, ep, Machine().load_spread),
        }
        for ep in (2, 4, 8, 16, 32)
    ]


def main():
    parts = {each.__name__: each for each in (fit, runs, choices, host, routing)}
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    harness.report({k: part() for k, part in parts.items() if options.only in (None, k)}, options)


if __name__ == "__main__":
    main()
