"""`quantize`, against each format's own library and by what any encoder must do."""

import zlib
from dataclasses import replace

import pytest
import torch

import shardwise as sw
from shardwise.ops.gmm import library
from shardwise.ops.quantized import ENCODINGS
from shardwise.ops.quantized.encodings import decode, scale_values
from shardwise.ops.quantized.weight import flattened

NAMES = list(ENCODINGS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights(*shape, dtype=torch.float32):
    """Rows of very different sizes, and one of zeros."""
    weight = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(3).exp()
    weight[..., 0, :] = 0
    return weight.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_is_what_bitsandbytes_makes(dtype):
    from bitsandbytes import functional as bnb

    weight = weights(37, 192, dtype=dtype)
    values = torch.tensor(ENCODINGS["nf4"].values)
    weight[1, :64] = torch.cat([(values[1:] + values[:-1]) / 2, torch.ones(49)])  # Every tie.
    expected = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4"))
    assert torch.equal(sw.quantize(weight, "nf4").dequantize(), expected)


def test_mxfp4_is_what_transformers_decodes():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight = sw.quantize(weights(2, 37, 96, dtype=torch.bfloat16), "mxfp4")
    expected = convert_moe_packed_tensors(weight.codes, weight.scales)
    assert torch.equal(weight.mT.dequantize(), expected)


@pytest.mark.parametrize("name", NAMES)
def test_each_element_gets_the_nearest_code(name):
    weight, encoding = weights(3, 19, 256), ENCODINGS[name]
    quantized = sw.quantize(weight, name)
    every_byte = torch.arange(256, dtype=torch.uint8)[None]
    values = decode(encoding, every_byte, torch.ones(1)).nan_to_num().unique().double()
    scales = scale_values(quantized.scales).repeat_interleave(encoding.block, -1).double()
    least = (weight[..., None] - scales[..., None] * values).abs().amin(-1)
    assert ((quantized.dequantize() - weight).abs() <= least + 1e-6 * weight.abs()).all()
    # The scale fits the block: a larger or smaller one would pass the test above too.
    share = weight.abs().unflatten(-1, (-1, encoding.block)).amax(-1)[:, 1:] / abs(encoding.reach)
    share = share / scale_values(quantized.scales)[:, 1:].abs()
    assert (0.5 if name == "mxfp4" else 0.99) < share.min() <= share.max() < 1.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_decoded_weights_encode_to_themselves(name, dtype):
    once = sw.quantize(weights(200, 300, dtype=dtype), name).dequantize(torch.float32)
    torch.testing.assert_close(sw.quantize(once, name).dequantize(), once, rtol=1e-6, atol=0)


def test_a_tie_goes_to_the_even_code():
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    expected = torch.tensor([6.0, 0, 1, 1, 2, 2, 4, 4])
    found = sw.quantize(torch.stack([ties, -ties]), "mxfp4").dequantize()
    assert torch.equal(found, torch.stack([expected, -expected]))


@pytest.mark.parametrize(
    ("name", "checksum"),
    [("nf4", 1643308738), ("mxfp4", 3071589912), ("int4", 640038484), ("fp8", 481048945)],
)
def test_the_codes_are_those_that_stored_runs_were_trained_on(name, checksum):
    weight = ((torch.arange(64 * 300) * 7919 % 2003 - 1001) / 4096).view(64, 300).bfloat16()
    weight = weight * torch.arange(1, 65)[:, None]
    assert zlib.crc32(sw.quantize(weight, name).dequantize(torch.float32).numpy()) == checksum


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_has_a_tensors_outline_and_rows_do_not_depend_on_others(name):
    weight = weights(3, 5, 131, dtype=torch.bfloat16).requires_grad_()
    quantized = sw.quantize(weight, name)
    assert (quantized.shape, quantized.dtype, len(quantized)) == (weight.shape, weight.dtype, 3)
    assert not quantized.dequantize().requires_grad
    assert torch.equal(quantized.mT[1].dequantize(), quantized.dequantize()[1].T)
    part = sw.quantize(weight.mT.contiguous().mT[1, 2:4], name)
    assert torch.equal(part.dequantize(), quantized.dequantize()[1, 2:4])
    for shape in ((0, 5, 64), (2, 0, 64), (2, 5, 0)):
        assert sw.quantize(torch.zeros(shape), name).dequantize().shape == shape
    bits = {"nf4": 4.5, "mxfp4": 4.25, "int4": 4.5, "fp8": 8.25}[name]
    assert sw.quantize(torch.empty(64, 256, device="meta"), name).nbytes == 64 * 256 * bits / 8


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_very_small_and_very_large_weights_keep_their_precision(name, size):
    weight = torch.randn(8, 128).double()
    error = sw.quantize((weight * size).float(), name).dequantize().double() / size - weight
    assert error.norm() < 0.15 * weight.norm()


def test_autocast_and_compile_take_a_quantized_weight():
    weight, sizes = sw.quantize(torch.randn(2, 7, 70), "nf4"), torch.tensor([3, 2])
    x = torch.randn(5, 70, requires_grad=True)

    def product(x):
        return sw.gmm(x, weight, sizes, transpose_rhs=True)

    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(product(x), product(x.bfloat16()))
    assert torch.equal(torch.compile(product, fullgraph=True, backend="aot_eager")(x), product(x))
    codes, *rest = flattened(weight.mT)
    arguments = (x, codes, sizes, None, None, x.dtype, None, None, *rest)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(library.gmm_op, arguments, test_utils=checks)


def _stack():
    return sw.quantize(torch.ones(1, 4, 8), "int4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.quantize(torch.ones(2, 2), "nf8"), "nf8.*nf4, mxfp4, int4, fp8"),
        (lambda: sw.quantize(torch.ones(4), "nf4"), r"\[..., n, k\], not \[4\]"),
        (lambda: sw.quantize(_stack(), "nf4"), "not QuantizedWeight"),
        (lambda: sw.quantize(torch.ones(2, 2).int(), "nf4"), "torch.int32"),
        (lambda: sw.quantize(torch.tensor([[1, torch.nan]]), "fp8"), "not finite"),
        (lambda: sw.quantize(torch.tensor([[1, -torch.inf]]), "mxfp4"), "not finite"),
        (lambda: replace(_stack(), columns=33), "no int4 weight of 33 columns"),
        (lambda: replace(_stack(), scales=_stack().scales.repeat(1, 2, 1)), "no int4 weight"),
        (lambda: replace(_stack(), scales=_stack().scales.half()), "no int4 weight"),
        (lambda: _stack()[0][1], "one index"),
        (lambda: sw.gmm(torch.ones(2, 8), _stack(), torch.tensor([2])), "differ in k"),
        (lambda: sw.gmm(torch.ones(2, 4), _stack()[0], torch.tensor([2])), r"shape \[g, k, n\]"),
        (
            lambda: sw.gmm_backward(
                torch.ones(2, 8), torch.ones(2, 4), _stack(), torch.tensor([2])
            ),
            "frozen",
        ),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(sw.UsageError, match=message):
        call()
