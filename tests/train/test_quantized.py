"""Training on quantized weights, against transformers and PEFT on the decoded ones."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import shardwise as sw
from shardwise import compat
from shardwise.layout import Layout
from shardwise.train.options import TrainOptions
from shardwise.train.trials.trial import tried_spec
from tests import quantized as releases
from tests.models import tiny_config
from tests.train.common import (
    DENSE,
    MOE,
    assert_same_trajectory,
    assert_same_weights,
    column,
    load,
    mean_loss,
    name_of,
    pairs,
)

LORA = {"lora": 3, "steps": 4, "router_loss": 0.0, "lora_tokens": False}
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
# Three blocks in an expert's width, so that no two ranks get equal shares.
GPT_OSS = SIZES | {"head_dim": 16, "intermediate_size": 96, "sliding_window": 5}
GPT_OSS |= {"num_local_experts": 5, "num_experts_per_tok": 2}
DEEPSEEK = SIZES | {"intermediate_size": 160, "moe_intermediate_size": 96}
DEEPSEEK |= {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 24}
DEEPSEEK |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 32, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
RELEASES = {
    "gpt-oss": ("gpt_oss", GPT_OSS, releases.mxfp4),
    "deepseek": ("deepseek_v3", DEEPSEEK, releases.fp8),
    "int4": (
        "llama",
        SIZES | {"intermediate_size": 96},
        functools.partial(releases.compressed, group_size=32, dtype=torch.float16),
    ),
    "nf4": ("gpt2", SIZES, releases.bitsandbytes),
}


@pytest.fixture(scope="module")
def release(shop):
    @functools.cache
    def written(name):
        family, sizes, write = RELEASES[name]
        return write(shop.model(family, **sizes), shop.new_folder())

    return written


@pytest.fixture(scope="module")
def plain(shop, release):
    """The release's weights, as its own library decodes them, in a folder of their own."""

    @functools.cache
    def written(name):
        family, sizes, _ = RELEASES[name]
        source, folder = shop.model(family, **sizes), shop.new_folder()
        model, decoded = load(source), releases.decoded(release(name))
        for key, tensor in model.state_dict().items():
            tensor.copy_(decoded[key])
        model.save_pretrained(shutil.copytree(source, folder))
        return str(folder)

    return written


