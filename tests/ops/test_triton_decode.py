"""The Triton kernels' decoding, against torch's, and the shapes that give it other code."""

from dataclasses import replace

import pytest
import torch

import shardwise as sw
from shardwise.ops.quantized import ENCODINGS
from shardwise.ops.quantized.encodings import EXPONENT, SCALE_DTYPES
from tests.gpu.device import DEVICE, without_decoding_trials
from tests.ops.matmul.suite import DTYPES, Backend, assert_layers_match, experts_oracle, layer
from tests.ops.matmul.test_quantized import any_codes, check_gmm

pytest.importorskip("triton")

import triton
import triton.language as tl

from shardwise.ops.triton import cards, decode

TRITON = Backend("triton", DEVICE)
ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(512)


@pytest.fixture(autouse=True)
def seeded_on_the_device(monkeypatch):
    without_decoding_trials(monkeypatch)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


@triton.jit
def decode_kernel(codes, codes_row, scales, scales_row, out, FORMAT: tl.constexpr):
    row, table = tl.arange(0, ROWS), decode.value_table(FORMAT)
    starts = codes + row * codes_row, scales + row * scales_row
    tile = decode.load_tile(
        *starts, row < ROWS, 0, COLUMNS, table, COLUMNS, 1, FORMAT.dtype, FORMAT
    )
    tl.store(out + row[:, None] * COLUMNS + tl.arange(0, COLUMNS), tile)


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES, ids=str)
@pytest.mark.parametrize("name", ENCODINGS)
def test_every_code_with_extreme_scales_has_the_bits_that_torch_gives(name, scale_dtype):
    weight = any_codes(name, (ROWS.value, COLUMNS.value), torch.float32, None, scale_dtype)
    weight.codes.flatten(1)[:, :256] = torch.arange(256)
    if scale_dtype == EXPONENT:
        extremes = [0, 1, 103, 143, 254, 255]
    else:
        kind = torch.finfo(scale_dtype)
        extremes = [0, -1.3, kind.tiny / 4, kind.tiny, kind.max, torch.inf, torch.nan]
    weight.scales[: len(extremes)] = torch.tensor(extremes)[:, None]
    for each in map(weight.to, DTYPES):
        expected = each.dequantize()
        found = torch.empty_like(expected)
        cards.bind(decode_kernel, 1, found.device)(
            *(each.codes, each.codes.stride(0), each.scales, each.scales.stride(0), found),
            FORMAT=decode.format_of(each, COLUMNS.value, 1),
        )
        assert torch.equal(found.isnan(), expected.isnan())
        found, expected = (x.masked_fill(x.isnan(), 0).view(torch.uint8) for x in (found, expected))
        assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_views_of_codes_and_scales(name):
    """Narrow scales that start inside a word, some of a row's blocks, and every other block."""
    whole = any_codes(name, (1, 3, 160), torch.float16)
    for blocks in (slice(1, 3), slice(0, 4, 2)):
        parts = {"codes": whole.codes[:, :, blocks], "scales": whole.scales[:, :, blocks]}
        check_gmm(TRITON, replace(whole, **parts, columns=64), [2], torch.float16)


def check_experts(name, hidden, width, is_transposed, tokens=5):
    ids, (x, weights, *plain) = layer(tokens, 1, 1, hidden, width, torch.float16)
    held = [sw.quantize(w.mT, name).mT if is_transposed else sw.quantize(w, name) for w in plain]
    for weight in held if name == "fp8" else ():
        weight.codes.flatten(2)[..., weight.columns :] = 0x7F
    ids, exact = ids.zero_(), [weight.dequantize().double() for weight in held]
    assert_layers_match(
        lambda x, weights: TRITON.experts(x, ids, weights, *held),
        lambda x, weights: experts_oracle(x, ids, weights, *exact),
        [x, weights],
        torch.randn_like(x),
    )


def test_nan_in_the_padding_does_not_reach_the_routing_weights_gradient():
    check_experts("fp8", 20, 20, is_transposed=False)


@pytest.mark.parametrize(("name", "width"), [("nf4", 37), ("mxfp4", 48), ("fp8", 6)])
def test_the_ups_may_start_inside_a_block_or_a_byte(name, width):
    check_experts(name, 16, width, is_transposed=True)


@pytest.mark.parametrize("card", ["HOPPER", pytest.param("A100", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("mxfp4", torch.float16), pytest.param("nf4", torch.float32, marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_gmm_across_the_edges_of_real_tiles(monkeypatch, card, name, dtype):
    ones = torch.ones(1, 1, dtype=dtype)
    TRITON.gmm(ones, ones[None], torch.tensor([1]))  # first use, with small tiles
    if DEVICE == "cpu":
        monkeypatch.setattr(cards, "describe", lambda _: (getattr(cards, card), 1))
    check_gmm(TRITON, any_codes(name, (2, 144, 144), dtype), [129, 3], dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("card", ["HOPPER", "A100"])
@pytest.mark.parametrize("name", ENCODINGS)
def test_experts_across_the_edges_of_real_tiles(monkeypatch, name, card, is_transposed):
    check_experts(name, 1, 1, False)  # first use, with small tiles
    if DEVICE == "cpu":
        monkeypatch.setattr(cards, "describe", lambda _: (getattr(cards, card), 1))
    check_experts(name, 80, 144, is_transposed, tokens=130)


@pytest.mark.exhaustive
@pytest.mark.parametrize("block", [32, 64, 128, 256, 1024])
@pytest.mark.parametrize("name", ENCODINGS)
def test_every_block_with_every_dtype_of_scale(name, block):
    for scale_dtype in SCALE_DTYPES:
        weight = any_codes(name, (2, 35, block + 35), torch.bfloat16, block, scale_dtype)
        check_gmm(TRITON, weight, [1, 3], torch.float32)
