"""Whole runs of current models: from a stored checkpoint, across layouts, to an export."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from shardwise import UsageError
from shardwise.checkpoint import open_training
from shardwise.data import DataOptions, byte_tokenizer, load_tokenizer, prepare, rows_for_step
from shardwise.plan.check import rehearse, rows_of
from tests.model.zoo import default_config, small_spec, store_tiny
from tests.train.common import DEFAULTS, assert_same_trajectory, column, documents_of, mean_loss
from tests.train.test_export import NEW_END, TOOL

NAMED = """
    llama llama4 mistral mistral3 ministral3 mixtral phi3 qwen2 qwen3 qwen3_moe qwen3_next qwen3_vl
    qwen3_5 qwen3_5_moe qwen4 qwen4_moe gemma2 gemma3 gemma3_text gemma4 gemma4_unified gpt_oss
    deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe glm4_moe_lite glm_moe_dsa minimax_m2 kimi_linear
    nemotron_h granite granitemoehybrid lfm2 olmo3 smollm3
"""
ALWAYS = {
    ("gemma3", 0),
    ("deepseek_v3", 0),
    ("gpt_oss", 3),
    ("gpt2", 3),
    ("deepseek_v32", 0),
    ("nemotron_h", 3),
}


def load(folder, dtype=torch.float32):
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model, info = getattr(transformers, name).from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(info.values()), info
    return model


def weights_of(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.fixture(scope="module")
def stored(shop):
    folders = {}

    def of(model_type, dtype=None):
        if (model_type, dtype) not in folders:
            folders[model_type, dtype] = store_tiny(model_type, shop.new_folder(), dtype)
        return folders[model_type, dtype]

    return of


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        pytest.param(name, lora, marks=() if (name, lora) in ALWAYS else pytest.mark.exhaustive)
        for name in (*NAMED.split(), "gpt2", "apertus", "gpt_neox")
        for lora in (0, 3)
    ],
)
@torch.no_grad()
def test_a_run_crosses_layouts_and_exports_what_it_trained(shop, stored, model_type, lora):
    source, spec = stored(model_type), small_spec(default_config(model_type))
    options = {"steps": 3, "lora": lora, "lr": 1e-2, "eval_data": (shop.held_out,)}
    split_data = {"ep": 2} if spec.experts else {"dp": 2}
    split_layers = {"tp": 2} if spec.survey.crossing else {"pp": 2}
    first, second = (split_data, split_layers) if lora else ({"tp": 2}, split_data)
    with torch.enable_grad():
        out = shop.train(source, stop_at=1, **options, **first)
        shop.train(source, out, **options, **second)
        alone = shop.train(source, **options)
    # Adam turns the rounding of a gradient near zero into a step of full size.
    assert column(out, "loss") == pytest.approx(column(alone, "loss"), rel=1e-3)

    data_options = DataOptions(seq_len=DEFAULTS["seq_len"], pack=spec.paths.packing != "off")
    data, held_out = (
        prepare(f, byte_tokenizer(), data_options) for f in (shop.data, shop.held_out)
    )
    rows = rows_for_step(len(data), seed=DEFAULTS["seed"], step=1, batch=DEFAULTS["batch"])
    before, after = load(source), load(out / "model")
    expected = mean_loss(before, documents_of(data.batch(rows)))
    assert column(out, "loss")[0] == pytest.approx(expected.item(), abs=1e-4)
    expected = mean_loss(after, documents_of(held_out.batch(range(len(held_out)))))
    assert column(out, "eval_loss")[-1] == pytest.approx(expected.item(), abs=1e-4)

    theirs, ours = weights_of(source), weights_of(out / "model")
    assert ours.keys() == theirs.keys()
    state, unused = before.state_dict(), set(spec.survey.unused)
    for name, tensor in after.state_dict().items():
        is_text = name in spec.shapes or name in spec.aliases
        if not is_text or spec.structure.key(name) in unused:
            assert torch.equal(tensor, state[name]), name
    ids = torch.arange(40, 70)[None]
    assert (after(ids).logits - before(ids).logits).abs().max() > 1e-2
    if lora:
        adapted = PeftModel.from_pretrained(before, out / "adapter")
        torch.testing.assert_close(adapted(ids).logits, after(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(n, marks=() if n == "deepseek_v4" else pytest.mark.exhaustive)
        for n in NAMED.split()
    ],
)
def test_bf16_is_near_fp32_and_keeps_what_transformers_keeps_in_fp32(shop, stored, model_type):
    source = stored(model_type)
    narrow = shop.train(source, steps=1, dtype="bf16", dp=2)
    wide = shop.train(source, steps=1)
    assert column(narrow, "loss") == pytest.approx(column(wide, "loss"), rel=2e-2)
    exported, loaded = load(narrow / "model"), load(source, torch.bfloat16)
    for name, parameter in loaded.named_parameters():
        values = exported.get_parameter(name)
        if parameter.dtype == torch.float32 and values.numel() > 4:
            assert not torch.equal(values, values.bfloat16().float()), name


@pytest.mark.parametrize("model_type", ["gemma3", "granitemoehybrid"])
def test_fresh_weights_do_not_depend_on_the_layout(shop, stored, model_type):
    config = str(Path(stored(model_type), "config.json"))
    runs = (shop.train(config, steps=1, lr=0.0, **layout) for layout in ({}, {"tp": 2}))
    alone, split = (load(out / "model").state_dict() for out in runs)
    torch.testing.assert_close(split, alone, rtol=0, atol=0)


def changed_copy(source, folder, change):
    folder.mkdir()
    for path in Path(source).iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    tensors = weights_of(source)
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def test_a_checkpoint_without_a_routers_bias_is_refused(shop, stored):
    def drop(tensors):
        del tensors[next(name for name in tensors if name.endswith("correction_bias"))]

    with pytest.raises(UsageError, match="e_score_correction_bias is stored as nothing"):
        shop.train(changed_copy(stored("deepseek_v3"), shop.new_folder(), drop))


@pytest.mark.parametrize("lora", [0, 2])
def test_a_draft_head_that_transformers_leaves_out_is_exported_as_it_was(shop, stored, lora):
    draft = {"mtp.fc.weight": torch.randn(3, 4).bfloat16()}
    source = changed_copy(stored("qwen3_next"), shop.new_folder(), lambda t: t.update(draft))
    exported = weights_of(shop.train(source, steps=1, lora=lora) / "model")
    torch.testing.assert_close(exported["mtp.fc.weight"], draft["mtp.fc.weight"], rtol=0, atol=0)


def test_a_sigmoid_router_has_no_balance_loss_unless_asked(shop, stored):
    def norm(**options):
        return column(shop.train(stored("minimax_m2"), steps=1, **options), "grad_norm")

    assert norm() == norm(router_loss=0.0) != norm(router_loss=1.0)


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(
            name, marks=() if name in ("gemma2", "phi", "ergo") else pytest.mark.exhaustive
        )
        for name in (*NAMED.split(), "gpt2", "gpt_neox", "phi", "cohere", "roberta", "ergo", "opt")
    ],
)
def test_new_tokens_rows_are_transformers_and_reach_peft(shop, stored, model_type):
    source, options = stored(model_type), {"lr": 1e-2, "eval_data": (shop.held_out,)} | NEW_END
    out = shop.train(source, tp=2, **options)
    assert open_training(out).state["settings"]["lora_tokens"] == [TOOL]
    spec = small_spec(default_config(model_type), lora=3, tp=2)
    ids = sorted(rows_of(spec).documents()[0][0].tolist())  # from both ranks' halves
    assert not rehearse(spec.with_tokens(sorted({*ids[:2], *ids[-2:]})))["transformers"].wrong

    pack, after = spec.paths.packing != "off", load(out / "model")
    data_options = DataOptions(DEFAULTS["seq_len"], pack, chat_template=NEW_END["chat_template"])
    held_out = prepare(shop.held_out, load_tokenizer(source), data_options)
    with torch.no_grad():
        expected = mean_loss(after, documents_of(held_out.batch(range(len(held_out)))))
        assert column(out, "eval_loss")[-1] == pytest.approx(expected.item(), abs=1e-4)
        ids, adapted = (
            torch.tensor([[40, TOOL, 41]]),
            PeftModel.from_pretrained(load(source), out / "adapter"),
        )
        torch.testing.assert_close(adapted(ids).logits, after(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.exhaustive
def test_a_head_whose_rows_cannot_train_is_warned_of(shop, stored, capfd):
    out = shop.train(stored("dory"), **NEW_END)
    assert "never learned <|tool|>, and LoRA leaves" in capfd.readouterr().err
    assert open_training(out).state["settings"]["lora_tokens"] == []


def test_layers_that_return_a_view_which_they_wrote_to(shop, stored):
    """FSDP2's hook on such a result would crash torch."""
    model, options = stored("gemma3n_text"), {"steps": 1, "batch": 2, "seq_len": 32}
    out = shop.train(model, dp=2, tp=2, sequence_parallel=True, **options)
    assert_same_trajectory(out, shop.baseline(model, **options))
