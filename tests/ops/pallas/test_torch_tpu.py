"""The way to TorchTPU, with a double for it: it exists only where there is a TPU.

The double keeps `jax_op`'s documented rules, lowers each call for a TPU as it does, and interprets.
"""

import functools
import inspect
from types import SimpleNamespace

import jax
import pytest
import torch

import shardwise as sw
from shardwise.ops import backends
from shardwise.ops.gmm import pallas
from shardwise.ops.pallas import tiles

STATIC = (bool, str, list[int] | None)


@pytest.fixture
def tpu(monkeypatch):
    """CPU tensors take the TPU's way. Setting `fault` changes the double's results."""
    state = SimpleNamespace(modules=[], chips=[], fault=lambda out: out)

    def jax_op(name, function):
        kinds = [each.annotation for each in inspect.signature(function).parameters.values()]
        assert name.count("::") == 1 and set(kinds) <= {jax.Array, jax.Array | None, *STATIC}
        jitted = jax.jit(function, static_argnums=[i for i, k in enumerate(kinds) if k in STATIC])

        def op(*arguments):
            arguments = [to_jax(each) for each in arguments]
            module = jax.export.export(jitted, platforms=["tpu"])(*arguments).mlir_module()
            state.modules.append(module)
            return state.fault(torch.from_dlpack(jitted(*arguments)).clone())

        return op

    def to_jax(value):
        if torch.is_tensor(value):
            assert value.dtype != torch.int64  # JAX would narrow it, and the op would not
            return jax.dlpack.from_dlpack(value.detach().contiguous())
        return tuple(value) if isinstance(value, list) else value

    def named_chip(version, real=tiles.named_chip):
        state.chips.append(str(real(version).chip_version))
        return real(version)

    module = SimpleNamespace(
        pallas=SimpleNamespace(jax_op=jax_op), get_device_name=lambda: "TPU v7"
    )
    monkeypatch.setattr(torch, "get_device_module", {"tpu": module}.__getitem__)
    monkeypatch.setattr(tiles, "named_chip", named_chip)
    monkeypatch.setattr(pallas, "_is_tpu", lambda device: True)
    monkeypatch.setitem(backends._FASTEST_BY_DEVICE, "cpu", "pallas")
    for owner, name in [(backends, "obstacle"), (backends, "_warn_once"), (pallas, "_as_tpu_op")]:
        monkeypatch.setattr(owner, name, functools.cache(getattr(owner, name).__wrapped__))
    monkeypatch.setattr(pallas, "_chip", pallas._chip.__wrapped__)
    return state


def small_gmm(backend=None):
    lhs, rhs = torch.ones(4, 3), torch.ones(2, 5, 3)
    return sw.gmm(lhs, rhs, torch.tensor([1, 3]), transpose_rhs=True, backend=backend)


def test_after_one_trial_each_product_is_one_kernel_for_the_chip_at_hand(tpu):
    assert (small_gmm() == 3).all() and (small_gmm() == 3).all()
    assert [module.count("@tpu_custom_call") for module in tpu.modules] == [1] * (3 + 2)
    assert "stablehlo.transpose" not in tpu.modules[-1]
    assert set(tpu.chips) == {"7x"}


def test_a_kernel_that_rounds_fp32_as_a_tpu_would_is_never_used(tpu):
    tpu.fault = lambda out: out.bfloat16().float()
    with pytest.warns(RuntimeWarning, match="reference kernels.*WRONG RESULT for gmm"):
        assert (small_gmm() == 3).all()
    with pytest.raises(sw.UsageError, match="WRONG RESULT"):
        small_gmm("pallas")
