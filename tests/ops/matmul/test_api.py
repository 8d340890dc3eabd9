"""What holds whichever back end runs: checks, tracing, saved memory and skipped work."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw
from shardwise.ops import dense
from shardwise.ops.experts import activation_name, lora_experts
from shardwise.ops.experts.library import experts_op
from shardwise.ops.experts.routing import route
from shardwise.ops.experts.steps import Steps
from shardwise.ops.gmm import library, reference
from shardwise.ops.gmm.bounds import clamped_bounds
from tests.ops.matmul.suite import (
    GATES,
    adapters,
    differentiate,
    layer,
    random,
)

LHS, RHS, SIZES = torch.ones(4, 3), torch.ones(2, 3, 5), torch.tensor([1, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_sizes": torch.tensor([-1, 2])}, "holds -1"),
        ({"group_sizes": torch.tensor([3, 2])}, "adds up to 5, but there are only 4 rows"),
        ({"group_sizes": torch.tensor([2**62, 2**62])}, "adds up to"),
        ({"group_sizes": torch.tensor([1, 1, 1])}, "pass group_offset"),
        ({"group_sizes": SIZES.float()}, "group_sizes is torch.float32"),
        ({"group_sizes": [1, 2]}, "group_sizes is a list"),
        ({"group_offset": 1}, "group_offset=1"),
        ({"group_offset": torch.tensor(-1)}, "group_offset=-1"),
        ({"group_offset": 0.5}, "group_offset=0.5"),
        ({"transpose_rhs": True}, "differ in k"),
        ({"lhs": LHS.bfloat16()}, "lhs has dtype torch.bfloat16 and rhs has torch.float32"),
        ({"lhs": LHS.long()}, "lhs is torch.int64"),
        ({"lhs": LHS[None]}, r"must have shape \[m, k\]"),
        ({"rhs": RHS.to("meta")}, "device"),
        ({"existing_out": torch.ones(4, 4)}, r"must have shape \[4, 5\]"),
        ({"out_dtype": torch.int32}, "out_dtype is torch.int32"),
        ({"backend": "trition"}, "Did you mean 'triton'"),
        ({"backend": "cpu", "lhs": LHS.double(), "rhs": RHS.double()}, "cannot run gmm"),
    ],
)
def test_gmm_refuses(change, message):
    with pytest.raises(sw.UsageError, match=message):
        sw.gmm(**{"lhs": LHS, "rhs": RHS, "group_sizes": SIZES, **change})


def test_tgmm_and_gmm_backward_refuse():
    with pytest.raises(sw.UsageError, match=r"\[k, m\] by \[m, n\]"):
        sw.tgmm(LHS, LHS, SIZES)
    with pytest.raises(sw.UsageError, match="3 groups from group_offset=0"):
        sw.tgmm(LHS.T, LHS, SIZES, num_actual_groups=3)
    with pytest.raises(sw.UsageError, match=r"grad has shape \[4, 3\]"):
        sw.gmm_backward(LHS, LHS, RHS, SIZES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "sillu"}, "Did you mean 'silu'"),
        ({"expert_ids": torch.zeros(8, 2).long()}, "one row for each token"),
        ({"expert_ids": torch.zeros(9, 2)}, "expert_ids is torch.float32"),
        ({"expert_weights": torch.ones(9, 1)}, "one weight for each expert id"),
        ({"gate_up": torch.ones(3, 7, 10)}, r"must have shape \[3, 14, 10\]"),
        ({"down": torch.ones(3, 7, 10)}, r"\[E, H, F\]"),
        ({"down": torch.ones(3, 10, 7).half()}, "must agree"),
        ({"down_lora": (torch.ones(3, 2, 7), torch.ones(3, 10, 1))}, "down_lora's B"),
    ],
)
def test_experts_refuses(change, message):
    ids, inputs = layer()
    arguments = dict(zip(["x", "expert_weights", "gate_up", "down"], inputs, strict=True))
    with pytest.raises(sw.UsageError, match=message):
        lora_experts(**{"expert_ids": ids, **arguments, **change})


@pytest.mark.parametrize(
    ("sizes", "offset", "groups", "expected"),
    [
        ([1, 0, 3], None, 3, [0, 1, 1, 4]),
        ([1, 2, 3], 1, 2, [1, 3, 6]),
        ([2, -5, 1], None, 3, [0, 2, 2, 3]),
        ([2**62, 2**62, 2**62], None, 3, [0, 7, 7, 7]),
        ([1, 2], -1, 2, [0, 0, 1]),
        ([1, 2], 9, 2, [3, 3, 3]),
    ],
)
def test_sizes_that_the_host_cannot_read_stay_in_range(sizes, offset, groups, expected):
    offset = offset if offset is None else torch.tensor(offset)
    assert clamped_bounds(torch.tensor(sizes), offset, groups, 7).tolist() == expected


def test_the_reference_needs_no_read_by_the_host(monkeypatch):
    lhs, rhs, bounds = torch.randn(7, 3), torch.randn(3, 3, 5), torch.tensor([1, 3, 3, 6])
    lhs[0] = lhs[6] = torch.nan
    cases = [(reference.gmm, (lhs, rhs, bounds)), (reference.tgmm, (lhs.T, lhs, bounds))]
    expected = [kernel(*operands, None, torch.float32) for kernel, operands in cases]
    monkeypatch.setattr(reference, "_can_read", lambda bounds: False)
    for (kernel, operands), right in zip(cases, expected, strict=True):
        torch.testing.assert_close(kernel(*operands, None, torch.float32), right)
        assert kernel(*(t.to("meta") for t in operands), None, torch.float32).shape == right.shape


def doubles(*shapes):
    return [random(shape, torch.float64) for shape in shapes]


def test_gmm_and_tgmm_differentiate_twice_in_fp64():
    def both(lhs, rhs, existing):
        out = sw.gmm(lhs, rhs, torch.tensor([1, 2, 1]), group_offset=1, existing_out=existing)
        return sw.tgmm(lhs.T, out, torch.tensor([2, 2]))

    inputs = doubles((5, 3), (2, 3, 2), (5, 2))
    assert torch.autograd.gradcheck(both, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(both, inputs, fast_mode=True)


def test_the_ops_keep_torch_librarys_rules():
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    lhs, rest = random((4, 3)), (SIZES, None, None, torch.float32, None, None)
    torch.library.opcheck(library.gmm_op, (lhs, random((2, 3, 5)), *rest), test_utils=checks)
    torch.library.opcheck(library.tgmm_op, (lhs.T, lhs, *rest, 2), test_utils=checks)
    ids, (x, weights, gate_up, down) = layer()
    ids[0] = -1
    for routing in (route(ids, 3), route(ids, 3, int(((ids >= 0) & (ids < 3)).sum()))):
        operands = (x, weights, gate_up, None, None, down, None, None, *routing)
        torch.library.opcheck(experts_op, (*operands, 1.0, "silu", None), test_utils=checks)


def everything(ids, sizes, x, weights, gate_up, down, a, b):
    x = x + sw.experts(x, ids, weights, gate_up, down)
    x = lora_experts(x, ids, weights, gate_up, down, down_lora=(a, b), activation="gelu")
    y = sw.gmm(x, gate_up[1:], sizes, transpose_rhs=True, group_offset=1)
    grad_x, _ = sw.gmm_backward(y, x, gate_up, sizes, transpose_rhs=True)
    return sw.tgmm(F.linear(grad_x, down[0].T, weights[:7, 0]).T, y, sizes)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(dynamic):
    ids, inputs = layer()
    inputs += adapters(inputs[3:], 2)
    sizes, grad = torch.tensor([2, 4, 3]), torch.randn(3, 7, 14)
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    found, expected = (
        differentiate(lambda *ts, f=f: f(ids, sizes, *ts), inputs, grad)
        for f in (compiled, everything)
    )
    torch.testing.assert_close(found, expected)


def test_meta_tensors_trace_forward_and_backward():
    with torch.device("meta"):
        ids, inputs = layer()
        inputs += adapters(inputs[3:], 2)
        sizes = torch.tensor([2, 4, 3])
        found = differentiate(lambda *ts: everything(ids, sizes, *ts), inputs, torch.ones(3, 7, 14))
    assert [t.shape for t in found[1:]] == [t.shape for t in inputs]


def test_a_tensor_subclass_sees_the_public_function():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function

    spy = RHS.as_subclass(Spy)
    arguments = {sw.gmm: 3, sw.tgmm: 3, sw.gmm_backward: 4, sw.experts: 5, dense.linear: 2}
    for function, count in {**arguments, lora_experts: 5}.items():
        assert function(*[LHS] * (count - 1), spy) is function


def test_frozen_weights_get_no_gradient_computed(monkeypatch):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.append(function.name())
            return function(*args, **(kwargs or {}))

    called, out = [], sw.gmm(random((4, 3)), RHS, SIZES).sum()
    with Record():
        out.backward()
    assert [name for name in called if "shardwise" in name] == ["shardwise::gmm"]

    monkeypatch.delattr(Steps, "tgmm")
    ids, (x, weights, gate_up, down) = layer()
    out = sw.experts(x, ids, weights, gate_up.detach(), down.detach(), backend="reference")
    assert torch.autograd.grad(out.sum(), x)[0].any()


def test_experts_save_only_the_preactivation():
    ids, inputs = layer()
    inputs += adapters(inputs[3:], 2)
    x, weights, gate_up, down, a, b = inputs
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        lora_experts(x, ids, weights, gate_up, down, down_lora=(a, b))
    fresh = [t for t in saved if t.is_floating_point() and not any(t is i for i in inputs)]
    assert [t.shape for t in fresh] == [(9 * 2, 2 * 7)]


def test_activation_names_mean_what_transformers_means():
    from transformers.activations import ACT2FN

    x, known = torch.linspace(-15, 15, 301), set()
    for name in ACT2FN.keys() - {"xielu"}:
        ours = activation_name(name)
        assert activation_name(ACT2FN[name]) == ours
        if ours is not None:
            known.add(ours)
            torch.testing.assert_close(GATES[ours](x), ACT2FN[name](x))
    assert known == GATES.keys()
