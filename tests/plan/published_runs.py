"""Training runs in bf16 whose speed others have published, as flags of `shardwise plan`.

All route evenly, by force. In the order of `RUNS`, every other one is for the fit, and the rest are
held out. `BETWEEN_NODES` send tokens across nodes by DeepEP, once a node where we send once a rank.
Their traffic is not ours, so nothing is fitted to them.

Sources, by repository, commit and path:

- pytorch/torchtitan eaea6f6 docs/performance.md, tables 1 and 3, the rows with torch.compile.
- pytorch/torchtitan 8b6770a benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md, vanilla TP.
- NVIDIA-NeMo/Automodel 024f2ef docs/performance-summary.mdx. Recomputation, ep and LoRA's rank are
  from its recipes, at 202e148 (Llama 70B), 0b9e8cf and 403097d (LoRA), 289dcc2 (Qwen3), cab96cf
  (gpt-oss-20b, DeepSeek-V3), cb0d3c9 (gpt-oss-120b) and 4856519 (Kimi K2).
- NVIDIA-NeMo/Megatron-Bridge 4da7335 docs/performance-summary-archive.md, containers 26.02 (H100)
  and 25.11 (B200). It does not say what it recomputes, which is taken to be nothing.
"""

from typing import NamedTuple

from shardwise.model.configs import make_config
from shardwise.options import pick
from shardwise.plan.machine import Machine
from shardwise.plan.ranking.layouts import find_layouts, variants
from shardwise.plan.ranking.planner import Planner
from shardwise.plan.ranking.request import Request
from shardwise.train.options import TrainOptions
from tests.plan.large_models import LARGE_MODELS


def planner_for(model, flags):
    options = pick(TrainOptions, flags | {"dtype": "bf16"})
    request = Request(options, flags["seq_len"], pick(Machine, flags), frozenset(flags))
    return Planner(make_config(LARGE_MODELS[model], model), request), request


class Run(NamedTuple):
    source: str
    model: str
    job: dict
    """The machine and the work, which the planner is told."""
    layout: dict
    """What it would otherwise choose."""
    tokens_per_s: float
    """Of one GPU."""

    @property
    def seconds(self):
        return self.job["batch"] * self.job["seq_len"] / self.job["devices"] / self.tokens_per_s

    def planned(self):
        """Its spec, with the request and the planner that it came from."""
        planner, request = planner_for(self.model, self.job | self.layout)
        (layout,), _ = find_layouts(request, planner.one_device(request))
        (spec,) = variants(layout, request)
        return spec, request, planner

    def estimate(self):
        """Under even routing, and whether it fits or not."""
        spec, request, planner = self.planned()
        return planner.evaluate(request, spec).balanced


def _run(source, model, machine, devices, batch, seq_len, tokens_per_s, *, lora=0, **layout):
    job = machine | {"devices": devices, "batch": batch, "seq_len": seq_len, "lora": lora}
    usual = dict.fromkeys(("replicas", "cp", "tp", "pp", "vp", "ep", "micro_batch"), 1)
    return Run(source, model, job, usual | {"recompute": False} | layout, tokens_per_s)


_H100, _B200 = {"gpu": "h100"}, {"gpu": "b200"}
# A 500 W card, whose peak its users put between the NVL's 835 and the SXM's 989.
_TETON = _H100 | {"memory": "96GB", "memory_bandwidth": 2400.0, "peak_tflops": 912.0}
_TITAN, _AUTO, _BRIDGE = "torchtitan", "Automodel", "Megatron Bridge"
_AGAIN = {"recompute": True}
_LORA = {"lora": 16, "micro_batch": 2}
_WHOLE_ROWS = {"sequence_parallel": False}

RUNS = [
    _run(_TITAN, "Llama-3-8B", _TETON, 8, 16, 8192, 6667, micro_batch=2),
    _run(_TITAN, "Llama-3-8B", _TETON, 128, 256, 8192, 6514, micro_batch=2),
    _run(_TITAN, "Llama-3-8B", _TETON, 64, 96, 8192, 4378, tp=8, micro_batch=12),
    _run(_TITAN, "Llama-3-70B", _TETON, 256, 512, 8192, 597.3, tp=8, micro_batch=16, **_AGAIN),
    _run(_AUTO, "Llama-3-70B", _H100, 64, 128, 8192, 866.77, cp=2, **_AGAIN),
    _run(_AUTO, "Llama-3-8B", _H100, 1, 32, 4096, 12472.87, **_LORA),
    _run(_AUTO, "Qwen3-30B-A3B", _H100, 8, 512, 4096, 12040, ep=8, micro_batch=4, **_AGAIN),
    _run(_AUTO, "gpt-oss-20b", _H100, 8, 256, 4096, 13058, ep=8, micro_batch=2, **_AGAIN),
    _run(_AUTO, "Llama-3-70B", _H100, 8, 32, 4096, 1091.85, tp=2, **_LORA, **_AGAIN),
    _run(_AUTO, "Qwen2.5-32B", _H100, 8, 32, 4096, 2250.31, tp=2, **_LORA | _AGAIN | _WHOLE_ROWS),
    _run(_BRIDGE, "gpt-oss-120b", _H100, 64, 1280, 4096, 5993, pp=4, ep=8),
    _run(_BRIDGE, "gpt-oss-120b", _B200, 64, 512, 4096, 8213, ep=8, micro_batch=4),
]
FITTED, HELD_OUT = RUNS[::2], RUNS[1::2]
BETWEEN_NODES = [
    _run(_AUTO, "gpt-oss-120b", _H100, 64, 512, 4096, 7626, ep=64, micro_batch=2),
    _run(_AUTO, "DeepSeek-V3", _H100, 256, 512, 4096, 1002, pp=4, vp=8, ep=64, **_AGAIN),
    _run(_AUTO, "DeepSeek-V3", _H100, 1024, 8192, 4096, 865, pp=4, vp=8, ep=64, **_AGAIN),
    _run(_AUTO, "Kimi-K2", _H100, 256, 512, 4096, 924, pp=8, vp=4, ep=32, **_AGAIN),
]
