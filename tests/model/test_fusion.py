"""A module's code is replaced only where it computes what the fused pass does."""

import collections
import copy

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from shardwise.model.fusion import fuse
from shardwise.ops import fused
from tests.models import tiny_model


@pytest.fixture
def calls(monkeypatch):
    counts = collections.Counter()

    def count(name, function):
        monkeypatch.setattr(fused, name, lambda *args: counts.update([name]) or function(*args))

    for name in ("rms_norm", "rotary", "gated"):
        count(name, getattr(fused, name))
    return counts


def assert_unchanged(module, *inputs, pick=lambda out: out):
    own, results = copy.deepcopy(module), []
    fuse(module)
    for each in (module, own):
        out = pick(each(*inputs))
        out.backward(torch.linspace(-1, 1, out.numel(), dtype=out.dtype).view_as(out))
        results.append([out, *(parameter.grad for parameter in each.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "norms", "rotations", "gates"),
    [("llama", 3, 2, 1), ("qwen3", 5, 2, 1), ("gemma2", 5, 2, 1), ("phi3", 3, 2, 1)],
)
def test_real_layers_are_fused_and_their_classes_are_not_touched(
    calls, family, norms, rotations, gates
):
    model, ids = tiny_model(family, num_hidden_layers=1), torch.arange(3, 13).view(2, 5)
    assert_unchanged(model, ids, pick=lambda out: out.logits)
    # The copy that ran beside it added nothing.
    assert calls == {"rms_norm": norms, "rotary": rotations, "gated": gates}


class Norm(modeling_llama.LlamaRMSNorm):
    def __init__(self, function):
        super().__init__(6, eps=1e-6)
        self.function = function
        nn.init.normal_(self.weight)

    def forward(self, x, *others):
        return self.function(super().forward, x, *others)


@pytest.mark.parametrize(
    "function",
    [
        lambda norm, x: norm(x - x.mean(-1, keepdim=True)),
        lambda norm, x: norm(x * 2),  # as if eps were smaller
        lambda norm, x: norm(x) * 1.001,
        lambda norm, x: norm(x).float(),
        lambda norm, x: norm(x.flip(-2)),
    ],
)
def test_a_norm_that_does_anything_else_is_left_alone(calls, function):
    assert_unchanged(Norm(function), torch.randn(2, 3, 6))
    assert not calls


@pytest.mark.parametrize("inputs", [[torch.ones(2, 6)] * 2, [torch.ones(2, 6).bfloat16()]])
def test_a_call_of_another_form_goes_to_the_modules_own_code(calls, inputs):
    assert_unchanged(Norm(lambda norm, x, gate=1: norm(x) * gate * gate), *inputs)
    assert not calls


class Mlp(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(6, 6) for _ in "gud")
        self.act_fn, self.function = nn.SiLU(), function

    def forward(self, x):
        return self.down_proj(self.function(self.act_fn, self.gate_proj(x), self.up_proj(x)))


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        (lambda act, gate, up: up * act(gate), True),
        (lambda act, gate, up: act(up) * gate, False),
        (lambda act, gate, up: act(gate) * up.clamp(min=-100), False),
        (lambda act, gate, up: act(gate.clamp(max=1000)) * up, False),
        (lambda act, gate, up: act(gate) * (up + 1), False),
    ],
)
def test_only_a_plain_gate_is_fused(calls, function, is_fused):
    assert_unchanged(Mlp(function), torch.randn(2, 3, 6))
    assert bool(calls) == is_fused


def test_a_rotation_of_neighbouring_pairs_is_left_alone(calls):
    model = tiny_model("cohere", num_hidden_layers=1)
    assert_unchanged(model, torch.arange(3, 13).view(2, 5), pick=lambda out: out.logits)
    assert calls == {"gated": 1}
