"""`parallelize` with no table, and with a completed one, on models that Shardwise does not list."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.model.reference import random_model
from shardwise.parallel.state import gather, local_shards
from tests.model.zoo import default_config, small_spec
from tests.models import tiny_config
from tests.pool import run

IDS = torch.arange(3, 29).view(2, 13)


def assert_equals_one_process(whole, model):
    losses = [each(IDS, labels=IDS, use_cache=False).loss for each in (whole, model)]
    for loss in losses:
        loss.backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=1e-5)
    ours = {held.name: gather(held, held.parameter.grad) for held in local_shards(model)}
    torch.testing.assert_close(
        ours, {n: p.grad for n, p in whole.named_parameters()}, rtol=1e-3, atol=1e-5
    )
    held = sum(each.local.numel() for each in local_shards(model))
    assert held < 0.8 * sum(p.numel() for p in whole.parameters())


def with_no_table(config, mesh, folder, options):
    whole = random_model(config)
    model = sw.parallelize(copy.deepcopy(whole), mesh, strict=True, **options)
    assert_equals_one_process(whole, model)
    sw.save_pretrained(model, folder)
    saved = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "mesh", "options"),
    [
        ("gpt_oss", sw.Mesh(tp=3), {"sequence_parallel": True}),
        ("ergo", sw.Mesh(dp=1, tp=2), {"ep": 2}),
        ("qwen3_next", sw.Mesh(dp=1, tp=3), {"ep": 3, "sequence_parallel": True}),
        ("gpt_neox", sw.Mesh(tp=3), {}),
    ],
)
def test_a_model_needs_no_table(tmp_path, model_type, mesh, options):
    config = small_spec(default_config(model_type)).config
    run(mesh.size, with_no_table, config, mesh, tmp_path, options)


def with_an_addition_in_place(config):
    whole = random_model(config)
    model = sw.parallelize(copy.deepcopy(whole), sw.Mesh(tp=2), etp=1)
    for each in (whole, model):
        for layer in each.model.layers:
            layer.mlp.experts.register_forward_hook(lambda _, __, out: out.add_(1))
    assert_equals_one_process(whole, model)


def test_a_model_may_write_to_the_result_of_experts_that_fsdp_shards():
    run(2, with_an_addition_in_place, tiny_config("mixtral", vocab_size=31))


def with_a_completed_table(config, ep):
    whole, mesh = random_model(config), sw.Mesh(tp=2)
    table = sw.complete_table(whole, mesh, IDS, parameters={"q_proj": sw.Shard(0)})
    assert any("experts" in name for name in table)
    assert_equals_one_process(whole, sw.parallelize(copy.deepcopy(whole), mesh, table=table, ep=ep))


@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe", "granitemoe"])
def test_a_completed_table_of_a_mixture_of_experts_can_be_applied(family, ep):
    run(2, with_a_completed_table, tiny_config(family, vocab_size=31), ep)
