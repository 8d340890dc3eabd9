"""The reference never runs in silence where a fast back end is missing."""

import functools
import sys

import pytest
import torch

import shardwise as sw
from shardwise.model.configs import quietly
from shardwise.ops import backends

OPERANDS = torch.ones(2, 3), torch.ones(1, 3, 2), torch.tensor([2])


@pytest.fixture(autouse=True)
def no_verdict_yet(monkeypatch):
    for name in ("obstacle", "module", "_warn_once"):
        monkeypatch.setattr(backends, name, functools.cache(getattr(backends, name).__wrapped__))


@pytest.mark.parametrize("op", ["gmm", "experts", "softmax"])
@pytest.mark.parametrize("device", ["mps", "xpu", "xla"])
def test_a_device_with_no_fast_back_end_warns_once(op, device):
    with pytest.warns(RuntimeWarning, match=f"slow reference kernels on {device}") as caught:
        chosen = [backends.choose(op, None, torch.device(device), torch.float32) for _ in "ab"]
    assert (chosen, len(caught)) == (["reference"] * 2, 1)


def test_the_one_warning_is_not_lost_in_a_quiet_trial():
    with pytest.warns(RuntimeWarning, match="slow reference kernels"), quietly():
        backends.choose("gmm", None, torch.device("mps"), torch.float32)


def test_softmax_has_no_pallas_kernel(monkeypatch):
    with pytest.raises(sw.UsageError, match="the pallas back end has no softmax"):
        sw.scaled_softmax(torch.ones(2), backend="pallas")
    monkeypatch.setitem(backends._FASTEST_BY_DEVICE, "cpu", "pallas")
    with pytest.warns(RuntimeWarning, match="has no softmax"):
        assert sw.scaled_softmax(torch.ones(2)).tolist() == [0.5, 0.5]


def test_without_jax_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.delitem(sys.modules, "shardwise.ops.gmm.pallas", raising=False)
    with pytest.raises(sw.UsageError, match=r"pip install 'shardwise\[pallas\]'"):
        sw.gmm(*OPERANDS, backend="pallas")


def test_other_back_ends_check_a_tiling_and_have_no_use_for_it():
    assert (sw.gmm(*OPERANDS, tiling=[8, 8, 8]) == 3).all()
    with pytest.raises(sw.UsageError, match="three positive integers"):
        sw.gmm(*OPERANDS, tiling=128)


@pytest.mark.parametrize("op", ["gmm", "experts"])
def test_on_a_gpu_where_triton_fails_torchs_kernels_run_and_say_so(op, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(backends.module(op, "triton"), "obstacle", lambda *_: "no C compiler")
    with pytest.warns(RuntimeWarning, match="torch's slower kernels on cuda: no C compiler"):
        assert backends.choose(op, None, torch.device("cuda", 0), torch.bfloat16) == "torch"
