"""`parallelize` with data and expert parallelism, and the tools of a user's own training loop."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, AutoModelForCausalLM

import shardwise as sw
from shardwise.parallel.state import gather, local_shards
from tests.models import tiny_config, tiny_model
from tests.pool import run


def assert_same_gradients(model, whole):
    gradients = {held.name: gather(held, held.parameter.grad) for held in local_shards(model)}
    expected = {name: parameter.grad for name, parameter in whole.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-5, atol=1e-5)


@torch.no_grad()
def evaluate(model, ids):
    """After which FSDP2 keeps some parameters gathered."""
    model(ids)


def own_loop(family, axes, options, folder):
    whole, mesh = tiny_model(family, experts_implementation="eager"), sw.Mesh(**axes)
    model = sw.parallelize(copy.deepcopy(whole), mesh, strict=True, **options)
    replica = mesh.coordinate(dist.get_rank())[mesh.axis("dp")] if "dp" in axes else 0
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (whole, model)]
    for _ in range(2):
        ids = torch.randint(3, 101, (mesh.degree("dp"), 2, 7))
        whole(ids.flatten(0, 1), labels=ids.flatten(0, 1)).loss.backward()
        model(ids[replica], labels=ids[replica]).loss.backward()
        assert_same_gradients(model, whole)
        evaluate(model, ids[replica])
        expected = nn.utils.clip_grad_norm_(whole.parameters(), 0.3)
        assert expected > 0.3
        torch.testing.assert_close(sw.clip_grad_norm_(model, 0.3), expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(sw.full_state_dict(model), whole.state_dict())

    with pytest.raises(sw.UsageError, match=r"shardwise\.save_pretrained"):
        model.save_pretrained(folder)
    evaluate(model, ids[replica])
    sw.save_pretrained(model, folder)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), sw.full_state_dict(model), rtol=0, atol=0)
    assert loaded.config.architectures == [type(whole).__name__]


@pytest.mark.parametrize(
    ("family", "axes", "options"),
    [
        ("phi3", {"tp": 2}, {}),
        ("qwen2", {"dp": 2}, {}),
        ("mixtral", {"dp": 2}, {"ep": 2}),
        ("olmoe", {"tp": 2}, {"ep": 2}),
        ("granitemoe", {"dp": 2, "tp": 2}, {"ep": 2}),
        ("qwen3_moe", {"tp": 2, "dp": 2}, {"ep": 4, "sequence_parallel": True}),
        ("mixtral", {"dp": 2, "tp": 2}, {}),
        ("mixtral", {"tp": 4}, {"ep": 2, "etp": 1}),
    ],
)
def test_a_users_own_loop_equals_one_device(family, axes, options, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "model-00001-of-00002.safetensors").write_text("stale")
    run(sw.Mesh(**axes).size, own_loop, family, axes, options, tmp_path)
    files = {"notes.txt", "config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == files


def early_optimizer(axes, options):
    model, ids = tiny_model("mixtral"), torch.randint(3, 101, (2, 7))
    optimizer = torch.optim.AdamW(model.parameters())
    sw.parallelize(model, sw.Mesh(**axes), **options)
    model(ids, labels=ids).loss.backward()
    with pytest.raises(sw.UsageError, match="Create the optimizer after"):
        optimizer.step()


@pytest.mark.parametrize(("axes", "options"), [({"dp": 2}, {}), ({"tp": 2}, {"ep": 2})])
def test_an_optimizer_made_too_early_is_refused(axes, options):
    run(2, early_optimizer, axes, options)


def optimizers_that_need_whole_tensors(axes, options):
    model, ids = tiny_model("mixtral"), torch.randint(3, 101, (2, 7))
    sw.parallelize(model, sw.Mesh(**axes), **options)
    model(ids, labels=ids).loss.backward()
    experts, norm = model.model.layers[0].mlp.experts, model.model.norm
    with pytest.warns(RuntimeWarning, match="Adafactor .* shard of model.layers.0.mlp.experts"):
        torch.optim.Adafactor(experts.parameters()).step()
    with warnings.catch_warnings(action="error"):
        torch.optim.Adafactor(norm.parameters()).step()
        torch.optim.AdamW(model.parameters()).step()


@pytest.mark.parametrize("options", [{}, {"ep": 2}])
def test_an_optimizer_that_needs_whole_tensors_warns_on_shards(options):
    run(2, optimizers_that_need_whole_tensors, {"tp": 2}, options)


def mixed_precision():
    model, ids = sw.parallelize(tiny_model("llama"), sw.Mesh(tp=2)), torch.randint(3, 101, (2, 7))
    with pytest.warns(RuntimeWarning, match="GradScaler"), torch.autocast("cpu", torch.float16):
        model(ids)
    with warnings.catch_warnings(action="error"):
        with torch.autocast("cpu", torch.float16), torch.no_grad():
            model(ids)
        with torch.autocast("cpu", torch.bfloat16):
            model(ids)


def test_training_under_fp16_autocast_warns_of_loss_scaling():
    run(2, mixed_precision)


def tied_router(recompute):
    """Every router row is the same, so all tokens go to the same experts."""
    whole = tiny_model(
        "mixtral", num_local_experts=3, num_experts_per_tok=1, experts_implementation="eager"
    ).train()
    for layer in whole.model.layers:
        nn.init.zeros_(layer.mlp.gate.weight)
    model = sw.parallelize(copy.deepcopy(whole), sw.Mesh(dp=4), ep=4)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(3, 101, (4, 6))
    whole(ids, labels=ids).loss.backward()
    mine = ids[dist.get_rank()][None]
    model(mine, labels=mine).loss.backward()
    assert_same_gradients(model, whole)
    return bool(model.model.layers[0].mlp.experts.down_proj.grad.any())


@pytest.mark.parametrize("recompute", [False, True])
def test_ranks_with_no_tokens_or_no_experts_finish_the_step(recompute):
    assert sum(run(4, tied_router, recompute)) == 1


def own_table():
    whole = nn.Sequential(nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 3))
    table = {"0.*": sw.Shard(0), "2.weight": [sw.Replicate(), sw.Shard(1)]}
    model = sw.parallelize(copy.deepcopy(whole), sw.Mesh(dp=2, model=2), table=table, strict=True)
    x = torch.randn(2, 5, 4)
    whole(x).square().mean().backward()
    model(x[dist.get_rank() // 2]).square().mean().backward()
    assert_same_gradients(model, whole)


def test_a_table_parallelizes_a_plain_module():
    run(4, own_table)


class RecomputedMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(6, 4))

    def block(self, x):
        return ((x @ self.up).tanh() @ self.down).sin()

    def forward(self, x, reentrant):
        return checkpoint(self.block, x, use_reentrant=reentrant)


def recomputed_method(reentrant):
    whole, x = RecomputedMethod(), torch.randn(3, 4, requires_grad=True)
    table = {"up": sw.Shard(1), "down": sw.Shard(0)}
    model = sw.parallelize(copy.deepcopy(whole), sw.Mesh(tp=2), table=table)
    for each in (whole, model):
        each(x, reentrant).sum().backward()
    assert_same_gradients(model, whole)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_method_sees_the_layouts_of_its_weights(reentrant):
    run(2, recomputed_method, reentrant)


def headless(folder):
    whole = AutoModel.from_config(tiny_config("llama"))
    model = sw.parallelize(copy.deepcopy(whole), sw.Mesh(tp=2), sequence_parallel=True)
    assert model(torch.randint(101, (2, 7))).last_hidden_state.placements == [sw.Shard(1)]
    sw.save_pretrained(model, folder)
    torch.testing.assert_close(AutoModel.from_pretrained(folder).state_dict(), whole.state_dict())


def test_a_model_that_is_no_causal_lm_is_split_and_saved(tmp_path):
    run(2, headless, tmp_path)


def adapted(folder):
    base, ids = tiny_model("llama"), torch.randint(3, 101, (2, 7))
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    whole = peft.get_peft_model(copy.deepcopy(base), lora).requires_grad_()
    model = sw.parallelize(copy.deepcopy(whole), sw.Mesh(tp=2), strict=True)
    wrapped = [
        held.layout for held in local_shards(model) if held.name.endswith("base_layer.weight")
    ]
    assert {type(layout.placements[0]) for layout in wrapped} == {sw.Shard}
    for each in (whole, model):
        each(ids, labels=ids).loss.backward()
    assert_same_gradients(model, whole)
    ours, theirs = (each.generate(input_ids=ids, max_new_tokens=2) for each in (model, whole))
    assert (type(ours), ours.tolist()) == (torch.Tensor, theirs.tolist())
    sw.save_pretrained(model, folder)
    loaded = peft.PeftModel.from_pretrained(base, folder)
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict())


def test_a_peft_model_is_split_and_saved_beside_its_base(tmp_path):
    (tmp_path / "model.safetensors").write_text("the base")
    run(2, adapted, tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "the base"


@pytest.mark.parametrize(
    ("build", "axes", "options", "message"),
    [
        (lambda: nn.Linear(2, 2), {"tp": 2}, {}, "no transformers model.*table="),
        (lambda: tiny_model("llama"), {"tp": 2}, {"ep": 2}, "ep=2"),
        (lambda: tiny_model("mixtral"), {"dp": 1}, {"ep": 2}, "must divide"),
        (lambda: tiny_model("llama"), {"pp": 2}, {}, "pipeline"),
        (lambda: tiny_model("mixtral"), {"tp": 2, "ep": 2}, {}, "ep= as an argument"),
        (lambda: nn.Linear(2, 2), {"tp": 2}, {"table": {"wieght": sw.Shard(0)}}, "'weight'"),
        (lambda: nn.Linear(2, 2), {"dp": 2}, {"table": {"weight": [sw.Shard(0)]}}, "FSDP2"),
        (lambda: sw.parallelize(nn.Linear(2, 2), sw.Mesh(dp=1)), {"dp": 1}, {}, "already"),
    ],
)
def test_mistakes_are_refused(build, axes, options, message):
    with pytest.raises(sw.UsageError, match=message):
        sw.parallelize(build(), sw.Mesh(**axes), **options)


def test_clipping_takes_the_model_and_not_its_parameters():
    with pytest.raises(sw.UsageError, match="the model itself"):
        sw.clip_grad_norm_(nn.Linear(2, 2).parameters(), 1.0)
