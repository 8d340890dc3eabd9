"""A kernel that is wrong, or cannot run, is never used."""

import functools

import pytest
import torch

import shardwise as sw
from shardwise.errors import UsageError
from shardwise.ops import backends
from tests.gpu.device import DEVICE

pytest.importorskip("triton")

from shardwise.ops.attention import reference as attention_reference
from shardwise.ops.attention import triton as attention_kernels
from shardwise.ops.experts import reference as experts_reference
from shardwise.ops.experts import triton as experts_kernels
from shardwise.ops.fused import reference as fused_reference
from shardwise.ops.fused import triton as fused_kernels
from shardwise.ops.gmm import reference as gmm_reference
from shardwise.ops.gmm import triton as gmm_kernels
from shardwise.ops.softmax import reference as softmax_reference
from shardwise.ops.softmax import triton as softmax_kernels
from shardwise.ops.triton import first_use

PAIRS = {
    "gmm": (gmm_kernels, gmm_reference, ("gmm", "tgmm")),
    "experts": (experts_kernels, experts_reference, ("forward", "backward")),
    "softmax": (softmax_kernels, softmax_reference, ("forward", "backward")),
    "attention": (attention_kernels, attention_reference, ("forward", "backward")),
    "fused": (
        fused_kernels,
        fused_reference,
        ("norm", "norm_backward", "rotate", "gate", "gate_backward", "logit_sums"),
    ),
}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """The reference plays each back end, which Triton's device picks, with no verdict yet."""
    for kernels, reference, names in PAIRS.values():
        for name in names:
            monkeypatch.setattr(kernels, name, getattr(reference, name))
    monkeypatch.setitem(backends._FASTEST_BY_DEVICE, DEVICE, "triton")
    for name in ("obstacle", "_warn_once"):
        fresh = functools.cache(getattr(backends, name).__wrapped__)
        monkeypatch.setattr(backends, name, fresh)


def spoil(monkeypatch, kernels, name, fault):
    right = getattr(kernels, name)

    def wrong(*arguments):
        results = right(*arguments)
        fault(results if isinstance(results, torch.Tensor) else results[0])
        return results

    monkeypatch.setattr(kernels, name, wrong)


def lose_a_row(result):
    rows = result.view(-1, result.shape[-1])
    rows[rows.abs().amax(1).argmax()] = 0


def leave_one_nan(result):
    result.view(-1)[-1] = torch.nan


def small_gmm(backend=None, dtype=torch.float32):
    lhs = torch.ones(2, 3, device=DEVICE, dtype=dtype)
    return sw.gmm(lhs, lhs.T[None], torch.tensor([2]), backend=backend)


@pytest.mark.parametrize("fault", [lose_a_row, leave_one_nan])
@pytest.mark.parametrize(("op", "name"), [(op, name) for op in PAIRS for name in PAIRS[op][2]])
def test_a_fault_in_any_function_is_found(monkeypatch, op, name, fault):
    kernels, device = PAIRS[op][0], torch.device(DEVICE)
    assert kernels.obstacle(device, torch.bfloat16) is None
    spoil(monkeypatch, kernels, name, fault)
    assert "WRONG RESULT" in kernels.obstacle(device, torch.bfloat16)


def test_the_automatic_choice_warns_and_falls_back_and_a_named_one_raises(monkeypatch):
    spoil(monkeypatch, gmm_kernels, "gmm", torch.Tensor.neg_)
    with pytest.warns(RuntimeWarning, match="is using.*WRONG RESULT for gmm"):
        assert (small_gmm() == 3).all()
    with pytest.raises(UsageError, match="WRONG RESULT"):
        small_gmm("triton")


def test_a_kernel_that_cannot_be_built_falls_back(monkeypatch):
    def fail(_):
        raise RuntimeError("Failed to find C compiler")

    spoil(monkeypatch, gmm_kernels, "tgmm", fail)
    with pytest.warns(RuntimeWarning, match="cannot run the kernels here.*C compiler"):
        assert (small_gmm() == 3).all()


def test_running_out_of_memory_is_not_held_against_the_kernels(monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        spoil(patch, gmm_kernels, "tgmm", fail)
        with pytest.raises(torch.OutOfMemoryError):
            small_gmm()
    assert (small_gmm("triton") == 3).all()


def test_the_check_runs_once_for_each_dtype_and_draws_none_of_torchs_numbers(monkeypatch):
    trials = []
    spoil(monkeypatch, gmm_kernels, "tgmm", lambda result: trials.append(result.dtype))
    state = torch.get_rng_state()
    for dtype in (torch.float32, torch.float16) * 2:
        small_gmm(dtype=dtype)
    assert trials == [torch.float32, torch.float16]
    assert torch.equal(state, torch.get_rng_state())


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(first_use, "INTERPRETED", False)
    with pytest.raises(UsageError, match="TRITON_INTERPRET=1"):
        sw.scaled_softmax(torch.zeros(3), backend="triton")


def test_a_first_use_inside_a_cuda_graph_says_what_to_do(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(first_use.cards, "describe", lambda _: (first_use.cards.HOPPER, 132))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(UsageError, match="once before capturing"):
        gmm_kernels.obstacle(torch.device("cuda", 0), torch.bfloat16)


def test_an_old_card_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "8.0 or later" in gmm_kernels.obstacle(torch.device("cuda", 0), torch.float16)
