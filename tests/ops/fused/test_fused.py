"""The fused passes on every back end, against torch's and transformers' own code in fp64."""

import contextlib

import pytest
import torch
from torch.nn import functional as F
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from shardwise.ops import backends, fused, native
from shardwise.ops.experts.activations import ACTIVATIONS
from tests.gpu.device import DEVICE, needs_triton

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
BACKENDS = [
    pytest.param(("reference", None), id="reference"),
    *(pytest.param(("cpu", isa), id=f"cpu-{isa}") for isa in native.instruction_sets()),
    pytest.param(("triton", None), id="triton", marks=needs_triton),
]


@pytest.fixture(autouse=True, params=BACKENDS)
def kernels(request, monkeypatch):
    name, isa = request.param
    load = backends.load
    monkeypatch.setattr(backends, "load", lambda op, _, *where: load(op, name, *where))
    torch.manual_seed(0)
    with (
        native.forced(isa) if isa else contextlib.nullcontext(),
        torch.device(DEVICE if name == "triton" else "cpu"),
    ):
        yield backends.module("fused", name)


def inside_nan(dtype, *shape):
    """A view whose rows are apart, so that a read past any of them shows."""
    return torch.full((*shape[:-1], shape[-1] + 16), torch.nan, dtype=dtype)[..., 8:-8].normal_()


def assert_close(found, expected, dtype):
    rounding = torch.finfo(dtype).eps
    floor = 2e-6 * float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found.double(), expected, rtol=rounding, atol=floor)


def assert_matches(ours, oracle, inputs):
    inputs = [x.requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    out, expected = ours(*inputs), oracle(*wide)
    grad = torch.randn_like(out)
    found = [out, *torch.autograd.grad(out, inputs, grad)]
    wanted = [expected, *torch.autograd.grad(expected, wide, grad.double())]
    for mine, theirs in zip(found, wanted, strict=True):
        assert mine.dtype == inputs[0].dtype
        assert_close(mine, theirs, mine.dtype)


@DTYPES
@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("shape", [(2, 3, 7), (37, 600), (3, 4100), (2, 16385), (0, 5)])
def test_norm(shape, offset, dtype):
    assert_matches(
        lambda x, weight: fused.rms_norm(x, weight, 0.25, offset),
        lambda x, weight: F.rms_norm(x, shape[-1:], weight + offset, 0.25),
        [inside_nan(dtype, *shape), inside_nan(dtype, shape[-1])],
    )


def test_a_frozen_norm_still_passes_the_gradient_on():
    weight = torch.randn(9)
    assert_matches(
        lambda x: fused.rms_norm(x, weight, 1e-6, 0.0),
        lambda x: F.rms_norm(x, [9], weight.double(), 1e-6),
        [torch.randn(9, 4).T],
    )


@DTYPES
@pytest.mark.parametrize("table_rows", [1, 2])
@pytest.mark.parametrize(
    ("heads", "size", "rotated"), [(3, 64, 64), (5, 21, 6), (1, 2, 2), (2, 80, 40), (0, 8, 8)]
)
def test_rotary(heads, size, rotated, table_rows, dtype):
    tables = [inside_nan(dtype, table_rows, 13, rotated) for _ in "cs"]
    assert_matches(
        lambda x: fused.rotary(x, *tables),
        lambda x: apply_rotary_pos_emb(x, x, *(table.double() for table in tables))[0],
        [inside_nan(dtype, 2, 13, heads, size).transpose(1, 2)],
    )


@DTYPES
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(2, 5, 531), (70, 33), (3, 0)])
def test_gate(shape, activation, dtype):
    assert_matches(
        lambda gates, ups: fused.gated(gates, ups, activation),
        lambda gates, ups: ACTIVATIONS[activation].function(gates) * ups,
        [inside_nan(dtype, *shape).mul_(4), inside_nan(dtype, *shape)],
    )


def test_a_model_may_write_to_the_results():
    x = torch.randn(1, 2, 3, 4, requires_grad=True)
    table = torch.ones(1, 3, 4)
    results = fused.rms_norm(x, x[0, 0, 0], 1.0, 0.0), fused.gated(x, x, "silu")
    for result in (*results, fused.rotary(x, table, table)):
        assert not torch.autograd.grad(result.mul_(0).sum(), x)[0].any()


@DTYPES
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (40.0, None), (-0.5, 1.5), (2.0, 1e4)])
@pytest.mark.parametrize("width", [1, 77, 4096, 8300])
def test_the_loss_and_its_gradient(kernels, width, scale, cap, dtype):
    outputs, targets = inside_nan(dtype, 4, width), torch.tensor([0, width - 1, -1, width])
    scaled = (outputs.double() * scale).requires_grad_()
    logits = scaled if cap is None else (scaled / cap).tanh() * cap
    # The last two targets are on other ranks.
    chosen = torch.stack([logits[0, 0], logits[1, -1], *logits.new_zeros(2)])
    (expected,) = torch.autograd.grad((logits.logsumexp(1) - chosen).sum(), scaled)

    sums = kernels.logit_sums(outputs, targets, scale, cap)
    assert_close(sums, torch.stack([logits.logsumexp(1), chosen]), torch.float32)
    kernels.logit_gradient_(outputs, targets, sums[0], scale, cap)
    # A logit is known to one rounding, and so is its probability.
    rounding = torch.finfo(torch.float32).eps * (2 + 2 * float(logits.detach().abs().max()))
    torch.testing.assert_close(
        outputs.double(), expected, rtol=torch.finfo(dtype).eps, atol=rounding
    )


def test_tokens_that_a_bias_rules_out_add_nothing_and_nan_is_not_hidden(kernels):
    outputs = torch.full((2, 8200), -torch.inf)
    outputs[:, -2:], outputs[1, 5] = 0, torch.nan
    lse, _ = kernels.logit_sums(outputs, torch.tensor([8199, 8199]), 1.0, None)
    assert float(lse[0]) == pytest.approx(0.693147) and lse[1].isnan()
