"""Grouped matmul on every back end: against fp64, and on the faults that other kernels have had."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.matmul.suite import (
    DTYPES,
    LAYOUTS,
    assert_products_match,
    differentiate,
    gmm_oracle,
    random,
    tgmm_oracle,
)

WIDTHS = st.sampled_from([5, 1, 2, 3, 8, 16, 17, 31, 32, 33, 64, 65, 100, 0])


@st.composite
def groupings(draw):
    """Sizes with empty groups among them, the total rows, and which groups are local."""
    sizes = draw(st.lists(st.sampled_from([7, 0, 1, 2, 3, 4, 5, 6, 13, 16, 35]), max_size=5))
    rows = sum(sizes) + draw(st.sampled_from([0, 3]))
    offset = draw(st.none() | st.integers(0, len(sizes)))
    local = len(sizes) if offset is None else len(sizes) - offset - draw(st.integers(0, 1))
    torch.manual_seed(rows)
    return sizes, rows, offset, max(local, 0)


def drawn_arguments(draw, sizes, offset):
    index = draw(st.sampled_from([torch.int32, torch.int64]))
    as_tensor = offset is not None and draw(st.booleans())
    return torch.tensor(sizes, dtype=index), torch.tensor(
        offset, dtype=index
    ) if as_tensor else offset


@pytest.mark.parametrize("dtype", DTYPES)
def test_gmm_and_its_gradients_match_fp64(backend, dtype):
    @settings(max_examples=backend.examples)
    @given(groupings(), WIDTHS, WIDTHS, st.booleans(), st.booleans(), st.data())
    def check(grouping, k, n, transpose, has_existing, data):
        sizes, m, offset, local = grouping
        size_tensor, given_offset = drawn_arguments(data.draw, sizes, offset)
        out_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
        shapes = [(m, k), (local, n, k) if transpose else (local, k, n)]
        inputs = [random(shape, dtype, data.draw(LAYOUTS)) for shape in shapes]
        inputs += [random((m, n), out_dtype, data.draw(LAYOUTS))] * has_existing

        def ours(lhs, rhs, existing=None):
            options = {"transpose_rhs": transpose, "group_offset": given_offset}
            out = backend.gmm(
                lhs, rhs, size_tensor, existing_out=existing, out_dtype=out_dtype, **options
            )
            assert out.dtype == out_dtype
            return out

        def oracle(lhs, rhs, existing=None):
            return gmm_oracle(lhs, rhs.mT if transpose else rhs, sizes, offset or 0, existing)

        grad = random((m, n), dtype, data.draw(LAYOUTS)).detach().to(out_dtype)
        assert_products_match(ours, oracle, inputs, grad)

    check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_tgmm_and_its_gradients_match_fp64(backend, dtype):
    @settings(max_examples=backend.examples)
    @given(groupings(), WIDTHS, WIDTHS, st.booleans(), st.data())
    def check(grouping, k, n, has_existing, data):
        sizes, m, offset, local = grouping
        size_tensor, given_offset = drawn_arguments(data.draw, sizes, offset)
        out_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
        inputs = [random(shape, dtype, data.draw(LAYOUTS)) for shape in [(k, m), (m, n)]]
        inputs += [random((local, k, n), out_dtype, data.draw(LAYOUTS))] * has_existing

        def ours(lhs, rhs, existing=None):
            options = {"group_offset": given_offset, "num_actual_groups": local}
            return backend.tgmm(
                lhs, rhs, size_tensor, existing_out=existing, out_dtype=out_dtype, **options
            )

        def oracle(lhs, rhs, existing=0):
            return tgmm_oracle(lhs, rhs, sizes, offset or 0, local) + existing

        grad = random((local, k, n), dtype, data.draw(LAYOUTS)).detach().to(out_dtype)
        assert_products_match(ours, oracle, inputs, grad)

    check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [([2, 0, 23, 1, 53], 1061, 1093), ([1100, 3], 37, 150), ([40], 3, 2200), ([150, 31], 600, 9)],
    ids=["deep and wide", "tall", "shallow", "narrow"],
)
def test_shapes_that_span_several_blocks(backend, set_threads, dtype, layout, sizes, k, n):
    if not backend.large:
        pytest.skip("too slow on this back end")
    set_threads(1 if layout == "contiguous" else 3)
    m = sum(sizes)
    assert_products_match(
        lambda lhs, rhs: backend.gmm(lhs, rhs, torch.tensor(sizes)),
        lambda lhs, rhs: gmm_oracle(lhs, rhs, sizes),
        [random((m, k), dtype, layout), random((len(sizes), k, n), dtype, layout)],
        random((m, n), dtype).detach(),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_repeat_bit_for_bit(backend, set_threads, dtype):
    sizes = torch.tensor([300, 2, 0, 19] if backend.large else [9, 2, 0, 5])
    k, n = (300, 280) if backend.large else (20, 9)
    inputs = [random((int(sizes.sum()), k), dtype), random((4, k, n), dtype)]
    grad = random((int(sizes.sum()), n), dtype).detach()
    runs = []
    # The compiled kernels promise it for any thread count; torch's matmul does not.
    for threads in (1, 2, 5) if backend.name == "cpu" else (2, 2):
        set_threads(threads)
        runs.append(differentiate(lambda *ts: backend.gmm(*ts, sizes), inputs, grad))
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_an_earlier_products_nan_does_not_linger(backend, set_threads, layout):
    set_threads(1)
    for k, value in ((128, torch.nan), (35, 1)):
        lhs, rhs = (random(s, torch.bfloat16, layout).detach() for s in [(20, k), (1, k, 40)])
        out = backend.gmm(lhs.fill_(value), rhs.fill_(value), torch.tensor([20]))
    assert out.eq(35).all()


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_no_cut_among_the_threads_changes_a_sum(backend, set_threads, dtype):
    if backend.name != "cpu":
        pytest.skip("only the compiled kernels promise it")
    for m, n, layout in itertools.product(
        [3, 7, 20, 40, 60, 96, 600], [9, 33, 70, 300], ["contiguous", "transposed"]
    ):
        lhs, rhs, runs = random((m, 1100), dtype), random((1, 1100, n), dtype, layout), []
        for threads in (1, 7):
            set_threads(threads)
            runs.append(backend.gmm(lhs, rhs, torch.tensor([m]), out_dtype=torch.float32))
        assert torch.equal(*runs), (m, n, layout)


@pytest.mark.parametrize("transpose", [False, True])
def test_gmm_backward_gives_what_autograd_does_and_writes_no_input(backend, transpose):
    sizes, options = torch.tensor([2, 7, 3]), {"transpose_rhs": transpose, "group_offset": 1}
    lhs, rhs, grad = random((13, 5)), random((2, 4, 5) if transpose else (2, 5, 4)), random((13, 4))
    before = [t.detach().clone() for t in (lhs, rhs, grad)]
    _, *expected = differentiate(lambda *ts: backend.gmm(*ts, sizes, **options), [lhs, rhs], grad)
    found = backend.gmm_backward(grad, lhs, rhs, sizes, **options)
    assert all(map(torch.equal, found, expected))
    assert found[1].is_contiguous()
    assert all(map(torch.equal, (lhs, rhs, grad), before))


def test_existing_out_is_not_written(backend):
    sizes, existing = torch.tensor([1, 2]), torch.full((2, 4, 4), 5.0)
    out = backend.gmm(torch.ones(4, 4), torch.ones(2, 4, 4), sizes, existing_out=existing[0])
    assert out[:, 0].tolist() == [4, 4, 4, 5]
    out = backend.tgmm(torch.ones(4, 4), torch.ones(4, 4), sizes, existing_out=existing)
    assert out[:, 0, 0].tolist() == [6, 7]
    assert (existing == 5).all()


def ones_case(backend, sizes, rows=4):
    lhs, rhs = torch.ones(rows, 8, requires_grad=True), torch.ones(2, 8, 8, requires_grad=True)
    out = backend.gmm(lhs, rhs, torch.tensor(sizes))
    out.sum().backward()
    return out, lhs.grad, rhs.grad


def test_rows_past_the_groups_are_zero(backend):
    out, grad_lhs, _ = ones_case(backend, [0, 3])
    assert out.tolist() == grad_lhs.tolist() == [[8] * 8] * 3 + [[0] * 8]


@pytest.mark.parametrize("sizes", [[0, 4], [4, 0], [2, 2], [0, 0]])
def test_each_weight_gradient_counts_its_own_rows(backend, sizes):
    _, _, grad_rhs = ones_case(backend, sizes)
    assert grad_rhs.tolist() == [[[size] * 8] * 8 for size in sizes]


def test_no_tokens_at_all(backend):
    out, grad_lhs, grad_rhs = ones_case(backend, [0, 0], rows=0)
    assert out.shape == grad_lhs.shape == (0, 8)
    assert torch.equal(grad_rhs, torch.zeros(2, 8, 8))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("local_rows", [1, 3, 7])
def test_nan_in_rows_of_no_local_group_reaches_nothing(backend, dtype, local_rows):
    local = slice(2, 2 + local_rows)
    lhs = torch.full((local_rows + 5, 9), torch.nan, dtype=dtype)
    lhs[local] = 1
    sizes, rhs = torch.tensor([2, local_rows, 2]), torch.ones(1, 9, 9, dtype=dtype)
    out = backend.gmm(lhs, rhs, sizes, group_offset=1)
    grad_lhs, grad_rhs = backend.gmm_backward(lhs, lhs, rhs, sizes, group_offset=1)
    assert torch.equal(out, 9 * lhs.nan_to_num(0))
    assert torch.equal(grad_lhs, out)
    assert (grad_rhs == local_rows).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("k", [3, 17, 33, 65, 129])
def test_unaligned_views_with_nan_around_them(backend, dtype, rows, k):
    lhs = random((rows, k), dtype, "padded").detach().fill_(1)
    for transpose, shape in [(False, (1, k, 5)), (True, (1, 5, k))]:
        rhs = random(shape, dtype, "padded").detach().fill_(1)
        assert (backend.gmm(lhs, rhs, torch.tensor([rows]), transpose_rhs=transpose) == k).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 7])
def test_infinity_stays_infinite(backend, dtype, rows):
    """Padding that multiplied it by zero would make it NaN."""
    lhs, rhs = torch.ones(rows, 5, dtype=dtype), torch.ones(1, 5, 5, dtype=dtype)
    lhs[-1, -1] = rhs[0, -1, -1] = torch.inf
    sizes = torch.tensor([rows])
    for transpose in (False, True):
        assert torch.equal(
            backend.gmm(lhs, rhs, sizes, transpose_rhs=transpose).double(),
            (lhs.double()[:, :, None] * rhs.double()).sum(1),
        )
    assert not backend.tgmm(lhs.T, lhs, sizes).isnan().any()


def test_a_tile_does_not_span_two_groups(backend):
    rhs = torch.tensor([1.0, 2.0]).view(2, 1, 1)
    assert backend.gmm(torch.ones(2, 1), rhs, torch.tensor([1, 1])).tolist() == [[1], [2]]


def test_offsets_do_not_wrap_at_two_to_the_31(backend):
    # Not torch.empty, which here fills its memory: only three pages of this are ever touched.
    storage = torch.UntypedStorage(2 * (2**31 + 1), device=backend.device)
    rhs = torch.empty(0, dtype=torch.float16).set_(storage, 0, (3, 1, 1), (2**30, 1, 1))
    rhs.copy_(torch.tensor([1, 2, 3]).view(3, 1, 1))
    one = torch.ones(1, 1, dtype=torch.float16)
    assert backend.gmm(one, rhs, torch.tensor([0, 0, 1])).item() == 3
    assert backend.gmm(rhs[:, 0], one[None], torch.tensor([3])).tolist() == [[1], [2], [3]]


def test_autocast_acts_as_on_linear(backend):
    lhs, rhs = torch.ones(4, 8, requires_grad=True), torch.ones(2, 8, 8, dtype=torch.bfloat16)
    with torch.autocast(backend.device, torch.bfloat16):
        out = backend.gmm(lhs, rhs, torch.tensor([2, 2]))
        transposed = backend.tgmm(lhs.T, lhs, torch.tensor([2, 2]))
    assert out.dtype == transposed.dtype == torch.bfloat16
    assert (out == 8).all()
    assert torch.equal(torch.autograd.grad(out.sum(), lhs)[0], torch.full((4, 8), 8.0))


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float64])
def test_a_wide_output_is_not_rounded_on_the_way(backend, out_dtype):
    lhs = torch.tensor([[256, 1]], dtype=torch.bfloat16)
    with torch.autocast(backend.device, torch.bfloat16):
        out = backend.gmm(lhs, torch.ones(1, 2, 1), torch.tensor([1]), out_dtype=out_dtype)
    assert (out.dtype, out.item()) == (out_dtype, 257)


def test_an_fp64_existing_out_keeps_every_bit(backend):
    fine, sizes, ones = 1 + 2.0**-40, torch.tensor([1, 2]), torch.ones(4, 1)
    options = {"group_offset": 1, "out_dtype": torch.float64}
    rows = torch.full((4, 1), fine, dtype=torch.float64)
    out = backend.gmm(ones, torch.full((1, 1, 1), 3.0), sizes, existing_out=rows, **options)
    assert out.flatten().tolist() == [fine, 3, 3, fine]
    out = backend.tgmm(ones.T, ones, sizes, existing_out=rows[:2, None], **options)
    assert out.flatten().tolist() == [2 + fine, fine]


def test_tgmm_computes_as_many_groups_as_there_are_sizes_by_default(backend):
    out = backend.tgmm(torch.ones(1, 6), torch.ones(6, 1), torch.tensor([1, 2, 3]), group_offset=1)
    assert out.flatten().tolist() == [2, 3, 0]
