"""Going on from PEFT's adapters, and what trains beside LoRA or in place of everything."""

import itertools
import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoTokenizer

import shardwise as sw
from shardwise.data import byte_tokenizer
from shardwise.train.start.changes import Changes, add_tokens
from tests.model.zoo import default_config, store_tiny
from tests.train.common import (
    DENSE,
    MOE,
    assert_same_trajectory,
    assert_same_weights,
    column,
    load,
    mean_loss,
    pairs,
)

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
QV = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "all linear": ("llama", {"target_modules": "all-linear", "lora_dropout": 0.1}),
    "rslora on one layer": (
        "phi3",
        {"target_modules": ["qkv_proj"], "use_rslora": True, "layers_to_transform": [1]},
    ),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "experts": (MOE, QV | {"target_parameters": EXPERTS}),
    "one of the experts' weights": ("mixtral", QV | {"target_parameters": EXPERTS[:1]}),
    "experts by their old names": (
        "qwen3_moe",
        {"target_modules": ["q_proj", "gate_proj", "up_proj"]},
    ),
    "ranks": ("llama", QV | {"rank_pattern": {"v_proj": 6}, "alpha_pattern": {"v_proj": 10}}),
    "saved modules": ("llama", QV | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "a tied head alone": (DENSE, QV | {"modules_to_save": ["lm_head"]}),
    "a tied pair, apart": (DENSE, QV | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "a tied pair": (DENSE, QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": (DENSE, QV | {"trainable_token_indices": [97, 32]}),
    "tokens, untied": (
        "llama",
        QV | {"trainable_token_indices": {"embed_tokens": [97], "lm_head": [98, 32]}},
    ),
    "tokens of a tied head": (DENSE, QV | {"trainable_token_indices": {"lm_head": [98, 99]}}),
    "tokens, apart on a tied pair": (
        DENSE,
        QV | {"trainable_token_indices": {"embed_tokens": [97, 32], "lm_head": [98, 99]}},
    ),
    "a pair that PEFT fails to tie": (
        "gpt2",
        {"target_modules": ["c_attn"], "modules_to_save": ["wte"], "ensure_weight_tying": True},
    ),
    "resized": ("llama", QV),
    "shrunk": (DENSE, QV),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_adapter(base, folder, settings, rows=None):
    """Every weight that it trains is moved, as training would."""
    torch.manual_seed(0)
    model = load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_starts_at_pefts_loss_and_ends_as_one_that_peft_loads(shop, tmp_path, name):
    (family, settings), rows = ADAPTERS[name], {"resized": 272, "shrunk": 265}.get(name)
    folder = shop.model(family, **{"vocab_size": 280} if name == "shrunk" else {})
    theirs = make_adapter(folder, tmp_path, settings, rows)
    # With so large an epsilon, each element's update shows the size of its gradient.
    adamw = {"lr": 0.5, "eps": 1.0, "weight_decay": 0.0}
    run = shop.run(tmp_path, steps=1, router_loss=0.0, clip=0, **adamw)
    (loss := mean_loss(theirs, shop.documents(1))).backward()
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    if "tokens" not in name:  # Our rows are stored at another scale.
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in theirs.parameters() if p.requires_grad]
        )
        assert run.metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)

    base, ids = load(folder), torch.tensor([[257, 97, 98, 32, 99, 97]])
    base.resize_token_embeddings(rows)
    merged = load(run.model)(ids).logits
    torch.testing.assert_close(PeftModel.from_pretrained(base, run.adapter)(ids).logits, merged)
    assert not torch.allclose(merged, theirs(ids).logits, atol=1e-3)
    again = sw.evaluate(model=run.adapter, data=shop.held_out, seq_len=46)
    assert again == pytest.approx(
        sw.evaluate(model=run.model, data=shop.held_out, seq_len=46), rel=1e-5
    )
    if "tokens" not in name:
        torch.optim.AdamW([p for p in theirs.parameters() if p.requires_grad], **adamw).step()
        expected = theirs.merge_and_unload().state_dict()
        torch.testing.assert_close(load(run.model).state_dict(), expected)


