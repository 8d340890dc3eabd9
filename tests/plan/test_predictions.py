"""The planner against real steps: the same collectives, and the same peak of memory."""

import dataclasses
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan.replay import replay
from shardwise.plan.routing import AssumedRouting
from shardwise.plan.trace import Tracer
from shardwise.train.trials.rows import FullRows
from tests.model.zoo import default_config, small_spec
from tests.plan.real_runs import compare, spec_of, watch_steps
from tests.pool import run

DENSE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 512,
    "num_hidden_layers": 4,
}
# With 3 of 4 experts, every token goes to both halves, whatever the router says.
MOE = DENSE | {"num_local_experts": 4, "num_experts_per_tok": 3, "num_hidden_layers": 3}
UNEVEN = {"hidden_size": 96, "intermediate_size": 251, "vocab_size": 509, "num_hidden_layers": 3}
DEEP = DENSE | {"num_hidden_layers": 8}
MIXED = DENSE | {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
NARROW = DENSE | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32}
WIDE_HEADS = NARROW | {"num_key_value_heads": 2}


def case(family, sizes, *, marks=(), **options):
    name = "-".join([family, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(family, sizes, {"batch": 4, **options}, id=name, marks=marks)


def more(*args, **options):
    return case(*args, marks=pytest.mark.exhaustive, **options)


CASES = [
    case("llama", DENSE, dp=2, micro_batch=1, dtype="bf16"),
    more("llama", DENSE, dp=2, micro_batch=1),
    more("llama", DENSE, dp=2, micro_batch=1, kept="NOTHING"),
    more("mixtral", MOE, dp=2, micro_batch=1, dtype="bf16", kept="WEIGHTS"),
    more("mixtral", MOE, tp=2, etp=1, micro_batch=2, recompute=True, kept="NOTHING"),
    case("qwen2", DENSE, tp=2, sequence_parallel=True, recompute=True),
    case("llama", UNEVEN, tp=2, dtype="bf16", micro_batch=2),
    case("mixtral", MOE, ep=2, micro_batch=1, kept="WEIGHTS"),
    case("mixtral", MOE, dp=2, recompute=True, lora=4, dtype="bf16", kept="NOTHING"),
    more("mixtral", MOE, dp=2, micro_batch=1, kept="NOTHING"),
    case("mixtral", MOE, dp=2, lora=4, quantize="nf4", recompute=True, kept="NOTHING"),
    more("llama", DENSE, dp=2, tp=2, lora=4, quantize="mxfp4", dtype="bf16"),
    more("mixtral", MOE, tp=2, lora=4, quantize="fp8", dtype="bf16"),
    case("qwen3_moe", MIXED, tp=2, pp=2),
    case("qwen2", DENSE, dp=2, pp=2, batch=8, micro_batch=1, dtype="bf16"),
    case("mixtral", MOE, dp=2, tp=2, ep=2, etp=1, sequence_parallel=True),
    case("llama", DENSE, dp=2, freeze=("embedding", "layers.0-2")),
    case("llama", DENSE, cp=2, recompute=True, dtype="bf16"),
    case("mixtral", MOE, dp=4, replicas=2, ep=2, batch=8, micro_batch=1, kept="NOTHING"),
    case("llama", DEEP, dp=2, pp=2, vp=4, batch=8, micro_batch=1, dtype="bf16"),
    more("llama", DEEP, dp=2, pp=2, vp=4, batch=32, micro_batch=1),
    more("llama", DEEP, dp=2, pp=2, vp=4, batch=4, micro_batch=1),
    more("llama", DENSE, pp=2, vp=2, batch=16, micro_batch=1),
    more("qwen2", DEEP, pp=2, vp=3, batch=8, micro_batch=2, recompute=True),
    more("llama", DEEP, pp=3, vp=2, batch=7, micro_batch=1),
    more("qwen3_moe", MIXED, dp=2, pp=2, vp=2, ep=2, batch=8, micro_batch=1),
    more("llama", DENSE, dp=2, replicas=2),
    more("llama", DENSE, dp=4, replicas=2, batch=8, micro_batch=1, dtype="bf16"),
    more("llama", DENSE, dp=4, replicas=2, batch=8, micro_batch=1, kept="WEIGHTS"),
    more("llama", DENSE, dp=2, replicas=2, cp=2, pp=2, batch=8),
    more("llama", DENSE, cp=3),
    more("llama", WIDE_HEADS, cp=4),
    more("llama", DENSE, cp=2, tp=2, sequence_parallel=True),
    more("mixtral", MOE, cp=2, ep=2),
    more("llama", DENSE, freeze=("embedding", "layers.0", "layers.2-3")),
    more("qwen2", DENSE, dp=2, lora=4, unfreeze=("layers.3",), dtype="bf16"),
    more("llama", DENSE, lora=4, freeze=("layers.0-1",)),
    more("llama", DENSE, pp=2, freeze=("embedding", "layers.0-2")),
    more("mixtral", MOE, ep=2, freeze=("*",), unfreeze=("layers.1.mlp.experts",)),
    more("llama", DENSE, optimizer="muon"),
    more("llama", DENSE),
    more("llama", DENSE, dtype="bf16"),
    more("mixtral", MOE, ep=2, dtype="bf16", micro_batch=1),
    more("llama", UNEVEN, dp=3, batch=6),
    more("llama", DENSE, pp=4, batch=8),
    more("llama", DENSE, dp=2, pp=3, batch=14, micro_batch=1, recompute=True),
    more("llama", DENSE, dp=2, tp=2, lora=8),
    more("qwen2", DENSE | {"vocab_size": 8192}, dp=2),
    more("mistral", DENSE, tp=2),
    more("phi3", DENSE, tp=2),
    more("olmoe", MIXED, tp=2, ep=2),
    more("granitemoe", MOE, dp=2, pp=2, ep=2, batch=8),
    more("mixtral", MOE, dp=4, ep=2, batch=8, micro_batch=1, dtype="bf16"),
    more("mixtral", MOE, dp=2, tp=2, ep=2, etp=2, recompute=True),
]


@pytest.mark.parametrize(("family", "sizes", "options"), CASES)
def test_a_real_step_does_as_predicted(family, sizes, options):
    options = dict(options)
    kept = Unsharded[options.pop("kept")] if "kept" in options else None
    for stage in compare(spec_of(family, sizes, 64, **options), kept):
        assert stage.predicted_calls == stage.calls
        assert stage.predicted_peak == pytest.approx(stage.peak, rel=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_context_parallelism_on_windows_sinks_latents_and_recurrence(model_type):
    spec = small_spec(default_config(model_type), cp=2, device="cpu", steps=9, warmup=0, lr=1e-5)
    (stage,) = compare(dataclasses.replace(spec, seq_len=256))
    assert stage.predicted_calls == stage.calls
    assert stage.predicted_peak == pytest.approx(stage.peak, rel=0.1)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_memory_covers_a_cpus_own_way_to_attend(dtype):
    """It sums the gradients of the keys and values in fp32."""
    (stage,) = compare(spec_of("llama", NARROW, 384, batch=1, lora=1, dtype=dtype))
    assert stage.predicted_peak == pytest.approx(stage.peak, rel=0.05)


def _peak_on_packed_rows(spec):
    def documents(self, row):
        return [(np.arange(length), np.arange(length)) for length in (100, 90, 66)]

    with mock.patch.object(FullRows, "_documents_of", documents):
        return watch_steps(spec)[0]


def test_memory_covers_packed_rows():
    """Heads that are wider than the model, as in Qwen3, make attention's tensors count."""
    spec = spec_of("llama", WIDE_HEADS, 256, batch=2, lora=1)
    predicted = replay(spec, Tracer(spec).trace(spec), 0, Unsharded.GRADIENTS).memory.total
    assert predicted == pytest.approx(run(1, _peak_on_packed_rows, spec)[0], rel=0.05)


def test_memory_covers_flash_attentions_sums_for_each_query_head():
    def peak(device):
        spec = spec_of("llama", WIDE_HEADS, 256, batch=1, lora=1, dtype="bf16", device=device)
        return replay(spec, Tracer(spec).trace(spec), 0, Unsharded.GRADIENTS).memory.total

    a_head = 256 * 32
    assert peak("cuda") - peak("cpu") == 8 * a_head * (4 + 2 + 2) - 2 * a_head * (4 + 4)


def test_the_assumed_routing_is_that_of_uniform_choices():
    spec = spec_of("mixtral", {"num_local_experts": 7}, 8, ep=3)
    ids = torch.rand(20_000, 7, generator=torch.Generator().manual_seed(0)).topk(2).indices
    drawn = [
        torch.isin(ids, torch.tensor(held)).any(1).sum() for held in ([0, 1, 2], [3, 4], [5, 6])
    ]
    routing = AssumedRouting(spec.sizes, spec.dims, 1.0)
    sent, received = routing.counts(len(ids))
    assert routing.slots(len(ids)) == pytest.approx(int((ids < 3).sum()), rel=0.02)
    assert sent == pytest.approx([int(count) for count in drawn], rel=0.02)
    assert received == [sent[0]] * 3


def test_skew_costs_the_busiest_rank_memory_and_work_up_to_every_token():
    spec = spec_of("mixtral", {"num_local_experts": 8}, 64, ep=8)
    tracer = Tracer(spec)
    mild, double, every, beyond = (tracer.trace(spec, s).layers[1] for s in (1, 2, 4, 9))
    assert mild.forward.net < double.forward.net < every.forward.net == beyond.forward.net
    flops = [each.forward.work.flops for each in (mild, double, every, beyond)]
    assert flops[0] < flops[1] < flops[2] == flops[3]
    assert Counter(c.kind for c in mild.forward.collectives) == {"all_to_all": 3}


def test_fused_attention_keeps_no_scores():
    def kept(seq_len, **options):
        spec = spec_of("llama", {}, seq_len, batch=1, **options)
        return Tracer(spec).trace(spec).layers[1].forward.net

    assert kept(4096) == 2 * kept(2048)


def test_a_stand_in_has_both_cases_of_what_trains_in_only_some_layers():
    spec = spec_of("llama", DENSE, 64, lora=2, unfreeze=("layers.1",))
    small = spec.standing_in(spec.config, spec.options, 64)
    whole, adapted = small.shapes.keys() - small.frozen, small.lora.targets
    assert [{*map(small.structure.layer_of, x)} for x in (whole, adapted)] == [{3}, {0, 1, 2}]
