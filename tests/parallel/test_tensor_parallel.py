"""Unmodified transformers models, split over real processes, against the same model whole."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.parallel.parallelize import parallelize
from shardwise.parallel.state import gather, local_shards
from shardwise.parallel.tensor_parallel import apply_tensor_parallel
from tests.models import FAMILY_NAMES, tiny_config, tiny_model
from tests.pool import run


def twins(family, sequence_parallel=False, **config):
    whole = tiny_model(family, experts_implementation="eager", **config)
    mesh = sw.Mesh(tp=dist.get_world_size())
    split = copy.deepcopy(whole)
    return whole, parallelize(split, mesh, sequence_parallel=sequence_parallel, strict=True)


def assert_same_step(whole, split, tolerance=1e-5, **inputs):
    ids = torch.randint(101, (2, 7))
    expected, got = (model(ids, labels=ids, **inputs) for model in (whole, split))
    expected.loss.backward()
    got.loss.backward()
    close = {"atol": tolerance, "rtol": 0}
    assert_close((got.logits, got.loss.item()), (expected.logits, expected.loss.item()), **close)
    grads = {held.name: gather(held, held.parameter.grad) for held in local_shards(split)}
    assert_close(grads, {name: p.grad for name, p in whole.named_parameters()}, **close)


def _family(family, sequence_parallel, **config):
    balance = {"output_router_logits": True} if "moe" in family or family == "mixtral" else {}
    assert_same_step(*twins(family, sequence_parallel, **config), **balance)


@pytest.mark.parametrize("family", FAMILY_NAMES)
@pytest.mark.parametrize(
    ("tp", "sequence_parallel"), [(2, False), (3, False), (3, True), (4, False)]
)
def test_logits_and_gradients_of_every_family(family, tp, sequence_parallel):
    run(tp, _family, family, sequence_parallel)


def _layer_traffic(sequence_parallel, heads, kv_heads):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 8}
    whole, split = twins("llama", sequence_parallel, hidden_size=36, num_hidden_layers=1, **sizes)
    assert_same_step(whole, split)
    layer, hidden = split.model.layers[0], torch.randn(2, 7, 36, requires_grad=True)
    rotary = split.model.rotary_emb(hidden, torch.arange(7)[None])
    if sequence_parallel:
        hidden = sw.shard_tensor(hidden, sw.Mesh(tp=dist.get_world_size()), [sw.Shard(1)])
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_hook(lambda _, args, out: _assert_split(args[0], out))
    with sw.record_collectives() as log:
        layer(hidden, position_embeddings=rotary).backward(torch.ones(2, 7, 36))
    return Counter((each.kind, each.backward, each.bytes // 4) for each in log)


def _assert_split(*tensors):
    assert all(x.placements == [sw.Shard(1)] for x in tensors)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 3), (9, 3)])
@pytest.mark.parametrize("tp", [4, 2])
def test_a_llama_layer_makes_two_all_reduces_each_way(tp, heads, kv_heads):
    expected = {("all_reduce", backward, 2 * 7 * 36): 2 for backward in (False, True)}
    assert run(tp, _layer_traffic, False, heads, kv_heads) == [expected] * tp


@pytest.mark.parametrize("tp", [4, 2])
def test_a_single_kv_head_is_gathered_so_that_the_query_heads_still_split(tp):
    expected = {("all_reduce", backward, 2 * 7 * 36): 2 for backward in (False, True)}
    expected |= {("all_gather", False, 2 * 7 * 8): 2, ("reduce_scatter", True, 2 * 7 * 8): 2}
    assert run(tp, _layer_traffic, False, 2, 1) == [expected] * tp


def test_sequence_parallelism_turns_them_into_gathers_and_scatters():
    expected = {
        (kind, backward, 2 * 7 * 36): 2
        for kind in ("all_gather", "reduce_scatter")
        for backward in (False, True)
    }
    expected["all_reduce", True, 36] = 2  # the gradients of the two norms' weights
    assert run(2, _layer_traffic, True, 6, 3) == [expected] * 2


def _padded(attention):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1}
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    for config in ({}, sizes):
        assert_same_step(
            *twins("qwen3", attn_implementation=attention, **config), attention_mask=mask
        )


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_padded_batches(attention):
    run(2, _padded, attention)


def _recomputed(family, reentrant):
    whole, split = twins(family, sequence_parallel=True)
    split.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):  # gradients accumulate
        assert_same_step(whole, split, use_cache=False)


@pytest.mark.parametrize(("family", "reentrant"), [("olmoe", False), ("phi3", True)])
def test_recomputation(family, reentrant):
    run(2, _recomputed, family, reentrant)


def _low_precision():
    whole, split = twins("llama")
    ids = torch.randint(101, (2, 7))
    exact = whole(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        mixed = [model(ids, labels=ids) for model in (whole, split)]
    pure = [model.bfloat16()(ids, labels=ids) for model in (whole, split)]
    for expected, got in (mixed, pure):
        assert (got.logits.dtype, got.loss.dtype) == (expected.logits.dtype, expected.loss.dtype)
        assert (got.logits - exact).abs().mean() < 1.5 * (expected.logits - exact).abs().mean()


def test_bf16_and_autocast_are_as_accurate_as_on_one_device():
    run(2, _low_precision)


def _generate(family, sequence_parallel, options):
    whole, split = (model.eval() for model in twins(family, sequence_parallel))
    ids, mask = torch.randint(3, 101, (2, 4)), torch.tensor([[1] * 4, [0, 1, 1, 1]])
    torch.manual_seed(5)
    expected = whole.generate(ids, attention_mask=mask, max_new_tokens=4, **options)
    torch.manual_seed(5 + dist.get_rank())
    got = split.generate(ids, attention_mask=mask, max_new_tokens=4, **options)
    assert type(got) is torch.Tensor
    assert torch.equal(got, expected)


@pytest.mark.parametrize(
    ("family", "sequence_parallel", "options"),
    [
        ("mistral", False, {}),
        ("mixtral", True, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}),
        ("phi3", False, {"num_beams": 2}),
        ("llama", False, {"cache_implementation": "static"}),
    ],
)
def test_generate(family, sequence_parallel, options):
    run(2, _generate, family, sequence_parallel, options)


class _Adapted(nn.Module):
    """A LoRA pair on each of two layers, and a weight that is read from outside its module."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 5), nn.Linear(5, 4)
        for layer in (self.up, self.down):
            layer.a = nn.Parameter(torch.randn(2, layer.in_features))
            layer.b = nn.Parameter(torch.randn(layer.out_features, 2))
        self.up.weight.requires_grad_(False)

    def forward(self, x):
        for layer in (self.up, self.down):
            x = (layer(x) + 0.5 * F.linear(F.linear(x, layer.a), layer.b)).tanh()
        return x @ self.down.weight


