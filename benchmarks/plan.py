"""How close the planner comes to real steps, and how long it takes for large models.

Memory is the peak of the CPU allocator, by torch's profiler, on the fullest rank. Time is that of
the whole command in a new process, imports included.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks import harness
from tests.plan.large_models import DEVICES, write_config
from tests.plan.real_runs import compare, spec_of

_SEQ_LEN = 256
_DENSE = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 4096,
    "num_hidden_layers": 4,
}
_MOE = _DENSE | {"intermediate_size": 384, "num_local_experts": 8}
_LAYOUTS = [
    ("llama", _DENSE, {"dp": 2}),
    ("llama", _DENSE, {"tp": 2}),
    ("llama", _DENSE, {"pp": 2}),
    ("llama", _DENSE, {"dp": 2, "tp": 2, "sequence_parallel": True}),
    ("llama", _DENSE, {"dp": 2, "pp": 2, "dtype": "bf16"}),
    ("llama", _DENSE, {"dp": 2, "recompute": True, "lora": 8}),
    ("llama", _DENSE, {"cp": 4, "recompute": True}),
    ("llama", _DENSE, {"dp": 4, "replicas": 2, "dtype": "bf16"}),
    ("llama", _DENSE, {"dp": 2, "pp": 2, "vp": 2}),
    ("mixtral", _MOE, {"cp": 2, "ep": 2}),
    ("mixtral", _MOE, {"dp": 2}),
    ("mixtral", _MOE, {"tp": 2}),
    ("mixtral", _MOE, {"ep": 2}),
    ("mixtral", _MOE, {"tp": 2, "ep": 2, "recompute": True}),
    ("mixtral", _MOE, {"pp": 2, "ep": 2}),
    ("mixtral", _MOE, {"dp": 4, "ep": 2, "dtype": "bf16"}),
]


def accuracy(family, sizes, options):
    stages = list(compare(spec_of(family, sizes, _SEQ_LEN, batch=4, micro_batch=1, **options)))
    predicted, peak = max(s.predicted_peak for s in stages), max(s.peak for s in stages)
    calls = (
        sum((s.predicted_calls for s in stages), Counter()),
        sum((s.calls for s in stages), Counter()),
    )
    sent = [sum(size * count for (_, size, _), count in each.items()) for each in calls]
    return {
        "model": family,
        "layout": " ".join(f"{name}={value}" for name, value in options.items()),
        "predicted MB": predicted / 1e6,
        "measured MB": peak / 1e6,
        "error": f"{predicted / peak - 1:+.1%}",
        "collectives": f"{calls[0].total()} of {calls[1].total()}",
        "their bytes": "equal" if calls[0] == calls[1] else f"{sent[0] / sent[1] - 1:+.2%}",
    }


def speed(name, folder):
    flags = f"--devices {DEVICES[name]} --memory 80GB --dtype bf16 --seq-len 4096 --json".split()
    command = [sys.executable, "-m", "shardwise", "plan", "--model", write_config(folder, name)]
    start = time.perf_counter()
    output = subprocess.run([*command, *flags], check=True, capture_output=True).stdout
    seconds, best = time.perf_counter() - start, json.loads(output)["layouts"][0]
    return {
        "model": name,
        "devices": DEVICES[name],
        "seconds": seconds,
        "best layout (an estimate)": best["command"].partition("--out OUT ")[2],
        "estimated GB": best["memory"]["skewed"]["total"] / 1e9,
    }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    options, tables = parser.parse_args(), {}
    if options.only != "accuracy":
        with tempfile.TemporaryDirectory() as folder:
            tables["Time to plan"] = [speed(name, Path(folder)) for name in DEVICES]
    if options.only != "speed":
        tables["Predictions against real steps"] = [accuracy(*layout) for layout in _LAYOUTS]
    harness.report(tables, options)


if __name__ == "__main__":
    main()
