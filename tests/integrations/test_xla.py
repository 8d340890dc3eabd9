"""`shardwise.xla` on the cases of pytorch/xla's test_gmm.py, and on what its callers rely on.

Its cases for `_make_group_metadata` are in tests/ops/pallas/test_schedule.py.
"""

import inspect
import itertools

import pytest
import torch

import shardwise as sw
from shardwise import xla
from shardwise.ops import backends
from shardwise.ops.pallas import tiles
from tests.ops.matmul.suite import assert_products_match, gmm_oracle, random, tgmm_oracle

# m, k, n and groups.
SHAPES = [(128, 128, 128, 1), (256, 128, 128, 1), (128, 256, 128, 8), (512, 128, 256, 2)]
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def on_pallas(monkeypatch):
    monkeypatch.setitem(backends._FASTEST_BY_DEVICE, "cpu", "pallas")


def cases(test):
    """Each shape and dtype on the CPU's kernels and on Pallas's, of which CI takes one."""
    rows = [
        pytest.param(shape, dtype, backend, marks=() if is_sample else pytest.mark.exhaustive)
        for shape, dtype, backend in itertools.product(SHAPES, DTYPES, ["cpu", "pallas"])
        for is_sample in [backend == "cpu" or (shape, dtype) == (SHAPES[2], torch.bfloat16)]
    ]
    return pytest.mark.parametrize(("shape", "dtype", "backend"), rows, indirect=["backend"])(test)


@pytest.fixture
def backend(request):
    if request.param == "pallas":
        request.getfixturevalue("on_pallas")


def problem(shape, dtype):
    """Operands in 0..1, and sizes that fill the rows, from cuts that may coincide."""
    m, k, n, groups = shape
    cuts = [0, *sorted(torch.randint(m, (groups - 1,)).tolist()), m]
    lhs, rhs = (torch.rand(s).to(dtype).requires_grad_() for s in [(m, k), (groups, k, n)])
    return lhs, rhs, torch.tensor(cuts, dtype=torch.int32).diff()


def assert_is(found, exact, dtype):
    assert found.dtype == dtype
    rtol = 1e-5 if dtype == torch.float32 else 2**-8
    torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=1e-8)


@cases
def test_gmm_and_tgmm(shape, dtype, backend):
    lhs, rhs, sizes = problem(shape, dtype)
    out = xla.gmm(lhs, rhs, sizes)
    assert_is(out, gmm_oracle(lhs.double(), rhs.double(), sizes.tolist()), dtype)
    exact = tgmm_oracle(lhs.T.double(), out.double(), sizes.tolist(), 0, len(sizes))
    assert_is(xla.tgmm(lhs.T, out, sizes), exact, dtype)


@cases
def test_gradients_by_gmm_backward_and_by_the_function(shape, dtype, backend):
    lhs, rhs, sizes = problem(shape, dtype)
    wide = [t.detach().double().requires_grad_() for t in (lhs, rhs)]
    gmm_oracle(*wide, sizes.tolist()).sum().backward()
    out = xla.GMM.apply(lhs, rhs, sizes)
    out.sum().backward()
    by_hand = xla.gmm_backward(torch.ones_like(out), lhs, rhs, sizes)
    for found, exact in zip([lhs.grad, rhs.grad, *by_hand], wide * 2, strict=True):
        assert_is(found, exact.grad, dtype)


def test_it_compiles_to_one_graph():
    lhs, rhs, sizes = problem(SHAPES[2], torch.float32)

    def tiled(lhs, rhs):
        return xla.gmm(lhs, rhs, sizes, [128, 128, 128]) + xla.GMM.apply(lhs, rhs, sizes)

    assert_products_match(
        torch.compile(tiled, fullgraph=True, backend="aot_eager"),
        lambda lhs, rhs: 2 * gmm_oracle(lhs, rhs, sizes.tolist()),
        [lhs, rhs],
        torch.randn(128, 128),
    )