def test_an_adapter_of_single_experts_goes_on_once_peft_has_saved_it_again(shop, tmp_path):
    folder = shop.model("qwen3_moe", mlp_only_layers=[])
    old, new = tmp_path / "old", tmp_path / "new"
    experts = make_adapter(folder, old, QV).base_model.model.model.layers[0].mlp.experts
    count, outputs, inputs = experts.down_proj.shape
    tensors = {
        f"base_model.model.model.layers.{layer}.mlp.experts.{n}.down_proj.lora_{letter}.weight": (
            0.1 * torch.randn(shape)
        )
        for layer, n in itertools.product(range(3), range(count))
        for letter, shape in (("A", (3, inputs)), ("B", (outputs, 3)))
    }
    save_file(tensors, old / "adapter_model.safetensors")
    config = json.loads((file := old / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"target_modules": ["down_proj"]}))
    with pytest.raises(sw.UsageError, match="Load it with PEFT and save it again"):
        shop.run(old)
    (theirs := PeftModel.from_pretrained(load(folder), old)).save_pretrained(new)
    expected, plain = (mean_loss(x, shop.documents(1)).item() for x in (theirs, load(folder)))
    loss = shop.run(new, steps=1).metrics[0]["loss"]
    assert loss == pytest.approx(expected, rel=1e-5) and loss != pytest.approx(plain, rel=1e-5)


def test_the_folder_of_a_lora_run_is_a_reference_with_its_adapter(shop):
    run = shop.run(shop.model(DENSE), out := shop.new_folder(), lora=2, steps=2, lr=0.05)
    options = {"model": shop.model(DENSE), "data": pairs(3), "objective": "dpo"}
    of_run, of_model = (sw.evaluate(reference=each, **options) for each in (out, run.model))
    assert of_run == pytest.approx(of_model, abs=1e-5) and abs(of_run["eval_margin"]) > 1e-3


@pytest.mark.parametrize(
    "family", ["qwen3_5", pytest.param("llama4", marks=pytest.mark.exhaustive)]
)
def test_an_adapter_of_a_wrappers_text_model_goes_on_and_never_loads_as_nothing(
    shop, tmp_path, family
):
    folder, ids = store_tiny(family, tmp_path / "base"), torch.tensor([[257, 97, 98, 32, 99, 97]])
    one = r"model\.layers\.\d\.self_attn\.v_proj"
    patterns = {
        "rank_pattern": {one: 6},
        "alpha_pattern": {one: 10},
        "modules_to_save": ["lm_head"],
    }
    theirs = make_adapter(folder, tmp_path / "adapter", QV | patterns)
    run = shop.run(tmp_path / "adapter", steps=1, router_loss=0.0)
    expected = mean_loss(theirs, shop.documents(1)).item()
    assert run.metrics[0]["loss"] == pytest.approx(expected, rel=1e-5)
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.adapter)
    torch.testing.assert_close(adapted(ids).logits, load(run.model)(ids).logits, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match=r"No modules were targeted|not found in the base"):
        PeftModel.from_pretrained(load(folder), run.adapter)


