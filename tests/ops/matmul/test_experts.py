"""The experts layer on every back end, with and without LoRA."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.matmul.suite import (
    DTYPES,
    GATES,
    LAYOUTS,
    adapters,
    assert_layers_match,
    differentiate,
    experts_oracle,
    layer,
    random,
)


def with_lora(backend, ids):
    def call(x, weights, gate_up, down, a1, b1, a2, b2):
        options = {"gate_up_lora": (a1, b1), "down_lora": (a2, b2), "scale": 0.7}
        return backend.lora_experts(x, ids, weights, gate_up, down, **options)

    return call


def merged(ids):
    def call(x, weights, gate_up, down, a1, b1, a2, b2):
        return experts_oracle(x, ids, weights, gate_up + 0.7 * b1 @ a1, down + 0.7 * b2 @ a2)

    return call


@pytest.mark.parametrize("dtype", DTYPES)
def test_output_and_gradients_match_fp64(backend, dtype):
    widths = st.sampled_from([7, 3, 16, 33, 70])
    sizes = st.tuples(st.integers(1, 40), st.integers(1, 3), st.integers(1, 5), widths, widths)

    @settings(max_examples=backend.examples // 2)
    @given(
        sizes, st.sampled_from(list(GATES)), st.sampled_from([torch.int64, torch.int32]), st.data()
    )
    def check(sizes, activation, index, data):
        torch.manual_seed(sum(sizes))
        ids, inputs = layer(*sizes, dtype, lambda: data.draw(LAYOUTS))
        assert_layers_match(
            lambda x, *rest: backend.experts(x, ids.to(index), *rest, activation=activation),
            lambda x, *rest: experts_oracle(x, ids, *rest, activation),
            inputs,
            random(inputs[0].shape, dtype, data.draw(LAYOUTS)).detach(),
        )

    check()


@pytest.mark.parametrize("share", [0, 0.3])
def test_buffers_may_be_sized_by_our_own_slots(backend, share):
    torch.manual_seed(0)
    ids, inputs = layer(19, 3, 4, 16, 7, torch.float32)
    ids = ids.where(torch.rand(ids.shape) < share, 4)
    own = int(((ids >= 0) & (ids < 4)).sum())
    assert_layers_match(
        lambda x, *rest: backend.lora_experts(x, ids, *rest, own_slots=own),
        lambda x, *rest: experts_oracle(x, ids, *rest),
        inputs,
        random(inputs[0].shape).detach(),
    )


@pytest.mark.parametrize("activation", GATES)
def test_gates_over_their_whole_range(backend, activation):
    """One-wide experts whose up row gives 1, so that the output is the gate function itself."""
    gate = torch.cat([torch.linspace(-9, 9, 61), torch.tensor([0, -100, 100, -1e4, 1e4])])
    x = torch.stack([gate, torch.ones_like(gate)], 1).requires_grad_()
    ids, weights = torch.zeros(len(x), 1, dtype=torch.int64), torch.ones(len(x), 1)
    out = backend.experts(
        x, ids, weights, torch.eye(2)[None], torch.ones(1, 2, 1), activation=activation
    )
    exact = gate.double().requires_grad_()
    right = GATES[activation](exact)
    torch.testing.assert_close(out[:, 0].double(), right, rtol=2e-6, atol=2e-6)
    torch.testing.assert_close(
        torch.autograd.grad(out[:, 0].sum(), x)[0][:, 0].double(),
        torch.autograd.grad(right.sum(), exact)[0],
        rtol=0,
        atol=3e-6,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rank", [1, 8])
def test_lora_equals_the_merged_weights(backend, dtype, rank):
    ids, inputs = layer(tokens=21, width=18, dtype=dtype)
    inputs += adapters(inputs[2:], rank)
    grad = random((21, 18), dtype).detach()
    assert_layers_match(with_lora(backend, ids), merged(ids), inputs, grad)


@pytest.mark.parametrize("adapted", ["gate_up", "down"])
def test_lora_on_one_frozen_projection(backend, adapted):
    ids, (x, weights, gate_up, down) = layer()
    frozen = {"gate_up": gate_up.detach(), "down": down.detach()}

    def ours(a, b):
        options = {f"{adapted}_lora": (a, b), "scale": 2.0}
        return backend.lora_experts(x.detach(), ids, weights.detach(), **frozen, **options)

    def oracle(a, b):
        both = {
            name: w.double() + (2 * b @ a if name == adapted else 0) for name, w in frozen.items()
        }
        return experts_oracle(x.double(), ids, weights.double(), **both)

    assert_layers_match(ours, oracle, adapters([frozen[adapted]], 2), torch.randn(9, 10))


def test_a_large_layer_with_a_hot_expert_is_right_and_repeats(backend, set_threads):
    if not backend.large:
        pytest.skip("too slow on this back end")
    set_threads(3)
    ids, inputs = layer(tokens=600, count=6, width=290, inner=140)
    ids[:, 0] = 2
    inputs += adapters(inputs[2:], 4)
    grad = torch.randn(600, 290)
    assert_layers_match(with_lora(backend, ids), merged(ids), inputs, grad)
    first, second = (differentiate(with_lora(backend, ids), inputs, grad) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("empty", ["tokens", "choices", "count", "width", "inner"])
def test_an_empty_shard_gives_zero_gradients(backend, empty):
    ids, inputs = layer(**{empty: 0})
    inputs += adapters(inputs[2:], 2)
    found = differentiate(with_lora(backend, ids), inputs, torch.ones_like(inputs[0]))
    for result, like in zip(found, [inputs[0], *inputs], strict=True):
        assert torch.equal(result, torch.zeros_like(like))


@pytest.mark.parametrize("foreign", [-1, 3, 2**40, -(2**32)])
@pytest.mark.parametrize("ours", [0, 4])
def test_slots_that_are_not_ours_reach_nothing_even_with_nan(backend, foreign, ours):
    ids, inputs = layer()
    ids[ours:], ids[:, 1] = foreign, foreign
    grad = torch.randn(9, 10)

    def run():
        return differentiate(lambda x, *rest: backend.experts(x, ids, *rest), inputs, grad)

    clean = run()
    with torch.no_grad():
        inputs[0][ours:] = inputs[1][:, 1] = grad[ours:] = torch.nan
    out, grad_x, grad_weights, *_ = found = run()
    assert all(map(torch.equal, found, clean))
    assert not (out[ours:].any() or grad_x[ours:].any() or grad_weights[:, 1].any())


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [2, 1, 0]])
def test_the_combine_rounds_once(backend, order):
    one = torch.ones(1, 1, dtype=torch.bfloat16)
    down = torch.tensor([256, 1, 1], dtype=torch.bfloat16).view(3, 1, 1)
    out = backend.experts(
        one, torch.tensor([order]), one.expand(1, 3), one.expand(3, 2, 1), down, activation="relu"
    )
    assert out.item() == 258


def test_backward_writes_nothing_and_can_run_twice(backend):
    ids, inputs = layer()
    grad = torch.randn(9, 10)
    before = [t.detach().clone() for t in (*inputs, grad)]
    out = backend.experts(inputs[0], ids, *inputs[1:])
    first, second = (torch.autograd.grad(out, inputs, grad, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, (*inputs, grad), before))


def test_autocast_acts_as_on_linear(backend):
    ids, (x, weights, gate_up, down) = layer()
    with torch.autocast(backend.device, torch.bfloat16):
        out = backend.experts(x, ids, weights, gate_up, down)
    by_hand = backend.experts(x.bfloat16(), ids, weights, gate_up.bfloat16(), down.bfloat16())
    assert torch.equal(out, by_hand)
    assert torch.autograd.grad(out.sum(), gate_up)[0].dtype == torch.float32