@pytest.mark.parametrize(("tiling", "given"), [((), None), ([[8, 128, 256]], (8, 128, 256))])
def test_a_tiling_reaches_all_three_products(on_pallas, monkeypatch, tiling, given):
    asked, choose = [], tiles.choose
    monkeypatch.setattr(tiles, "choose", lambda *a: asked.append(a[2]) or choose(*a))
    lhs, rhs, sizes = problem((29, 131, 3, 2), torch.float32)
    assert_products_match(
        lambda lhs, rhs: xla.GMM.apply(lhs, rhs, sizes, *tiling),
        lambda lhs, rhs: gmm_oracle(lhs, rhs, sizes.tolist()),
        [lhs, rhs],
        torch.randn(29, 3),
    )
    assert asked == [given] * 3


@pytest.mark.parametrize("offset", [None, torch.tensor(1, dtype=torch.int32)])
def test_some_of_the_groups_by_position(offset):
    sizes, first = torch.tensor([2, 3, 4], dtype=torch.int32), int(offset or 0)
    lhs, rhs, grad = random((9, 5)), random((2, 4, 5)), torch.randn(9, 4)
    out = xla.gmm(lhs, rhs, sizes, None, offset, True)
    torch.testing.assert_close(out, gmm_oracle(lhs, rhs.mT, [2, 3, 4], first))
    out = xla.tgmm(lhs.T, grad, sizes, (128, 128, 128), offset, 2)
    torch.testing.assert_close(out, tgmm_oracle(lhs.T, grad, [2, 3, 4], first, 2))


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("dtypes", list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_the_result_has_the_dtype_of_lhs_whatever_autocast_says(dtypes, is_autocast):
    lhs, rhs, sizes = problem((9, 5, 4, 2), torch.float32)
    lhs, rhs = lhs.to(dtypes[0]), rhs.to(dtypes[1])
    with torch.autocast("cpu", torch.float16, enabled=is_autocast):
        out = xla.gmm(lhs, rhs, sizes)
        assert xla.tgmm(lhs.T, out.to(rhs.dtype), sizes).dtype == lhs.dtype
    assert_is(out, gmm_oracle(lhs.double(), rhs.double(), sizes.tolist()), lhs.dtype)


def test_the_arguments_and_defaults_are_those_of_torch_xla_2_9():
    operands, tiling = (
        dict.fromkeys(["lhs", "rhs", "group_sizes"], inspect.Parameter.empty),
        (512,) * 3,
    )
    for function, expected in {
        xla.gmm: {**operands, "tiling": None, "group_offset": None, "transpose_rhs": False},
        xla.tgmm: {**operands, "tiling": tiling, "group_offset": None, "num_actual_groups": None},
        xla.gmm_backward: {"grad": inspect.Parameter.empty, **operands, "tiling": tiling},
        xla.GMM.forward: {"ctx": inspect.Parameter.empty, **operands, "tiling": tiling},
    }.items():
        found = inspect.signature(function).parameters.values()
        assert [(each.name, each.default) for each in found] == list(expected.items())


@pytest.mark.parametrize(("low", "high"), [(1, 4), (2, 3), (0, 5)])
@pytest.mark.parametrize("values", [[1, 4, 4, 1, 2, 3], []])
def test_the_histogram_is_histcs(values, low, high):
    counts = xla._histogram(torch.tensor(values, dtype=torch.int32), min=low, max=high)
    expected = torch.histc(torch.tensor(values, dtype=torch.float32), high - low + 1, low, high)
    torch.testing.assert_close(counts, expected.int())


def test_mistakes_raise_their_exceptions():
    with pytest.raises(AssertionError, match=r"input must be of torch\.int32 dtype"):
        xla._histogram(torch.ones(2), 4, 5)
    with pytest.raises(AssertionError, match="min must be less than or equal to max"):
        xla._histogram(torch.ones(2, dtype=torch.int32), 4, 3)
    lhs, rhs, sizes = problem((9, 5, 4, 2), torch.float32)
    for arguments in [(lhs[0], rhs, sizes), (lhs, rhs, sizes.float()), (lhs, rhs, sizes, (8, 8))]:
        with pytest.raises(ValueError) as raised:
            xla.gmm(*arguments)
        assert raised.type is sw.UsageError
