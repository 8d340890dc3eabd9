import copy

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise import Mesh, Partial, Replicate, Segment, Shard, UsageError
from shardwise.layout import Layout
from shardwise.model.configs import build_model
from shardwise.model.patterns import lookup
from shardwise.model.table import sharding_table
from tests.models import tiny_config, tiny_model
from tests.pool import run

IDS = torch.arange(10).view(2, 5)
TP = Mesh(tp=2)


class Block(nn.Module):
    """Of no known family: fused attention and a GELU MLP, under names of its own."""

    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.merge = nn.LayerNorm(12), nn.Linear(12, 36), nn.Linear(12, 12)
        self.widen, self.narrow = nn.Linear(12, 21), nn.Linear(21, 12)

    def forward(self, x):
        q, k, v = (
            t.unflatten(2, (3, 4)).transpose(1, 2) for t in self.mix(self.norm(x)).chunk(3, 2)
        )
        x = x + self.merge(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.narrow(nn.functional.gelu(self.widen(x)))


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 8))


def sharded(table):
    return {name: each for name, each in table.items() if set(each) != {Replicate()}}


def parts(shape, mesh, placements):
    return [Layout(shape, mesh, placements).part(rank) for rank in mesh.ranks]


def megatrons_table(config):
    """Cut between KV groups, and within each part of a fused matrix."""
    size = getattr(config, "head_dim", 8)
    queries, keys, half = Segment(6 * size, 2 * size), Segment(3 * size, size), Segment(22)
    return {
        "q_proj.*": Shard(0, segments=[queries]),
        "[kv]_proj.*": Shard(0, segments=[keys]),
        "qkv_proj.*": Shard(0, segments=[queries, keys, keys]),
        "o_proj.weight": Shard(1, segments=[queries]),
        "mlp.gate_up_proj.*": Shard(0, segments=[half, half]),
        "gate_proj.*": Shard(0),
        "up_proj.*": Shard(0),
        "mlp.down_proj.weight": Shard(1),
        "embed_tokens.weight": Shard(0),
        "lm_head.weight": Shard(0),
    }


@pytest.mark.parametrize("degree", [2, 4])
@pytest.mark.parametrize("has_plan", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "qwen3_moe"])
def test_a_models_own_table_is_megatrons(family, has_plan, degree):
    model, mesh = build_model(tiny_config(family)), Mesh(tp=degree)
    if not has_plan:
        model.tp_plan = None
    table, usual = sharding_table(model, degree), megatrons_table(model.config)
    for name, parameter in model.named_parameters():
        ours, theirs = table.get(name, Replicate()), lookup(usual, name) or Replicate()
        assert parts(parameter.shape, mesh, [ours]) == parts(parameter.shape, mesh, [theirs]), name


@pytest.mark.parametrize("degree", [2, 3])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("family", "marked"),
    [
        ("llama", ["q_proj", "gate_proj"]),
        ("llama", ["v_proj", "up_proj"]),
        ("qwen3", ["q_proj", "gate_proj"]),
        ("phi3", ["qkv_proj", "gate_up_proj"]),
    ],
)
def test_two_marks_give_megatrons_table(family, marked, attention, degree):
    model, mesh = tiny_model(family), Mesh(tp=degree)
    model.set_attn_implementation(attention)
    marks = {f"{name}.weight": Shard(0) for name in marked}
    table = sw.complete_table(model, mesh, IDS, parameters=marks)
    usual = megatrons_table(model.config)
    for name, parameter in model.named_parameters():
        expected = (lookup(usual, name) if ".layers." in name else None) or Replicate()
        assert parts(parameter.shape, mesh, table[name]) == parts(
            parameter.shape, mesh, [expected]
        ), name


def test_a_llama_layer_on_the_meta_device():
    with torch.device("meta"):
        model = tiny_model("llama", num_key_value_heads=2, attention_bias=False, mlp_bias=False)
        x, cos, sin = torch.empty(2, 5, 48), torch.empty(2, 5, 8), torch.empty(2, 5, 8)
    table = sw.complete_table(
        model.model.layers[0],
        TP,
        x,
        {"position_embeddings": (cos, sin)},
        parameters={"q_proj": Shard(0), "gate_proj": Shard(0)},
    )
    assert sharded(table) == {
        **{f"self_attn.{name}_proj.weight": [Shard(0)] for name in "qkv"},
        **{f"mlp.{name}_proj.weight": [Shard(0)] for name in ("gate", "up")},
        "self_attn.o_proj.weight": [Shard(1)],
        "mlp.down_proj.weight": [Shard(1)],
    }


