import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

import shardwise as sw
from shardwise.checkpoint import open_model, sources
from shardwise.checkpoint.hf import classes as hf_classes
from shardwise.checkpoint.hf import folder as hf
from shardwise.checkpoint.settings import Settings
from tests.checkpoint.common import (
    assert_same_bits,
    assert_same_logits,
    differences,
    edit_json,
    logits_of,
    safetensors_in,
    saved_model,
    strictly_loaded,
)
from tests.checkpoint.conftest import EVEN
from tests.models import tiny_model


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe"]
)
def test_a_tour_of_the_formats_comes_back_bit_for_bit(tmp_path, convert, family):
    tiny_model(family, **EVEN).bfloat16().save_pretrained(source := tmp_path / "hf")
    edit_json(source / "config.json", an_unknown_setting=[1, 2])
    (source / "chat_template.jinja").write_text("{{ messages }}")
    path = source
    for options in (
        {"to": "megatron", "tp": 2, "pp": 2},
        {"to": "megatron-dist"},
        {"to": "nemo", "tp": 2},
        {"to": "hf"},
    ):
        path = convert(path, **options)
        assert not differences(path, source)
    assert_same_bits(safetensors_in(path), safetensors_in(source))
    assert config_of(source).items() <= config_of(path).items()
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (path / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_the_class_and_its_config_follow_from_megatrons_arguments_alone(tmp_path, convert, family):
    model = saved_model(tmp_path / "hf", family, **EVEN)
    (convert_from := convert(tmp_path / "hf", to="megatron")).joinpath("shardwise.json").unlink()
    exported = strictly_loaded(convert(convert_from, to="hf"))
    assert type(exported) is type(model)
    assert_same_logits(logits_of(exported), logits_of(model))


@pytest.mark.parametrize("model_type", hf_classes.CLASSES)
def test_an_absent_key_means_what_it_means_to_transformers(model_type):
    full = AutoConfig.for_model(model_type).to_dict()
    sizes = ("size", "layers", "attention_heads", "num_experts", "n_embd", "n_head", "n_layer")
    needed = {
        k: v
        for k, v in full.items()
        if k.endswith(sizes) or k in ("model_type", "num_local_experts")
    }
    read = [hf_classes.read_config(Settings(config, "config")) for config in (needed, full)]
    assert read[0] == read[1]


@pytest.mark.parametrize("to", ["megatron", "megatron-dist", "nemo"])
@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("olmoe", {}, r"q/k norm \(all heads\)"),
        ("granitemoe", {}, "attention_multiplier=0.2; embedding_multiplier=3.0; logits_scaling"),
        ("llama", {"mlp_bias": False}, "mlp_bias=False"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_what_the_target_cannot_express_is_refused(tmp_path, convert, to, family, settings, reason):
    saved_model(tmp_path / "hf", family, **settings)
    with pytest.raises(sw.UsageError, match=reason):
        convert(tmp_path / "hf", to=to)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe"])
def test_renamed_keys_are_written_in_both_spellings(tmp_path, convert, family):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 123.0}
    model = saved_model(tmp_path / "hf", family, rope_parameters=rope)
    config = config_of(export := convert(tmp_path / "hf"))
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 123
    assert config["rope_scaling"] == {"rope_type": "linear", "type": "linear", "factor": 2}
    assert config["num_experts"] == config["num_local_experts"] == 5
    assert config["dtype"] == config["torch_dtype"] == "float32"
    assert_same_logits(logits_of(strictly_loaded(export)), logits_of(model))


def test_per_expert_and_fused_keys_become_each_other(tmp_path, convert, mixtral):
    strictly_loaded(mixtral).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert_same_bits(
        safetensors_in(convert(mixtral, experts="fused")), safetensors_in(tmp_path / "fused")
    )
    assert_same_bits(
        safetensors_in(convert(tmp_path / "fused", experts="per-expert")), safetensors_in(mixtral)
    )


def test_shards_are_read_and_written(tmp_path, convert, monkeypatch):
    model = tiny_model("llama").eval()
    model.save_pretrained(tmp_path / "hf", max_shard_size="20KB")
    monkeypatch.setattr(hf, "SHARD_BYTES", 50_000)
    export = convert(tmp_path / "hf")
    assert len(list(export.glob("model-0000?-of-00003.safetensors"))) == 3
    assert_same_bits(strictly_loaded(export).state_dict(), model.state_dict())


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin_with_a_tied_head_and_an_old_buffer(tmp_path, zipped):
    model = saved_model(tmp_path / "hf", "qwen2")
    expected = safetensors_in(tmp_path / "hf")
    (tmp_path / "hf/model.safetensors").unlink()
    state = {**model.state_dict(), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    name = "model.layers.1.mlp.up_proj.weight"
    state[name] = torch.nn.Parameter(state[name].T.contiguous().T)
    torch.save(state, tmp_path / "hf/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    report = sw.convert_checkpoint(tmp_path / "hf", tmp_path / "out")
    assert "inv_freq" in report.left_behind[0]
    head = {"lm_head.weight": expected["model.embed_tokens.weight"]}
    assert_same_bits(safetensors_in(tmp_path / "out"), expected | head)
    assert "lm_head.weight" not in open_model(tmp_path / "out").shapes


def test_an_unknown_family_passes_through_but_is_not_translated(tmp_path, convert):
    (source := tmp_path / "hf").mkdir()
    tensors = {
        "a": torch.randn(3, 2),
        "b": torch.arange(3),
        "c": torch.ones(2).to(torch.float8_e5m2),
    }
    save_file(tensors, source / "model.safetensors")
    (source / "config.json").write_text('{"model_type": "novel"}')
    assert_same_bits(safetensors_in(convert(source)), tensors)
    assert "model_type='novel' is not known" in sources.read(source).notes[0]
    with pytest.raises(sw.UsageError, match="'novel'"):
        convert(source, to="megatron")


def test_a_cast_rounds_once_and_never_overflows(tmp_path, convert, llama):
    cast = convert(llama, dtype="bf16")
    assert_same_bits(
        safetensors_in(cast), {k: v.bfloat16() for k, v in safetensors_in(llama).items()}
    )
    assert config_of(cast)["dtype"] == "bfloat16"
    tensors = safetensors_in(cast)
    tensors["model.norm.weight"][3] = 1e5
    save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / "large")
    (tmp_path / "large").replace(cast / "model.safetensors")
    with pytest.raises(sw.UsageError, match=r"model.norm.weight .* infinite"):
        convert(cast, dtype=torch.float16)


@pytest.mark.large
def test_smollm2_tours_the_formats(convert):
    path = source = sources.locate("HuggingFaceTB/SmolLM2-135M")
    for options in (
        {"to": "megatron", "tp": 3, "pp": 2},
        {"to": "megatron-dist"},
        {"to": "nemo", "tp": 3},
        {"to": "hf"},
    ):
        path = convert(path, **options)
    assert_same_bits(safetensors_in(path), safetensors_in(source))
    text = "def f(x):\n    return 12345  # naïve <|endoftext|>"
    assert AutoTokenizer.from_pretrained(path)(text) == AutoTokenizer.from_pretrained(source)(text)
    assert_same_logits(logits_of(strictly_loaded(path)), logits_of(strictly_loaded(source)))


def test_a_model_of_any_quantization_is_copied(tmp_path, convert):
    (source := tmp_path / "hf").mkdir()
    tensors = {"w": torch.ones(4, 4).to(torch.float8_e4m3fn), "w_scale": torch.tensor([0.123])}
    save_file(tensors, source / "model.safetensors")
    config = {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}
    (source / "config.json").write_text(json.dumps(config))
    assert_same_bits(safetensors_in(convert(source)), tensors)
    with pytest.raises(sw.UsageError, match="quantized with gptq"):
        convert(source, dtype="bf16")


def test_a_head_that_is_tied_only_in_the_config_is_refused_with_the_fix(tmp_path, convert):
    saved_model(tmp_path / "hf", "llama")
    edit_json(tmp_path / "hf/config.json", tie_word_embeddings=True)
    with pytest.raises(sw.UsageError, match=r"lm_head.weight.*tie_word_embeddings to false"):
        convert(tmp_path / "hf")


def test_a_mistral_whose_layers_alternate_stays_so(tmp_path, convert):
    saved_model(tmp_path / "hf", "mistral", layer_types=["full_attention", "sliding_attention"])
    source, export = map(strictly_loaded, (tmp_path / "hf", convert(tmp_path / "hf")))
    assert type(export).__name__ == "MinistralForCausalLM"
    assert_same_logits(logits_of(export), logits_of(source))