def _adapters():
    whole, mesh = _Adapted(), sw.Mesh(tp=2)
    split, x = copy.deepcopy(whole), torch.randn(3, 4)
    placements = {f"up.{name}": [sw.Shard(0)] for name in ("weight", "bias", "b")}
    placements |= {f"down.{name}": [sw.Shard(1)] for name in ("weight", "a")}
    layouts = apply_tensor_parallel(split, mesh, placements, strict=True)
    split = copy.deepcopy(split)
    for model in (whole, split):
        model(x).square().sum().backward()
    assert type(split.up.weight) is nn.Parameter
    assert split.up.weight.grad is None
    for name, parameter in split.named_parameters():
        if parameter.requires_grad:
            grad = sw.from_local(parameter.grad, mesh, layouts[name].placements)
            assert_close(grad, whole.get_parameter(name).grad)


def test_lora_and_weights_read_by_a_parent_module():
    run(2, _adapters)


def test_a_meta_model_is_traced_with_no_processes():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config("qwen2"))
        ids, mask = torch.zeros(2, 7, dtype=torch.int64), torch.zeros(2, 1, 7, 7)
    parallelize(model, sw.Mesh(tp=2), strict=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with sw.record_collectives() as log:
        model(ids, attention_mask=mask, labels=ids).loss.backward()
    assert model.lm_head.weight.grad.shape == (51, 48)
    assert Counter(each.op for each in log) == {
        "embedding": 1,
        "add": 4,
        "cross_entropy": 2,
        "linear": 5,
    }


def test_wrong_placements_leave_the_model_whole():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    for placements, message in [
        ({"0.wieght": [sw.Shard(0)]}, "Did you mean '0.weight'"),
        ({"0.weight": [sw.Shard(0)], "0.bias": [sw.Shard(1)]}, "Parameter 0.bias"),
        ({"0.weight": [sw.Shard(0)], "1.weight": [sw.Shard(1)]}, "one tied parameter"),
    ]:
        with pytest.raises(sw.UsageError, match=message):
            apply_tensor_parallel(model, sw.Mesh(tp=2), placements)
        assert model[0].weight.shape == (4, 4)


def _real_model():
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (1, 32))
    with torch.no_grad():
        expected = model(ids).logits
        got = parallelize(model, sw.Mesh(tp=2), strict=True)(ids).logits
    return (got - expected).abs().max().item()


@pytest.mark.large
def test_smollm2_with_nine_heads_in_three_groups():
    differences = run(2, _real_model)
    print("largest difference in logits:", max(differences))
    assert max(differences) < 1e-3
