"""Quantized releases, against what their own libraries decode."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint import open_model
from shardwise.checkpoint.engine import lazy
from shardwise.checkpoint.engine.computed import Zeros
from shardwise.checkpoint.engine.quantized import as_stored, quantized
from shardwise.checkpoint.hf.quantization import Quantization, declared
from shardwise.checkpoint.hf.quantized import decoded
from shardwise.layout import Box
from shardwise.ops.quantized import ENCODINGS
from tests import quantized as releases
from tests.checkpoint.common import assert_same_bits, safetensors_in
from tests.models import tiny_model

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
WIDE = {**HEADS, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1}
ODD = {**WIDE, "hidden_size": 40, "intermediate_size": 27}
EXPERTS = {**WIDE, "moe_intermediate_size": 96, "mlp_only_layers": []}
SOURCES = {
    "llama": ("llama", WIDE),
    "odd": ("llama", ODD),
    "phi3": ("phi3", WIDE),
    "gpt2": ("gpt2", WIDE),
    "gpt_oss": ("gpt_oss", WIDE | {"num_hidden_layers": 2}),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
}
FP8_BY_ROW = {"num_bits": 8, "type": "float", "strategy": "channel", "dtype": BF16}
NESTED = {"dtype": BF16, "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": BF16}
# The source, its writer and that one's options, and whether the kernels can take the codes.
RELEASES = {
    "mxfp4": ("gpt_oss", releases.mxfp4, {}, True),
    "fp8": ("qwen3_moe", releases.fp8, {}, True),
    "fp8, exponents": ("llama", releases.fp8, {"block": (16, 64), "scale_fmt": "ue8m0"}, True),
    "fp8, small blocks": ("llama", releases.fp8, {"block": (8, 8)}, False),
    "fp8, by row": ("odd", releases.compressed, FP8_BY_ROW, True),
    "int4": ("phi3", releases.compressed, {"group_size": 32, "dtype": BF16}, True),
    "int4, fp16": ("llama", releases.compressed, {"group_size": 64, "dtype": FP16}, True),
    "int4, by row": ("odd", releases.compressed, {"strategy": "channel"}, True),
    "nf4": ("llama", releases.bitsandbytes, {}, True),
    "nf4, nested": ("phi3", releases.bitsandbytes, NESTED, True),
    "nf4, fp16": ("llama", releases.bitsandbytes, {"dtype": FP16}, True),
    "nf4, transposed": ("gpt2", releases.bitsandbytes, {}, True),
    "nf4, blocks across rows": ("odd", releases.bitsandbytes, {}, False),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def saved(name):
        family, sizes = SOURCES[name]
        tiny_model(family, **sizes).save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    return saved


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_decodes_as_in_its_own_library(source, tmp_path, convert, monkeypatch, name):
    model, write, options, keeps_codes = RELEASES[name]
    folder = write(source(model), tmp_path / "release", **options)
    assert_same_bits(safetensors_in(convert(folder)), safetensors_in(Path(folder)))
    monkeypatch.setattr(lazy, "CHUNK_ELEMENTS", 1000)
    for dtype in (BF16, FP32):
        expected = releases.decoded(folder, dtype)
        plain = releases.loaded(convert(folder, dtype=dtype), dtype)
        assert not hasattr(plain.config, "quantization_config")
        assert_same_bits(plain.state_dict(), {key: expected[key] for key in plain.state_dict()})

    tensors = open_model(folder).tensors
    for key in (key for key in tensors if re.search(r"(mlp|experts)\.\w+_proj(\.weight)?$", key)):
        turn = (lambda x: x.mT) if model in ("gpt2", "gpt_oss") else (lambda x: x)
        stored = as_stored(turn(tensors[key]))
        assert bool(stored) == keeps_codes
        assert as_stored(turn(tensors[key]).mT) is None
        if stored:
            box = Box((1,) * len(stored.shape), tuple(size - 2 for size in stored.shape))
            assert torch.equal(stored.load(box), turn(expected[key])[box.slices])


def test_fp8_blocks_may_overhang_the_matrix(source, tmp_path):
    """As in DeepSeek-V3, whose 576 rows are four and a half blocks. transformers refuses those."""
    folder = releases.fp8(source("llama"), tmp_path / "release", block=(32, 64))
    expected, name = releases.decoded(folder), "model.layers.0.mlp.down_proj.weight"

    def trim(stored):
        stored[name] = stored[name][:50, :131].contiguous()

    releases.edit(folder, trim)
    (tmp_path / "release/config.json").write_text(
        (tmp_path / "release/config.json").read_text().replace('"llama"', '"unknown"')
    )
    tensor = as_stored(open_model(folder).tensors[name])
    assert torch.equal(tensor.load(tensor.box), expected[name][:50, :131])


@pytest.mark.parametrize("name", ["nf4", "mxfp4", "int4", "fp8"])
def test_any_box_of_a_streamed_encoding_is_that_of_the_whole(source, name):
    base = open_model(source("qwen3_moe")).tensors["model.layers.0.mlp.experts.down_proj"]
    base = base.narrow(2, 0, 91)
    whole = sw.quantize(base.load(base.box), name)
    streamed = quantized("down_proj", base, whole.encoding)
    generator = torch.Generator().manual_seed(0)
    pairs = (
        (streamed, whole.dequantize()),
        (streamed.codes, whole.codes),
        (streamed.scales, whole.scales),
    )
    for tensor, expected in pairs * 5:
        starts = [int(torch.randint(size, (), generator=generator)) for size in tensor.shape]
        box = Box(
            starts,
            [(size - start + 1) // 2 for start, size in zip(starts, tensor.shape, strict=True)],
        )
        assert torch.equal(tensor.load(box), expected[box.slices])


def int4_with(**weights):
    group = {"weights": {"num_bits": 4, "type": "int", **weights}}
    settings = {"format": "pack-quantized", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", **settings}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quantized with awq, which.*MXFP4, FP8"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit=True"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "type='fp4'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        (int4_with(symmetric=False), "symmetric=False"),
        (int4_with(actorder="group"), "actorder='group'"),
        (int4_with(num_bits=8), "num_bits=8"),
        (int4_with() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ({"weight_block_size": [32, 16]}, "scale_inv has shape.*does not fit"),
        ({"weight_block_size": "32"}, "two sizes"),
        ({"quant_method": "mxfp4"}, "holds .*proj.weight.* not that of mxfp4"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(source, tmp_path, convert, settings, message):
    folder = releases.edit(releases.fp8(source("llama"), tmp_path / "release"), **settings)
    with pytest.raises(sw.UsageError, match=message):
        convert(folder, dtype="bf16")


def test_settings_may_be_spelled_as_text():
    clean, typed = (
        int4_with(group_size=64),
        int4_with(num_bits="4", symmetric="true", group_size="64"),
    )
    found = [declared({"quantization_config": each}, "it") for each in (clean, typed)]
    assert found[0] == found[1] and found[0].encoding.block == 64


def test_codes_without_their_scales_are_not_taken_for_weights(source, tmp_path, convert):
    folder = releases.fp8(source("llama"), tmp_path / "release")
    releases.edit(folder, lambda stored: stored.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(sw.UsageError, match=r"up_proj.weight.*without its scales"):
        convert(folder, dtype="bf16")


def test_another_format_needs_the_weights_decoded(source, tmp_path, convert):
    folder = releases.fp8(source("llama"), tmp_path / "release")
    with pytest.raises(sw.UsageError, match="Add --dtype"):
        convert(folder, to="megatron")
    back = convert(convert(folder, to="megatron", tp=2, dtype="bf16"), to="hf")
    assert_same_bits(safetensors_in(back), safetensors_in(convert(folder, dtype="bf16")))


def test_only_the_scales_that_the_model_has_no_place_for_are_dropped():
    model = torch.nn.Module()
    model.register_buffer("output_scale", torch.ones(1))
    kept = ["a.output_scale", "a.correct_input_scale"]
    dropped = ["a.kv_scale", "a.input_scale", "a.down_proj_activation_scale"]
    stored = dict.fromkeys(kept + dropped, Zeros([1], FP32))
    assert list(decoded(stored, Quantization(ENCODINGS["fp8"]), model, "it")) == kept


def test_inspect_and_diff_go_by_the_decoded_weights(source, tmp_path, convert, command):
    folder = releases.mxfp4(source("gpt_oss"), tmp_path / "release")
    plain = convert(folder, dtype="fp32")
    assert command("diff", folder, plain)[0] == 0
    assert command("diff", folder, source("gpt_oss"))[0] == 1
    counts = [json.loads(command("inspect", x, "--json")[1])["parameters"] for x in (folder, plain)]
    assert counts[0] == counts[1]