def test_a_module_that_an_adapter_saves_can_be_frozen(shop, tmp_path):
    theirs = make_adapter(shop.model("llama"), tmp_path, QV | {"modules_to_save": ["lm_head"]})
    run = shop.run(tmp_path, steps=1, freeze="head")
    for model in (load(run.model), AutoPeftModelForCausalLM.from_pretrained(run.adapter)):
        assert model.lm_head.weight.equal(theirs.lm_head.weight)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"bias": "all"}, {}, "bias='all'"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [5]}, {}, "alora_invocation_tokens"),
        ({"layer_replication": [(0, 2), (1, 3)]}, {}, "layer_replication"),
        ({"rank_pattern": {"v_proj": 6}}, {}, "rank_pattern"),
        ({"target_modules": ["q_proj", "lm_head"]}, {}, "LoRA on lm_head.weight"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "lora_embedding_A"),
        ({}, {"lora": 8}, "--lora is 8, but the adapter .* has 3"),
        ({}, {"freeze": "layers.0"}, "layers.0.self_attn.q_proj.*--freeze"),
        ({}, {"lora_targets": "attention"}, "no LoRA on k_proj"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(shop, tmp_path, settings, options, message):
    make_adapter(shop.model("llama"), tmp_path / "adapter", QV | settings)
    with pytest.raises(sw.UsageError, match=message):
        shop.train(tmp_path / "adapter", tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_option_that_peft_adds_later_and_a_base_that_moved_are_named(shop, tmp_path):
    make_adapter(shop.model("llama"), tmp_path, QV)
    expected, file = shop.train(tmp_path, steps=1), tmp_path / "adapter_config.json"
    config = json.loads(file.read_text()) | {"base_model_name_or_path": str(tmp_path / "gone")}
    file.write_text(json.dumps(config | {"use_novelty": True}))
    with pytest.raises(sw.UsageError, match="use_novelty"):
        shop.train(tmp_path)
    file.write_text(json.dumps(config))
    with pytest.raises(sw.UsageError, match=r"gone does not exist.*--base"):
        shop.train(tmp_path)
    with pytest.raises(sw.UsageError, match="no lora_B of shape"):
        shop.train(tmp_path, base=shop.model("llama", num_key_value_heads=2))
    assert_same_trajectory(shop.train(tmp_path, steps=1, base=shop.model("llama")), expected, rel=0)


def changed(out, start):
    before = load(start).state_dict()
    return {
        name for name, x in load(out / "model").state_dict().items() if not x.equal(before[name])
    }


def test_frozen_weights_stay_to_the_bit_and_the_rest_train_as_in_a_plain_loop(shop):
    folder = shop.model("llama")
    options = {"freeze": "embedding,layers.0-1", "unfreeze": "layers.1.mlp.*_proj", "steps": 1}
    model = load(folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(
            name.startswith(("model.layers.1.mlp", "model.layers.2", "model.norm", "lm"))
        )
    mean_loss(model, shop.documents(1)).backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    norm = torch.nn.utils.get_total_norm(trained.values()).item()
    assert column(shop.train(folder, **options), "grad_norm") == pytest.approx([norm], rel=1e-5)
    in_bf16 = shop.train(folder, dtype="bf16", export_dtype="fp32", **options)
    assert changed(in_bf16, folder) == trained.keys()


def test_beside_lora_freezing_takes_targets_away_and_unfreezing_trains_whole(shop):
    options = {
        "lora": 2,
        "lora_targets": "q_proj",
        "freeze": "layers.0",
        "unfreeze": "head,model.norm",
    }
    expected = {f"model.layers.{n}.self_attn.q_proj.weight" for n in (1, 2)}
    expected |= {"model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"}
    assert changed(shop.train(shop.model(DENSE), steps=2, **options), shop.model(DENSE)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "embed_token"}, "Did you mean 'embed_tokens'"),
        ({"freeze": "*"}, "nothing to train"),
        ({"unfreeze": "head"}, "needs --lora or --freeze"),
        ({"lora": 2, "unfreeze": "bias"}, "only whole modules"),
        ({"lora": 2, "freeze": "layers"}, "no target"),
        ({"merge": False}, "needs --lora"),
    ],
)
def test_a_choice_of_weights_that_makes_no_sense_is_refused(shop, options, message):
    with pytest.raises(sw.UsageError, match=message):
        shop.train(shop.model(DENSE), **options)


NEW = {"add_tokens": ["cde", "ghij", "<|end|>"]}


