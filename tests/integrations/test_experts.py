"""`experts_implementation="shardwise"` against transformers' own eager loops."""

import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import use_experts_implementation

import shardwise as sw
from shardwise.model.experts import fused_activation
from tests.models import tiny_config

COMMON = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 14}
OTHER_FAMILIES = {
    "deepseek_v3": {**GROUPED, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
    "gpt_oss": {"num_local_experts": 5, "head_dim": 8},
    "nemotron_h": {
        **GROUPED,
        "layers_block_type": ["attention", "moe"],
        "head_dim": 8,
        "moe_shared_expert_intermediate_size": 10,
    },
}


@pytest.fixture(autouse=True)
def registered():
    sw.register_with_transformers()
    torch.manual_seed(0)


def model_of(family, **overrides):
    if family in OTHER_FAMILIES:
        config = AutoConfig.for_model(family, **COMMON, **OTHER_FAMILIES[family])
    else:
        config = tiny_config(family, **overrides)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="shardwise")
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model


def logits_and_gradients(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits, **{n: p.grad for n, p in model.named_parameters()}}


@pytest.mark.parametrize(
    ("family", "overrides", "fused"),
    [
        ("mixtral", {}, "silu"),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("mixtral", {"hidden_act": "relu2"}, None),
        ("qwen3_moe", {}, "silu"),
        ("olmoe", {}, "silu"),
        ("granitemoe", {}, "silu"),
        ("deepseek_v3", {}, "silu"),
        ("gpt_oss", {}, None),
        ("nemotron_h", {}, None),
    ],
)
def test_a_family_matches_eager(family, overrides, fused):
    model, tokens = model_of(family, **overrides), torch.randint(3, 101, (2, 11))
    assert {fused_activation(m) for m in model.modules() if hasattr(m, "has_gate")} == {fused}
    with torch.profiler.profile() as profile:
        found = logits_and_gradients(model, tokens)
    assert ("shardwise::experts" if fused else "shardwise::gmm") in {
        e.name for e in profile.events()
    }
    model.set_experts_implementation("eager")
    torch.testing.assert_close(found, logits_and_gradients(model, tokens), rtol=1e-4, atol=1e-5)


class Experts(nn.Module):
    """An eager loop that reads every flag of the registry."""

    def __init__(self, config, transposed=False, gated=True):
        super().__init__()
        self.first = "gate_up_proj" if gated else "up_proj"
        for name, shape in [(self.first, (14 if gated else 7, 10)), ("down_proj", (10, 7))]:
            weight = 0.3 * torch.randn(3, *(shape[::-1] if transposed else shape))
            self.register_parameter(name, nn.Parameter(weight))
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.randn(3, shape[0])))
        self.norm_weight = nn.Parameter(torch.randn(3, 10))
        self.act_fn = nn.SiLU()

    def _apply_post_expert_norm(self, rows, expert_ids):
        return F.rms_norm(rows, (10,), eps=1e-6) * self.norm_weight[expert_ids]

    def project(self, name, rows, expert):
        weight, bias = getattr(self, name)[expert], getattr(self, f"{name}_bias")[expert]
        return rows @ (weight if self.is_transposed else weight.T) + (bias if self.has_bias else 0)

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for expert in range(3):
            token, choice = torch.where(ids == expert)
            rows = self.project(self.first, x[token], expert)
            if not self.has_gate:
                rows = self.act_fn(rows)
            elif self.is_concatenated:
                rows = self._apply_gate(rows)
            else:
                rows = self.act_fn(rows[:, 0::2]) * rows[:, 1::2]
            rows = self.project("down_proj", rows, expert)
            if getattr(self, "has_post_expert_norm", False):
                rows = self._apply_post_expert_norm(rows, expert)
            out = out.index_add(0, token, rows * weights[token, choice, None])
        return out


def module_with(flags, **methods):
    if unknown := flags.keys() - inspect.signature(use_experts_implementation).parameters:
        pytest.skip(f"this transformers has no {', '.join(unknown)}")
    kind = use_experts_implementation(type("Flagged", (Experts,), methods), **flags)
    config = SimpleNamespace(_experts_implementation="shardwise")
    return kind(config, flags.get("is_transposed", False), flags.get("has_gate", True))


@pytest.mark.parametrize("tokens", [9, 0])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"is_transposed": True},
        {"is_concatenated": False},
        {"has_bias": True},
        {"has_gate": False},
        {"has_post_expert_norm": True},
        {"is_transposed": True, "has_bias": True, "has_gate": False, "has_post_expert_norm": True},
    ],
    ids=lambda flags: "+".join(flags) or "none",
)
def test_every_flag_is_honoured_and_foreign_slots_ignored(flags, tokens):
    module, ids = module_with(flags), torch.randint(-1, 4, (tokens, 2))
    x, grad = torch.randn(tokens, 10, requires_grad=True), torch.randn(tokens, 10)
    weights = torch.rand(tokens, 2).where((ids >= 0) & (ids < 3), torch.nan).requires_grad_()
    results = []
    for module.config._experts_implementation in ("shardwise", "eager"):
        out = module(x, ids, weights)
        inputs = [x, weights, *module.parameters()]
        results.append([out, *torch.autograd.grad(out, inputs, grad, materialize_grads=True)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def clamped_gate(self, gate_up):
    gate, up = gate_up.clamp(max=10).chunk(2, dim=-1)
    return self.act_fn(gate) * up


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_models_own_gate_is_called(where):
    module = module_with({}, **({"_apply_gate": clamped_gate} if where == "class" else {}))
    if where == "instance":
        module._apply_gate = clamped_gate.__get__(module)
    module.gate_up_proj.data.fill_(2)
    module.down_proj.data.fill_(1 / 7)
    out = module(torch.ones(1, 10), torch.tensor([[1]]), torch.ones(1, 1))
    torch.testing.assert_close(out, torch.full((1, 10), 100.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("flags", [{}, {"has_bias": True}], ids=["fused", "composed"])
def test_a_bf16_model_takes_fp32_routing_weights_and_compiles(flags):
    module = module_with(flags).bfloat16()
    x, ids, weights = torch.randn(9, 10).bfloat16(), torch.randint(3, (9, 2)), torch.rand(9, 2)
    out = torch.compile(module, fullgraph=True, backend="eager")(x, ids, weights)
    assert out.dtype == torch.bfloat16
    module.config._experts_implementation = "eager"
    torch.testing.assert_close(
        out.float(), module.float()(x.float(), ids, weights), rtol=0.02, atol=0.05
    )
