"""Our ops and unmodified transformers models under torchax, jitted. Run by `make test-torchax`."""

import copy

import jax
import numpy as np
import pytest
import torch
import torchax
from torchax import interop

import shardwise as sw
import shardwise.xla
from shardwise.ops.experts import lora_experts
from tests.integrations.test_experts import model_of
from tests.ops.matmul.suite import (
    GATES,
    adapters,
    assert_layers_match,
    assert_products_match,
    experts_oracle,
    gmm_oracle,
    layer,
    random,
    tgmm_oracle,
)

ENV = torchax.default_env()
SIZES = [5, 0, 130, 7]


@pytest.fixture(autouse=True)
def registered():
    sw.register_with_transformers()
    torch.manual_seed(0)


def jitted(function, *constants):
    """`function(*constants, *tensors)` under torchax and jit, with JAX's gradient as torch's."""

    class Jitted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            fixed, arrays = ENV.t2j_copy((constants, [t.detach().contiguous() for t in tensors]))
            call = jax.jit(interop.jax_view(function))
            out, ctx.vjp = jax.vjp(lambda *arrays: call(*fixed, *arrays), *arrays)
            return ENV.j2t_copy(out)

        @staticmethod
        def backward(ctx, grad):
            return ENV.j2t_copy(ctx.vjp(ENV.t2j_copy(grad.contiguous())))

    return Jitted.apply


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transpose", [False, True])
def test_gmm_and_its_gradients(dtype, transpose):
    def ours(sizes, lhs, rhs, existing):
        options = {"transpose_rhs": transpose, "group_offset": 1, "existing_out": existing}
        return sw.gmm(lhs, rhs, sizes, **options)

    def oracle(lhs, rhs, existing):
        return gmm_oracle(lhs, rhs.mT if transpose else rhs, SIZES, 1, existing)

    inputs = [random(s, dtype) for s in [(150, 9), (2, 6, 9) if transpose else (2, 9, 6), (150, 6)]]
    grad = random((150, 6), dtype).detach()
    assert_products_match(jitted(ours, torch.tensor(SIZES)), oracle, inputs, grad)


@pytest.mark.parametrize("groups", [None, 2])
def test_tgmm_and_its_gradients_with_sizes_on_the_cpu(groups):
    sizes = torch.tensor(SIZES)
    assert_products_match(
        jitted(lambda a, b: sw.tgmm(a, b, sizes, group_offset=1, num_actual_groups=groups)),
        lambda a, b: tgmm_oracle(a, b, SIZES, 1, groups or 4),
        [random((9, 150)), random((150, 6))],
        torch.randn(groups or 4, 9, 6),
    )


@pytest.mark.parametrize("transpose", [False, True])
def test_gmm_backward_without_jit(transpose):
    shapes = [(150, 6), (150, 9), (4, 6, 9) if transpose else (4, 9, 6)]
    tensors = [*map(torch.randn, shapes), torch.tensor(SIZES)]
    with ENV:
        found = sw.gmm_backward(*ENV.to_xla(tensors), transpose_rhs=transpose)
    want = sw.gmm_backward(*tensors, transpose_rhs=transpose, backend="reference")
    torch.testing.assert_close([t.torch() for t in found], list(want), rtol=1e-4, atol=1e-4)


def test_torch_xlas_interface():
    def ours(ids, lhs, rhs):
        return shardwise.xla.GMM.apply(lhs, rhs, shardwise.xla._histogram(ids, 0, 3), (8, 128, 128))

    ids = torch.arange(4, dtype=torch.int32).repeat_interleave(torch.tensor(SIZES))
    inputs, grad = [random((142, 9)), random((4, 9, 6))], torch.randn(142, 6)
    assert_products_match(jitted(ours, ids), lambda a, b: gmm_oracle(a, b, SIZES), inputs, grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", GATES)
def test_experts_with_slots_that_are_not_ours(activation, dtype):
    ids, inputs = layer(tokens=70, dtype=dtype)
    inputs[1].data[(ids < 0) | (ids > 2)] = torch.nan
    assert_layers_match(
        jitted(lambda ids, x, *rest: sw.experts(x, ids, *rest, activation=activation), ids),
        lambda x, *rest: experts_oracle(x, ids, *rest, activation),
        inputs,
        random((70, 10), dtype).detach(),
    )


def test_lora_equals_the_merged_weights():
    def ours(ids, x, weights, gate_up, down, a, b):
        return lora_experts(x, ids, weights, gate_up, down, down_lora=(a, b), scale=0.7)

    def oracle(x, weights, gate_up, down, a, b):
        return experts_oracle(x, ids, weights, gate_up, down + 0.7 * b @ a)

    ids, inputs = layer()
    inputs += adapters(inputs[3:], 2)
    assert_layers_match(jitted(ours, ids), oracle, inputs, torch.randn(9, 10))


def test_what_has_no_kernel_is_refused():
    with ENV:
        x, sizes = ENV.to_xla((torch.ones(2, 2), torch.tensor([2])))
        with pytest.raises(sw.UsageError, match="backend='cpu' cannot take torchax's"):
            sw.gmm(x, x[None], sizes, backend="cpu")
        with pytest.raises(sw.UsageError, match=r"Use torch\.softmax"):
            sw.scaled_softmax(x)


@pytest.mark.parametrize(
    "family",
    ["mixtral", "qwen3_moe", "olmoe", "granitemoe", "deepseek_v3", "gpt_oss", "nemotron_h"],
)
def test_a_model_trains_jitted_and_lowers_for_a_tpu(family):
    model, tokens = model_of(family), torch.randint(3, 101, (2, 11))
    eager = copy.deepcopy(model)
    eager.set_experts_implementation("eager")
    want = eager(tokens, labels=tokens, use_cache=False).loss
    want.backward()

    def loss(parameters, buffers, tokens):
        options = {"labels": tokens, "use_cache": False}
        return torch.func.functional_call(model, (parameters, buffers), tokens, options).loss

    state = [
        {n: t.detach() for n, t in s} for s in (model.named_parameters(), model.named_buffers())
    ]
    arguments = ENV.t2j_copy((*state, tokens))
    step = jax.jit(jax.value_and_grad(interop.jax_view(loss)))
    found, gradients = step(*arguments)
    np.testing.assert_allclose(found, want.item(), rtol=1e-5)
    torch.testing.assert_close(
        ENV.j2t_copy(gradients),
        {name: parameter.grad for name, parameter in eager.named_parameters()},
        rtol=1e-4,
        atol=1e-5,
    )
    lowered = jax.export.export(step, platforms=["tpu"])(*arguments).mlir_module()
    assert "shardwise_gmm" in lowered and "shardwise_tgmm" in lowered
    assert "callback" not in lowered


def test_torchax_compile_gives_eagers_logits():
    model, tokens = model_of("mixtral", use_cache=False), torch.randint(3, 101, (2, 11))
    eager = copy.deepcopy(model)
    eager.set_experts_implementation("eager")
    options = torchax.CompileOptions(jax_jit_kwargs={"static_argnames": ["return_dict"]})
    with ENV:
        found, *_ = torchax.compile(model.to("jax"), options)(tokens.to("jax"), return_dict=False)
    torch.testing.assert_close(found.torch(), eager(tokens).logits, rtol=1e-4, atol=1e-5)
