"""A kernel that is wrong, or cannot run, is never used."""

import functools
import warnings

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
from shardwise.ops.triton import first_use, row_product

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

REAL = {"gmm": gmm_kernels.gmm, "forward": experts_kernels.forward}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """The reference plays each back end, which Triton's device picks, with no verdict yet."""
    for kernels, reference, names in PAIRS.values():
        for name in names:
            monkeypatch.setattr(kernels, name, getattr(reference, name))
    monkeypatch.setitem(backends._FASTEST_BY_DEVICE, DEVICE, "triton")
    for module, name in ((backends, "obstacle"), (backends, "_warn_once"), (first_use, "_decodes")):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))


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


def spoil_decoding(monkeypatch, fault):
    """In nf4 alone. Returns the encoding of each quantized product's launch, as it happens."""
    launch, names = row_product.launch, []

    def spoiled(product, epilogue):
        launch(product, epilogue)
        if isinstance(product.rhs, sw.QuantizedWeight):
            names.append(product.rhs.encoding.name)
            if names[-1] == "nf4":
                fault(epilogue.tensors[0])

    monkeypatch.setattr(row_product, "launch", spoiled)
    return names


def fail_to_build(_):
    raise RuntimeError("ptxas failed")


def check_quantized_gmm(name):
    weight = sw.quantize(torch.arange(6.0, device=DEVICE).view(1, 2, 3), name)
    eye, bounds = torch.eye(3, device=DEVICE), torch.tensor([0, 3], device=DEVICE)
    found = REAL["gmm"](eye, weight.mT, bounds, None, torch.float32)
    assert torch.equal(found, weight.dequantize()[0].T)


@pytest.mark.parametrize(
    ("fault", "message"), [(lose_a_row, "WRONG RESULT for gmm"), (fail_to_build, "ptxas failed")]
)
def test_an_encoding_that_fails_warns_once_and_torch_decodes_it(monkeypatch, fault, message):
    monkeypatch.setattr(gmm_kernels, "gmm", REAL["gmm"])
    launches = spoil_decoding(monkeypatch, fault)
    with pytest.warns(RuntimeWarning, match=f"decoding nf4 weights before.*{message}") as caught:
        check_quantized_gmm("nf4")
        launches.clear()
        check_quantized_gmm("nf4")
    assert [each.category for each in caught].count(RuntimeWarning) == 1 and not launches


def test_each_encoding_is_tried_once_at_its_own_first_use(monkeypatch):
    tried = []

    def gmm(lhs, rhs, *rest):
        tried.append(rhs.encoding.name if isinstance(rhs, sw.QuantizedWeight) else None)
        return gmm_reference.gmm(lhs, rhs, *rest)

    monkeypatch.setattr(gmm_kernels, "gmm", gmm)
    small_gmm()
    assert set(tried) == {None}
    tried.clear()
    launches = spoil_decoding(monkeypatch, None)
    for name in ("int4", "fp8") * 2:
        check_quantized_gmm(name)
    assert tried == ["int4", "int4", "fp8", "fp8"] and launches == ["int4", "fp8"] * 2


def test_the_experts_try_their_own_decoding_kernels(monkeypatch):
    x = torch.ones(1, 4, device=DEVICE)
    ids, weights = x[:, :1].long() - 1, x[:, :1]
    held = [sw.quantize(x.expand(1, rows, 4) / 4, "nf4") for rows in (8, 4)]
    assert backends.obstacle("experts", "triton", x.device, x.dtype) is None
    monkeypatch.setattr(experts_kernels, "forward", REAL["forward"])
    spoil_decoding(monkeypatch, fail_to_build)
    with pytest.warns(RuntimeWarning, match="decoding nf4 weights before"):
        found = sw.experts(x, ids, weights, *held)
    torch.testing.assert_close(found, torch.nn.functional.silu(x))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["nf4", "mxfp4", "int4", "fp8"])
def test_the_real_decoding_kernels_pass(monkeypatch, name):
    monkeypatch.undo()
    weight = sw.quantize(torch.ones(1, 128, 128, device=DEVICE), name).to(torch.bfloat16)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        for each in (weight, weight.mT):
            ready = experts_kernels._ready(experts_kernels.Projection(each), torch.bfloat16)
            assert ready.weight is each
        check_quantized_gmm(name)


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
