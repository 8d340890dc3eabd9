"""Products with quantized weights on every back end, against fp64 on the decoded weights."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise as sw
from shardwise.ops.quantized import ENCODINGS
from shardwise.ops.quantized.encodings import EXPONENT, SCALE_DTYPES
from tests.gpu.device import without_decoding_trials
from tests.ops.matmul.suite import (
    DTYPES,
    LAYOUTS,
    adapters,
    assert_layers_match,
    differentiate,
    experts_oracle,
    gmm_oracle,
    layer,
    random,
)

NAMES = list(ENCODINGS)
WIDTHS = st.sampled_from([131, 1, 2, 15, 17, 32, 33, 64, 100, 256, 0])


@pytest.fixture(autouse=True)
def the_kernels_decode(backend, monkeypatch):
    if backend.name == "triton":
        without_decoding_trials(monkeypatch)


def any_codes(name, shape, dtype, block=None, scale_dtype=None):
    """Every code occurs, and the padding is as random as the rest."""
    usual = ENCODINGS[name]
    encoding = replace(
        usual, block=block or usual.block, scale_dtype=scale_dtype or usual.scale_dtype
    )
    blocks = (*shape[:-1], encoding.blocks(shape[-1]))
    codes = torch.randint(256, (*blocks, encoding.block_bytes), dtype=torch.uint8)
    if name == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    scales = (0.1 + torch.rand(blocks)) / abs(encoding.reach)
    scales = scales.log2() + 127 if encoding.scale_dtype == EXPONENT else scales
    return sw.QuantizedWeight(codes, scales.to(encoding.scale_dtype), encoding, shape[-1], dtype)


def check_gmm(backend, weight, sizes, dtype, transpose=True, offset=None, layout="contiguous"):
    """The product and the input's gradient are fp32 sums of exact products, rounded once."""
    exact = (weight.mT if transpose else weight).dequantize().to(dtype).double()
    rows, options = sum(sizes) + 2, {"transpose_rhs": transpose, "group_offset": offset}
    lhs, grad = (random((rows, size), dtype, layout) for size in exact.shape[1:])
    found = differentiate(
        lambda x: backend.gmm(x, weight, torch.tensor(sizes), **options), [lhs], grad.detach()
    )
    kind = torch.finfo(dtype)
    for ours, x, matrices in zip(found, (lhs, grad), (exact, exact.mT), strict=True):
        right = gmm_oracle(x.detach().double(), matrices, sizes, offset or 0)
        magnitude = gmm_oracle(x.detach().double().abs(), matrices.abs(), sizes, offset or 0)
        assert (ours.shape, ours.dtype) == (right.shape, dtype)
        allowed = kind.eps / 2 * (right.abs() + kind.tiny) + 1e-6 * magnitude
        assert ((ours - right).abs() <= allowed).all()


@pytest.mark.parametrize("name", NAMES)
def test_gmm_and_its_gradient_are_those_of_the_decoded_weights(backend, name):
    @settings(max_examples=backend.examples // 2)
    @given(
        st.lists(st.sampled_from([7, 0, 1, 4, 16, 35]), min_size=2, max_size=3),
        st.tuples(WIDTHS, WIDTHS),
        st.sampled_from([*zip(DTYPES, DTYPES, strict=True), *itertools.permutations(DTYPES[:2])]),
        st.tuples(st.sampled_from([None, 32, 256]), st.sampled_from([None, *SCALE_DTYPES])),
        st.tuples(st.booleans(), st.sampled_from([None, 1]), LAYOUTS),
    )
    def check(sizes, shape, dtypes, form, call):
        torch.manual_seed(sum(sizes))
        weight = any_codes(name, (len(sizes), *shape), dtypes[0], *form)
        check_gmm(backend, weight[call[1] :], sizes, dtypes[1], *call)

    check()


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", NAMES)
def test_a_product_with_the_identity_is_the_decoded_weight_bit_for_bit(backend, name, dtype):
    is_interpreted = backend.name == "triton" and not backend.large
    weight = any_codes(name, (1, 35 if is_interpreted else 130, 130), dtype)
    for transpose, size in zip((False, True), weight.shape[1:], strict=True):
        eye = torch.eye(size, dtype=dtype)
        found = backend.gmm(eye, weight, torch.tensor([size]), transpose_rhs=transpose)
        assert torch.equal(found, (weight.mT if transpose else weight).dequantize()[0])


@pytest.mark.parametrize(("name", "dtype"), [("mxfp4", torch.bfloat16), ("fp8", torch.float32)])
def test_weights_that_span_cache_blocks_and_threads(backend, set_threads, name, dtype):
    if not backend.large:
        pytest.skip("too slow on this back end")
    set_threads(3)
    check_gmm(backend, any_codes(name, (2, 1101, 2203), dtype), [3, 61], dtype)


def test_a_code_for_nan_reaches_only_its_own_column(backend):
    weight = any_codes("fp8", (1, 5, 40), torch.float32)
    weight.codes[0, 1, 0, 3], weight.codes[0, 3, 0, 39], weight.codes[0, :, 0, 40] = (
        0x7F,
        0xFF,
        0x7F,
    )
    out = backend.gmm(torch.ones(2, 40), weight, torch.tensor([2]), transpose_rhs=True)
    assert out.isnan().tolist() == [[False, True, False, True, False]] * 2


@pytest.mark.parametrize(
    ("names", "dtype", "rank"),
    [
        (("nf4", "nf4"), torch.bfloat16, 3),
        (("mxfp4", "fp8"), torch.float32, 0),
        ((None, "int4"), torch.float32, 16),
        (("fp8", None), torch.float16, 0),
    ],
    ids=str,
)
def test_experts_and_their_gradients_are_those_of_the_decoded_weights(backend, names, dtype, rank):
    ids, (x, weights, *plain) = layer(21, 2, 3, 131, 37, dtype)
    held = [
        sw.quantize(w, name) if name else w.detach() for w, name in zip(plain, names, strict=True)
    ]
    exact = [(w.dequantize() if name else w).double() for w, name in zip(held, names, strict=True)]

    def ours(x, weights, *factors):
        lora = {"gate_up_lora": factors[:2], "down_lora": factors[2:]} if factors else {}
        return backend.lora_experts(x, ids, weights, *held, scale=0.7, **lora)

    def oracle(x, weights, *factors):
        updates = [0.7 * b @ a for a, b in zip(factors[::2], factors[1::2], strict=True)] or [0, 0]
        return experts_oracle(x, ids, weights, exact[0] + updates[0], exact[1] + updates[1])

    inputs = [x, weights, *(adapters(plain, rank) if rank else ())]
    assert_layers_match(ours, oracle, inputs, random(x.shape, dtype).detach())
