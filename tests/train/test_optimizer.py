"""The native AdamW update, against torch's own in fp64."""

import pytest
import torch

from shardwise.ops import native


@pytest.mark.parametrize("isa", native.instruction_sets())
def test_the_update_is_torchs_and_does_not_depend_on_an_elements_place(isa):
    torch.manual_seed(0)
    count, rates = 70_003, (0.1, 0.8, 0.95, 1e-3, 0.3)
    state = torch.cat([torch.randn(1, count), torch.zeros(2, count)])
    shifted, expected = state[:, 5:].clone(), state[0].double()
    optimizer = torch.optim.AdamW([expected], rates[0], rates[1:3], *rates[3:])
    for step, factor in enumerate([1.0, 0.25, 0.7], 1):
        grad = torch.randn(count) * torch.logspace(-6, 2, count)
        expected.grad = grad.double() * factor
        optimizer.step()
        for weight, *moments in (state, shifted):
            operands = weight, grad[-len(weight) :], *moments
            with native.forced(isa):
                native.call("adamw", *operands, len(weight), step, factor, *rates)
    moments = optimizer.state[expected]
    torch.testing.assert_close(state[0].double(), expected, rtol=0, atol=2e-6)
    torch.testing.assert_close(state[2].double(), moments["exp_avg_sq"], rtol=1e-6, atol=0)
    torch.testing.assert_close(state[1].double(), moments["exp_avg"], rtol=1e-6, atol=1e-5)
    assert torch.equal(state[:, 5:], shifted)
