"""Keeping weights and gradients whole through a step saves traffic, and changes no result."""

import dataclasses

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan.replay import replay
from shardwise.plan.trace import Tracer
from shardwise.train.spec import OWN_CODE
from shardwise.train.trials.rows import RandomRows
from shardwise.train.unsharded import kept_unsharded
from tests.plan.real_runs import new_trainer, spec_of
from tests.pool import run

GATHER, REDUCE = "c10d::_allgather_base_", "c10d::_reduce_scatter_base_"
LAYERS, MICRO_BATCHES = 3, 3


def small(family, **options):
    options = {"dp": 2, "batch": 5, "micro_batch": 1, "lr": 1e-2, "eps": 1e-3} | options
    return spec_of(family, {"num_hidden_layers": LAYERS}, 16, **options)


def rows_of(spec):
    return RandomRows(5, 16, spec.sizes.vocabulary, packed=spec.paths.packing != "off")


def events_of(work):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    return [event.name for event in sorted(profiler.events(), key=lambda e: e.time_range.start)]


def second_step(spec, kept, layers_run):
    """Its gradients and its events. Stale gathered weights would show after the first's update."""
    (trainer, _), rows = new_trainer(spec, kept), rows_of(spec)
    trainer.stages[0].model.config.num_hidden_layers = layers_run
    trainer.train_step(rows, 1)
    events = events_of(lambda: trainer.accumulate_gradients(rows, list(range(5))))
    gradients = {shard.name: shard.local_grad for shard in trainer.local_shards}
    return gradients, events.count(GATHER), events.count(REDUCE)


def own_code(spec):
    """A row of padding leaves experts of the model's own without a gradient, on one rank only."""
    return dataclasses.replace(spec, findings=dataclasses.replace(spec.findings, paths=OWN_CODE))


@pytest.mark.parametrize("case", ["experts", "own code", "a skipped layer"])
def test_a_step_gathers_once_and_reduces_once_for_the_same_gradients(case):
    is_skipping = case == "a skipped layer"
    spec = small("llama", dtype="bf16", lr=1e-12) if is_skipping else small("mixtral")
    spec = own_code(spec) if case == "own code" else spec
    ranks = {kept: run(2, second_step, spec, kept, LAYERS - is_skipping) for kept in Unsharded}
    for kept in (Unsharded.WEIGHTS, Unsharded.GRADIENTS):
        for ours, sharded in zip(ranks[kept], ranks[Unsharded.NOTHING], strict=True):
            torch.testing.assert_close(ours[0], sharded[0], rtol=1e-5, atol=1e-6)
    if not is_skipping:
        units = 1 + LAYERS * (2 if case == "experts" else 1)
        assert [each[0][1:] for each in ranks.values()] == [
            ((2 * units - 1) * MICRO_BATCHES, units * MICRO_BATCHES),
            (units, units * MICRO_BATCHES),
            (units, units),
        ]


def all_reduces(spec, kept):
    (trainer, _), rows = new_trainer(spec, kept), rows_of(spec)
    events = events_of(lambda: trainer.accumulate_gradients(rows, list(range(5))))
    return [shard.local_grad for shard in trainer.local_shards], events.count("c10d::allreduce_")


def test_replicas_exchange_gradients_once_a_step():
    spec = small("llama", replicas=2, cp=2)
    sharded, kept = (
        run(4, all_reduces, spec, each) for each in (Unsharded.NOTHING, Unsharded.GRADIENTS)
    )
    # The layers, the root and the metrics.
    assert [count for _, count in sharded + kept] == [LAYERS + 2] * 8
    torch.testing.assert_close(sharded, kept, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(sharded[:2], sharded[2:], rtol=0, atol=0)


def gathers_before_each_layer(spec):
    (trainer, _), rows = new_trainer(spec, Unsharded.NOTHING), rows_of(spec)

    def mark(*_):
        with record_function("attention"):
            pass

    for layer in trainer.stages[0].model.layers:
        layer.self_attn.register_forward_pre_hook(mark)
    events = events_of(lambda: trainer.accumulate_gradients(rows, list(range(5))))
    return [events[:at].count(GATHER) for at, name in enumerate(events) if name == "attention"]


def test_the_next_layer_and_its_experts_are_on_their_way_before_a_layer_runs():
    """Recomputation marks the backward pass. The root is one unit, and each layer two."""
    spec = small("mixtral", micro_batch=3, recompute=True)
    assert run(2, gathers_before_each_layer, spec) == [[5, 7, 7, 11, 13, 13]] * 2


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bf16"}),
        ("llama", {"dtype": "bf16", "lora": 16, "tp": 2, "recompute": True}),
        ("mixtral", {"ep": 2}),
    ],
)
def test_what_the_rule_keeps_fits_by_the_planners_count(family, options):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32000}
    spec = spec_of(family, sizes, 2048, dp=8, batch=32, micro_batch=1, device="cuda", **options)
    trace, memories = Tracer(spec).trace(spec), [round(1.02**n * 2**27) for n in range(400)]
    chosen = [kept_unsharded(spec, memory) for memory in memories]
    assert chosen == sorted(chosen) and set(chosen) == set(Unsharded)
    for kept in (Unsharded.WEIGHTS, Unsharded.GRADIENTS):
        least = memories[chosen.index(kept)]
        assert 0.5 * least < replay(spec, trace, 0, kept).memory.total < least