MEGATRON_MLP = {"0.weight": [Shard(0)], "0.bias": [Shard(0)], "2.weight": [Shard(1)]}


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ({}, {}),
        ({"parameters": {"2.weight": Shard(1)}}, MEGATRON_MLP),
        ({"parameters": {"0.bias": [Shard(0)]}}, MEGATRON_MLP),
        ({"outputs": {0: Partial()}}, MEGATRON_MLP),
        ({"outputs": {0: Shard(-1)}}, {"2.weight": [Shard(0)], "2.bias": [Shard(0)]}),
        ({"inputs": {0: Shard(1)}}, {"0.weight": [Shard(1)]}),
        ({"inputs": {0: Shard(0)}}, {}),
        ({"inputs": {0: Shard(0)}, "parameters": {"0.weight": Shard(0)}}, MEGATRON_MLP),
        (
            {"parameters": {"0.weight": Shard(0), "2.weight": Replicate()}},
            {"0.weight": [Shard(0)], "0.bias": [Shard(0)]},
        ),
    ],
)
def test_marks_spread_both_ways(marks, expected):
    assert sharded(sw.complete_table(mlp(), TP, torch.ones(3, 4), **marks)) == expected


def test_each_mesh_axis_is_completed_and_dp_is_left_to_fsdp():
    table = sw.complete_table(
        mlp(),
        Mesh(dp=2, x=2, y=2),
        torch.ones(4, 4),
        parameters={"0.weight": [Shard(0), Shard(1)]},
        inputs={0: [Shard(0), Replicate(), Shard(1)]},
    )
    assert table["0.bias"] == [Replicate(), Shard(0), Replicate()]
    assert table["2.weight"] == [Replicate(), Shard(1), Replicate()]


def test_the_module_its_inputs_and_the_generator_are_left_alone():
    model, x = (
        nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout()),
        -torch.ones(3, 4),
    )
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    sw.complete_table(model, TP, x, inputs={0: Shard(0)})
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(x, -torch.ones(3, 4)) and torch.equal(torch.get_rng_state(), generator)


def _train_completed_block():
    model, x = Block(), torch.randn(2, 5, 12, requires_grad=True)
    reference = copy.deepcopy(model)
    table = sw.complete_table(model, TP, x, parameters={"mix": Shard(0), "widen": Shard(0)})
    sw.parallelize(model, TP, table=table, strict=True)
    with sw.record_collectives() as log:
        model(x).square().sum().backward()
    reference(x).square().sum().backward()
    for (name, ours), whole in zip(model.named_parameters(), reference.parameters(), strict=True):
        gradient = sw.from_local(ours.grad, TP, table[name], whole.shape).full()
        torch.testing.assert_close(gradient, whole.grad, atol=1e-4, rtol=1e-4)
    return [(each.kind, each.backward) for each in log]


def test_a_plain_module_trains_on_its_table_with_one_all_reduce_a_block_each_way():
    expected = [("all_reduce", False)] * 2 + [("all_reduce", True)] * 2
    assert run(2, _train_completed_block) == [expected] * 2


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"parameters": {"0.wieght": Shard(0)}}, "matches no parameter. Did you mean '0.weight'"),
        ({"parameters": {"0.bias": Shard(1)}}, "The mark of 0.bias"),
        ({"parameters": {"0.weight": Partial()}}, "Shard or Replicate"),
        ({"inputs": {"x": Shard(0)}}, r"input 'x' is marked, but the tensors are \[0\]"),
        ({"outputs": [Shard(0)]}, "must be a dict"),
    ],
)
def test_bad_marks(marks, message):
    with pytest.raises(UsageError, match=message):
        sw.complete_table(mlp(), TP, torch.ones(3, 4), **marks)


def test_a_tied_weight_takes_two_marks_only_if_they_agree():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(3, 4)
    model[1].weight = model[0].weight
    table = sw.complete_table(model, TP, x, parameters={"0": Shard(1), "1": [Shard(-1)]})
    assert table["0.weight"] == table["1.weight"] == [Shard(1)]
    with pytest.raises(UsageError, match=r"0\.weight and 1\.weight are one tied parameter"):
        sw.complete_table(model, TP, x, parameters={"0": Shard(0), "1": Shard(1)})
