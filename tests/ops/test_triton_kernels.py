"""What the shared suites' small and mostly unaligned inputs do not reach."""

import pytest
import torch

from tests.gpu.device import DEVICE
from tests.ops.matmul.suite import (
    Backend,
    assert_layers_match,
    assert_products_match,
    experts_oracle,
    gmm_oracle,
    random,
)

pytest.importorskip("triton")

from shardwise.ops.gmm import triton as gmm_kernels
from shardwise.ops.triton import cards

TRITON = Backend("triton", DEVICE)


@pytest.fixture(autouse=True)
def seeded_on_the_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


@pytest.fixture(params=["HOPPER", "A100"])
def card(request, monkeypatch):
    """A real card's tiles, so far as the interpreter can stand in for it."""
    if DEVICE == "cpu":
        TRITON.experts(*layer(1, 1, 1, torch.zeros(1, 1).long()))  # first use, with small tiles
        TRITON.gmm(*(torch.ones(1, 1, *n).half() for n in ([], [1])), torch.tensor([1]))
        monkeypatch.setattr(cards, "describe", lambda _: (getattr(cards, request.param), 1))


def layer(experts, hidden, width, ids):
    shapes = [(experts, 2 * width, hidden), (experts, hidden, width)]
    matrices = [random(shape, torch.float16, scale=shape[2] ** -0.5) for shape in shapes]
    return random((len(ids), hidden), torch.float16), ids, random(ids.shape), *matrices


def padded(shape):
    """An aligned view, with NaN on every side."""
    *batch, rows, columns = shape
    around = torch.full((*batch, rows + 2, columns + 32), torch.nan, dtype=torch.float16)
    return around[..., 1:-1, 16:-16].normal_().requires_grad_()


@pytest.mark.parametrize("transpose", [False, True])
def test_gmm_across_the_edges_of_real_tiles(card, transpose):
    sizes, k, n = [3, 129, 0, 7], 80, 272
    lhs, rhs = padded((sum(sizes) + 2, k)), padded((3, n, k) if transpose else (3, k, n))
    options = {"transpose_rhs": transpose, "group_offset": 1}
    assert_products_match(
        lambda lhs, rhs: TRITON.gmm(lhs, rhs, torch.tensor(sizes), **options),
        lambda lhs, rhs: gmm_oracle(lhs, rhs.mT if transpose else rhs, sizes, offset=1),
        [lhs, rhs],
        padded((len(lhs), n)).detach(),
    )


@pytest.mark.parametrize("transpose", [False, True])
def test_experts_across_the_edges_of_real_tiles(card, transpose):
    ids = torch.stack([torch.zeros(130).long(), torch.randint(1, 9, (130,))], 1)
    x, ids, weights, *matrices = layer(2, 80, 144, ids)
    matrices = [matrix.mT.contiguous().mT if transpose else matrix for matrix in matrices]
    assert_layers_match(
        lambda x, *rest: TRITON.experts(x, ids, *rest),
        lambda x, *rest: experts_oracle(x, ids, *rest),
        [x, weights, *matrices],
        torch.randn_like(x),
    )


def test_nan_in_other_rows_stays_there_though_aligned_loads_read_past_a_group():
    lhs, rhs = torch.ones(6, 16).half(), torch.ones(2, 16, 16).half()
    lhs[2:] = torch.nan
    sizes = torch.tensor([2, 2])
    out = TRITON.gmm(lhs, rhs, sizes)
    assert (out[:2] == 16).all() and out[2:4].isnan().all() and (out[4:] == 0).all()
    assert (TRITON.tgmm(lhs.T, lhs, sizes)[0] == 2).all()


def test_an_fp64_existing_out_keeps_its_precision():
    ones, existing = torch.ones(2, 2), torch.full((1, 2, 2), 1e-12, dtype=torch.float64)
    bounds = torch.tensor([0, 1])
    assert (gmm_kernels.tgmm(ones, ones, bounds, existing, torch.float64) == 1 + 1e-12).all()
    out = gmm_kernels.gmm(ones, ones[None], bounds, existing[0], torch.float64)
    assert out[:, 0].tolist() == [2, 1e-12]


@pytest.mark.parametrize(
    ("name", "on", "off"), [("allow_tf32", True, False), ("fp32_precision", "tf32", "ieee")]
)
def test_both_ways_of_allowing_tf32_are_seen(name, on, off):
    setattr(torch.backends.cuda.matmul, name, on)
    allowed = cards.precision(torch.float32)
    setattr(torch.backends.cuda.matmul, name, off)
    assert (allowed, cards.precision(torch.float32)) == ("tf32", "ieee")