def share_held(capsys):
    note = next(x for x in capsys.readouterr().out.splitlines() if "parameters are held in" in x)
    return int(note.split()[1].rstrip("%"))


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_trains_as_its_decoded_weights_do(shop, release, plain, capsys, name):
    out = shop.baseline(release(name), **LORA, merge=True)
    assert share_held(capsys) > 50
    with torch.no_grad():
        expected = mean_loss(load(plain(name)), shop.documents(1))
    assert column(out, "loss")[0] == pytest.approx(float(expected), rel=1e-5)
    assert_same_trajectory(out, decoded := shop.train(plain(name), **LORA))
    assert "quantization_config" not in json.loads((out / "model/config.json").read_text())
    ours, theirs = (load(folder / "model").state_dict() for folder in (out, decoded))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("gpt-oss", [{"tp": 2, "pp": 2}, {"dp": 3, "ep": 3}, {"dp": 2}]),
        (
            "deepseek",
            [{"tp": 2, "dp": 2, "ep": 2}, {"tp": 2, "sequence_parallel": True}, {"pp": 2}],
        ),
        pytest.param(
            "gpt-oss",
            [{"cp": 3}, {"replicas": 2, "cp": 2, "ep": 2}, {"replicas": 2}],
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("int4", [{"tp": 4}, {"dp": 3}, {"tp": 3}], marks=pytest.mark.exhaustive),
        pytest.param("nf4", [{"tp": 2, "dp": 2}, {"pp": 3}, {}], marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_resumes_from_layout_to_layout(shop, release, name, layouts):
    out, options = shop.new_folder(), LORA | {"merge": True}
    for stop, layout in zip((2, 3, None), layouts, strict=True):
        shop.train(release(name), out, **options, **layout, stop_at=stop)
    assert_same_trajectory(out, expected := shop.baseline(release(name), **options))
    assert_same_weights(out, expected)


def encoded(folder, encoding):
    """The model with each of its layers' matrices but the routers' encoded and decoded."""
    model = load(folder)
    for name, weight in model.named_parameters():
        if ".layers." in name and weight.ndim > 1 and "router" not in name:
            weight.data = sw.quantize(weight, encoding).dequantize()
    return model


@pytest.mark.parametrize(
    ("family", "encoding", "layout"),
    [
        (MOE, "nf4", {"tp": 2}),
        (MOE, "fp8", {}),
        (DENSE, "int4", {"tp": 3, "recompute": True}),
        (DENSE, "mxfp4", {}),
    ],
    ids=name_of,
)
def test_quantize_trains_beside_the_encoded_weights_and_merges_into_them(
    shop, family, encoding, layout
):
    """An expert's width ends inside a block, and the dense MLP's is four blocks for three ranks."""
    source = shop.model(family, intermediate_size=150 if family == MOE else 128)
    options = LORA | {"quantize": encoding, "eval_data": shop.held_out}
    run = shop.run(source, **options, **layout)
    assert run.model is None
    base = encoded(source, encoding)
    base.save_pretrained(decoded := shutil.copytree(source, shop.new_folder()))
    expected = shop.train(str(decoded), **LORA, eval_data=shop.held_out)
    assert_same_trajectory(run.adapter.parent, expected)
    shop.train(source, run.adapter.parent, **options, merge=True)
    assert_same_weights(run.adapter.parent, expected)
    with torch.no_grad():
        models = PeftModel.from_pretrained(base, run.adapter), load(expected / "model")
        losses = [float(mean_loss(model, shop.documents(1))) for model in models]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_gate_and_up_are_cut_between_the_same_blocks_as_down():
    """Any cut gives the right result, but with unequal ones each layer would move activations."""
    config = tiny_config(DENSE, intermediate_size=128)
    spec = tried_spec(config, TrainOptions(lora=2, quantize="int4", tp=3), 46)
    for projection, dim in (("gate", 0), ("up", 0), ("down", 1)):
        name = f"model.layers.0.mlp.{projection}_proj.weight"
        layout = Layout(spec.shapes[name], sw.Mesh(tp=3), [spec.table[name]])
        assert [layout.part(rank).local_shape[dim] for rank in range(3)] == [64, 32, 32]
    # Its 48 inputs are a block and a half.
    assert "model.layers.0.self_attn.o_proj.weight" not in spec.table


def test_an_evaluation_quantizes_as_its_run_did(shop, tmp_path):
    values = {"model": shop.model(DENSE), "eval_data": shop.held_out, "seq_len": 46}
    (config := tmp_path / "run.yaml").write_text(json.dumps(values | {"quantize": "int4"}))

    def loss(**options):
        return pytest.approx(sw.evaluate(config=config, **options)["eval_loss"], rel=1e-5)

    run = shop.run(shop.model(DENSE), **LORA, config=config, merge=True, unfreeze="layers.2")
    for model in (run.adapter, run.model):
        assert run.metrics[-1]["eval_loss"] == loss(model=model)
    quantized = sw.evaluate(**values, quantize="int4")["eval_loss"]
    assert quantized == loss() and quantized == loss(model=shop.model(DENSE))
    assert quantized != loss(quantize=None)


def test_in_bf16_the_steps_are_those_on_the_decoded_weights(shop, release, plain):
    options = LORA | {"dtype": "bf16"}
    out = shop.train(release("deepseek"), **options, dp=2)
    assert_same_trajectory(out, shop.train(plain("deepseek"), **options), rel=2e-2)


def test_without_lora_a_release_trains_from_its_decoded_weights(shop, release, plain):
    out, expected = (
        shop.train(x("deepseek"), steps=2, freeze="layers.1") for x in (release, plain)
    )
    assert_same_trajectory(out, expected)
    assert_same_weights(out, expected)


def test_fresh_weights_are_stored_as_codes_and_resume_on_another_layout(shop):
    config = str(Path(shop.model("gpt_oss", **GPT_OSS), "config.json"))
    out, options = shop.new_folder(), LORA | {"quantize": "nf4", "merge": True}
    shop.train(config, out, **options, stop_at=2)
    shop.train(config, out, **options, dp=2, ep=2)
    base = load_file(out / "base/model.safetensors")["model.layers.0.mlp.experts.down_proj"]
    assert len(base[0, :64, 0].unique()) <= 16
    assert_same_trajectory(out, expected := shop.train(str(out / "base"), **LORA))
    assert_same_weights(out, expected)


def test_dpo_compares_with_the_quantized_model(shop, release, plain):
    options = LORA | {"objective": "dpo", "data": pairs(12), "steps": 2}
    assert_same_trajectory(*(shop.train(x("int4"), **options) for x in (release, plain)))
    with pytest.raises(sw.UsageError, match="--reference must be quantized as --model is"):
        shop.train(release("int4"), **options, reference=plain("int4"))


def test_changed_codes_are_noticed_on_a_resume(shop, release):
    source, out = shutil.copytree(release("gpt-oss"), shop.new_folder()), shop.new_folder()
    shop.train(str(source), out, **LORA, stop_at=1)
    name = "model.layers.1.mlp.experts.down_proj"
    releases.edit(source, lambda stored: stored[f"{name}_scales"][0, 0, 0].add_(1))
    with pytest.raises(sw.UsageError, match=f"{name} in .* is not what this run was trained on"):
        shop.train(str(source), out, **LORA)


def test_misuse_is_named(shop, release, monkeypatch):
    out = shop.train(shop.model(DENSE), **LORA, quantize="nf4", stop_at=1)
    monkeypatch.setattr(compat, "FSDP_TAKES_INTEGERS", False)
    for model, options, message in [
        (shop.model(DENSE), {"quantize": "nf4"}, "needs --lora"),
        (shop.model(DENSE), {"quantize": "nf8", "lora": 2}, "nf4"),
        (release("gpt-oss"), {"quantize": "nf4", "lora": 2}, "quantized already, in mxfp4"),
        (release("gpt-oss"), {"lora": 2, "dp": 2}, "Install torch 2.12"),
        (shop.model(DENSE), LORA | {"out": out}, "holds a run with --quantize nf4"),
    ]:
        with pytest.raises(sw.UsageError, match=message):
            shop.train(model, **options)