@pytest.mark.parametrize(
    ("family", "rows", "options"),
    [
        (DENSE, 263, {}),
        (DENSE, 263, {"lora": 2}),
        ("llama", 270, {"lora": 2}),
        ("phi", 263, {"lora": 2}),
        ("ctrl", 263, {"lora": 2}),  # Its head is tied and has a bias.
        ("llama", 263, {"lora": 2, "unfreeze": "embedding,head"}),
    ],
)
def test_added_tokens_start_as_the_mean_of_their_pieces_and_train(shop, family, rows, options):
    folder = shop.model(family, vocab_size=rows)
    run = shop.run(folder, steps=2, lr=1e-4, **NEW, **options)
    tokenizer, model, base = AutoTokenizer.from_pretrained(run.model), load(run.model), load(folder)
    ids = tokenizer("ab cde ghij", return_tensors="pt").input_ids
    first = len(AutoTokenizer.from_pretrained(folder))  # Qwen's class adds one past the rows.
    assert ids.tolist() == [[97, 98, 32, first, 32, first + 1]]
    for get in ("get_input_embeddings", "get_output_embeddings"):
        ours, before = (getattr(each, get)().weight for each in (model, base))
        assert len(ours) == max(rows, first + 2)
        moved = (ours[first] - before[byte_tokenizer().encode("cde")].mean(0)).abs().max()
        assert 0 < moved < 2e-3
    if run.adapter:
        adapted = AutoPeftModelForCausalLM.from_pretrained(run.adapter)
        torch.testing.assert_close(adapted(ids).logits, model(ids).logits)
        again = sw.evaluate(model=run.adapter, data=shop.held_out, seq_len=46)
        assert again == pytest.approx(
            sw.evaluate(model=run.model, data=shop.held_out, seq_len=46), rel=1e-5
        )


def test_a_token_that_is_there_already_leaves_the_tokenizer_as_it_is(capsys):
    tokenizer = byte_tokenizer()
    assert add_tokens(tokenizer, ["a", "é", "<|end|>"], 263) == {}
    assert tokenizer.backend_tokenizer.to_str() == byte_tokenizer().backend_tokenizer.to_str()
    assert capsys.readouterr().err.count("is not added") == 2
    with pytest.raises(sw.UsageError, match="would be decoded as"):
        add_tokens(tokenizer, ["café"], 263)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("gemma4_text", "vocab_size_per_layer_input"), ("deepseek_v4", "tid2eid"), ("moshi", "")],
)
def test_a_model_with_other_tables_by_token_does_not_grow(family, cause):
    config = default_config(family)
    with pytest.raises(sw.UsageError, match=f"cannot be resized.*{cause}"):
        Changes(None, {config.vocab_size: [0]}).check_resizable(config)


def test_added_tokens_that_cannot_train_are_warned_of(shop, capsys):
    shop.run(shop.model("llama"), steps=1, freeze="head", **NEW)
    assert "rows in lm_head are frozen" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({"freeze": "embedding,layers.0,experts", **NEW}, {"dp": 2, "ep": 2}, {"pp": 3}),
        ({"lora": 2, "unfreeze": "head,norm", **NEW}, {"tp": 2, "pp": 2}, {"dp": 2}),
        ({"adapter": QV | {"target_parameters": EXPERTS}, **NEW}, {"tp": 2}, {"ep": 2}),
    ],
    ids=["frozen", "beside lora", "adapter"],
)
def test_any_layout_and_any_resume_give_one_process(shop, tmp_path, options, first, second):
    options, model = options | {"steps": 4, "eps": 1e-4}, shop.model(MOE)
    if settings := options.pop("adapter", None):
        make_adapter(model, model := tmp_path, settings)
    out = shop.train(model, stop_at=2, **options, **first)
    shop.train(model, out, **options, **second)
    assert_same_trajectory(out, expected := shop.train(model, **options))
    assert_same_weights(out, expected)


def test_the_adapter_can_be_exported_alone_and_merged_later(shop, capsys):
    options, out = {"lora": 2, "steps": 2}, shop.new_folder()
    run = shop.run(shop.model(DENSE), out, merge=False, **options)
    assert (run.model, run.adapter) == (None, out / "adapter")
    assert not (out / "model").exists()
    assert shop.run(shop.model(DENSE), out, merge=False, **options) == run
    assert "This run is finished" in capsys.readouterr().out
    shop.run(shop.model(DENSE), out, **options)
    assert_same_weights(out, shop.baseline(shop.model(DENSE), **options), atol=0)
    with pytest.raises(sw.UsageError, match="--model lies in"):
        shop.run(out / "adapter", out, allow_changes=True, steps=3)
