"""What every back end shares: errors, tracing, autocast and what is kept for backward."""

import re

import pytest
import torch
from torch._subclasses import FakeTensorMode

import shardwise as sw
from shardwise.ops.softmax.op import softmax_op
from tests.ops.softmax.suite import differentiate

X = torch.zeros(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.long()}, "x has dtype torch.int64"),
        ({"x": X.tolist()}, "x is a list"),
        ({"x": torch.tensor(1.0)}, "x has no dimensions"),
        ({"mask": torch.zeros(2, 5).bool()}, "shape [2, 5] cannot broadcast"),
        ({"mask": X[None]}, "shape [1, 2, 3, 4, 5] cannot broadcast"),
        ({"x": X[:1], "mask": X}, "cannot broadcast to x of shape [1, 3, 4, 5]"),
        ({"mask": X.long()}, "mask has dtype torch.int64"),
        ({"mask": 0.5}, "mask is a float"),
        ({"mask": X.to("meta")}, "mask has meta"),
        ({"backend": "cuda"}, "backend='cuda' is unknown"),
        ({"x": X.double(), "backend": "cpu"}, "backend='cpu' cannot run"),
        ({"scale": torch.tensor(1.0)}, "must be a Python number"),
        ({"scale": None}, "scale=None"),
        *(
            ({"window": window}, f"window={window!r} must be a pair")
            for window in (3, (3,), (1, 2, 3), (-2, 0), (1.5, 0), (None, 0), (True, 0), "12")
        ),
        ({"sink": torch.zeros(2)}, "sink of shape [2] does not fit"),
        ({"x": X[0, 0], "sink": torch.zeros(1)}, "does not fit x of shape [4, 5]"),
        ({"sink": torch.zeros(3).long()}, "sink has dtype torch.int64"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, message):
    with pytest.raises(sw.UsageError, match=re.escape(message)):
        sw.scaled_softmax(**{"x": X, **arguments})


def test_first_and_second_derivatives_match_finite_differences():
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 4, 3), (4, 3), (2,))
    ]

    def function(x, mask, sink):
        return sw.scaled_softmax(x, mask, 0.7, causal=True, sink=sink)

    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("with_sink", [False, True])
def test_backward_keeps_the_output_and_one_number_a_row(with_sink):
    x, mask = X.bfloat16().requires_grad_(), torch.zeros(4, 5, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = sw.scaled_softmax(x, mask, sink=torch.zeros(3) if with_sink else None)
    assert saved[0].data_ptr() == out.data_ptr()
    assert [(t.shape, t.dtype) for t in saved[1:]] == [(X.shape[:-1], torch.float32)] * with_sink


@pytest.mark.parametrize("shape", [(5,), (2, 3, 4, 5)])
def test_the_result_is_an_ordinary_tensor(backend, shape):
    x = torch.zeros(shape, device=backend.device, requires_grad=True)
    out = sw.scaled_softmax(x, backend=backend.name)
    assert out.is_contiguous()
    assert out._base is None
    assert torch.equal(out.mul_(5).cpu(), torch.ones(shape))


def test_the_op_is_registered_properly(backend):
    x, mask, sink = (
        torch.randn(shape, device=backend.device, requires_grad=True)
        for shape in ((2, 5, 4), (5,), (2,))
    )
    torch.library.opcheck(
        softmax_op, (x.detach().mT.requires_grad_(), mask, sink, 0.5, 2, 0, backend.name)
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_to_one_graph(dynamic):
    torch.manual_seed(0)
    torch.compiler.reset()
    compiled = torch.compile(
        sw.scaled_softmax, fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    for sk in (5, 9):
        x, grad = torch.randn(2, 2, 3, 4, sk)
        case = {"mask": torch.rand(sk) < 0.3, "scale": 2 / sk, "sink": torch.randn(3)}
        got, want = (
            differentiate(function, grad, x, **case, causal=True, window=(sk - 2, -1))
            for function in (compiled, sw.scaled_softmax)
        )
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_meta_tensors_go_forward_and_backward():
    x, sink = X.to("meta", torch.bfloat16), torch.zeros(3, device="meta")
    got = differentiate(sw.scaled_softmax, x, x, causal=True, sink=sink)
    torch.testing.assert_close(got, {"out": x, "x": x, "sink": sink})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_autocast_gives_the_dtype_of_torch_softmax(device, dtype):
    with FakeTensorMode():
        x = torch.zeros(3, dtype=dtype, device=device)
        # The context manager would turn itself off on a machine with no GPU.
        torch.set_autocast_enabled(device, True)
        try:
            assert sw.scaled_softmax(x).dtype == torch.softmax(x, -1).dtype
        finally:
            torch.set_autocast_enabled(device, False)


@pytest.mark.parametrize("operand", ["x", "mask", "sink"])
def test_a_tensor_subclass_sees_the_public_function(operand):
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function

    arguments = {"x": X, operand: X.as_subclass(Spy)}
    assert sw.scaled_softmax(**arguments) is sw.scaled_softmax
