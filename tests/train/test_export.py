"""What comes out of a run works where users take it."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import sentencepiece
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from shardwise import UsageError, convert_checkpoint
from shardwise.checkpoint import open_training
from shardwise.data import byte_tokenizer
from tests.data.helpers import chat
from tests.train.common import DENSE, MOE, assert_same_trajectory

EXAMPLE = Path(__file__).parents[2] / "examples/chat.jsonl"
TOOL = 262  # The byte tokenizer's own template never prints it for these chats.
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|tool|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
EAGER = {"experts_implementation": "eager"}
NEW_END = {"chat_template": TEMPLATE, "lora": 2, "steps": 4}


def answer(place, question="ab", **generation):
    tokenizer = AutoTokenizer.from_pretrained(place)
    kind = AutoPeftModelForCausalLM if place.name == "adapter" else AutoModelForCausalLM
    if place.name == "adapter":
        generation["generation_config"] = GenerationConfig.from_pretrained(place)
    prompt = tokenizer.apply_chat_template(
        chat(question)["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    model = kind.from_pretrained(place, dtype=torch.float32)
    ids = model.generate(**prompt, max_new_tokens=40, do_sample=False, **generation)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])


def assert_adapter_is_the_model(out):
    ids = torch.tensor([[260, 97, TOOL, 261, 98, TOOL, 263 - 5]])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        adapted = AutoPeftModelForCausalLM.from_pretrained(out / "adapter", **EAGER)
    merged = AutoModelForCausalLM.from_pretrained(out / "model", **EAGER)
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=1e-4, atol=1e-5)


def changed_rows(out, model):
    before, after = (load_file(Path(x, "model.safetensors")) for x in (model, out / "model"))
    tables = [name for name in before if "embed_tokens" in name or "lm_head" in name]
    return [
        (before[name] != after[name]).any(dim=1).nonzero().flatten().tolist() for name in tables
    ]


@pytest.mark.parametrize("lora", [0, 8])
def test_generation_stops_at_the_trained_end_of_turn(shop, tmp_path, lora):
    (tmp_path / "a.jsonl").write_text(
        (json.dumps(chat("ab", "")) + "\n" + json.dumps(chat("ab", "c")) + "\n") * 9
    )
    options = NEW_END | {
        "data": (str(tmp_path / "a.jsonl"),),
        "lora": lora,
        "steps": 30,
        "lr": 2e-2,
    }
    model = shutil.copytree(shop.model("llama"), tmp_path / "base")
    (model / "generation_config.json").unlink()
    out = shop.train(str(model), **options)
    for place in ["model", "adapter"][: 1 + bool(lora)]:
        assert answer(out / place).endswith("<|tool|>") and len(answer(out / place)) < 10
        assert AutoTokenizer.from_pretrained(out / place).eos_token == "<|tool|>"
    before = json.loads((model / "config.json").read_text())["eos_token_id"]
    assert GenerationConfig.from_pretrained(out / "model").eos_token_id == [TOOL, before]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (DENSE, {"pp": 2, "tp": 2}),
        (MOE, {"ep": 2, "tp": 2, "dp": 2, "sequence_parallel": True}),
        ("llama", {"pp": 2, "tp": 3, "recompute": True}),
    ],
)
def test_the_rows_of_a_templates_new_token_train_on_any_layout(shop, family, layout):
    model = shop.model(family)
    alone = shop.baseline(model, **NEW_END)
    out = shop.train(model, shop.train(model, stop_at=2, **NEW_END, **layout), **NEW_END)
    assert_same_trajectory(out, alone)
    assert changed_rows(out, model) == [[TOOL]] * (1 + (family == "llama"))
    assert_adapter_is_the_model(out)


def test_an_eos_that_the_template_prints_stays(shop, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(chat("ab", "c")))
    options = {"data": (str(tmp_path / "a.jsonl"),), "chat_template": "{{ eos_token }}" + TEMPLATE}
    out = shop.train(shop.model("llama"), steps=1, **options) / "model"
    assert AutoTokenizer.from_pretrained(out).eos_token == "<|end|>"
    assert GenerationConfig.from_pretrained(out).eos_token_id[0] == TOOL


def test_new_rows_in_bf16(shop):
    out = shop.train(shop.model(DENSE), dtype="bf16", dp=2, pp=2, **NEW_END)
    assert_same_trajectory(out, shop.baseline(shop.model(DENSE), **NEW_END), rel=5e-2)
    assert changed_rows(out, shop.model(DENSE)) == [[TOOL]]


def test_tokens_that_are_new_in_a_padded_vocabulary_or_were_never_trained(shop, tmp_path):
    model = shutil.copytree(shop.model("llama", vocab_size=272), tmp_path / "base")
    tensors = {k: v.clone() for k, v in load_file(model / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][260] = 0
    tensors["lm_head.weight"][261] = tensors["lm_head.weight"][259] * 1.01
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["ghij", "unused"])
    tokenizer.save_pretrained(tmp_path / "more")
    out = shop.train(str(model), tokenizer=str(tmp_path / "more"), lora=2, steps=2)
    assert changed_rows(out, model) == [[260, 261, 263]] * 2
    assert AutoTokenizer.from_pretrained(out / "adapter").encode("ghij") == [263]
    assert_adapter_is_the_model(out)


def test_a_run_keeps_the_tokens_that_it_started_with(shop, capfd):
    model = shop.model(DENSE)
    out = shop.train(model, shop.train(model, stop_at=1, lora_tokens=False, **NEW_END), **NEW_END)
    assert "never learned <|tool|>" in capfd.readouterr().err and changed_rows(out, model) == [[]]
    with pytest.raises(UsageError, match="What trains cannot change"):
        shop.train(model, shop.baseline(model, **NEW_END), lora_tokens=False, **NEW_END)
    assert open_training(shop.baseline(model, lora=2)).state["settings"]["lora_tokens"] == []


@pytest.mark.parametrize("source", ["run", "megatron", "fresh"])
def test_an_adapter_has_a_base_that_peft_opens(shop, tmp_path, source):
    model = {"run": shop.baseline(shop.model(DENSE)), "megatron": tmp_path / "megatron"}.get(
        source, Path(shop.model(DENSE), "config.json")
    )
    if source == "megatron":
        convert_checkpoint(shop.model("qwen3"), model, to="megatron")
    out = shop.train(str(model), **NEW_END)
    assert_adapter_is_the_model(out)
    ours, merged = (AutoTokenizer.from_pretrained(out / place) for place in ("adapter", "model"))
    assert ours.chat_template == TEMPLATE
    # Qwen's class, which only a config.json brings in, joins an accent to its letter.
    assert ours.encode("e\u0301") == merged.encode("e\u0301")


def test_the_sources_files_change_only_where_they_must(shop, tmp_path):
    model = shutil.copytree(
        shop.model("llama"), tmp_path / "base", ignore=shutil.ignore_patterns("tok*", "chat*")
    )
    lines = (json.dumps(chat("ab cde f", "ghij k")) for _ in range(9))
    with (model / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=file,
            vocab_size=40,
            model_type="bpe",
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", "chat_template": "old"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (model / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (model / "adapter_model.safetensors").touch()
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    for options in ({}, {"tokenizer": str(model)}):
        out = shop.train(str(model), chat_template=template, steps=1, **options) / "model"
        names = {path.name for path in model.iterdir() if "adapter" not in path.name}
        assert {path.name for path in out.iterdir()} == {*names, "chat_template.jinja"}
        for name in ("tokenizer.model", "special_tokens_map.json", "generation_config.json"):
            assert (out / name).read_bytes() == (model / name).read_bytes()
        found = json.loads((out / "tokenizer_config.json").read_text())
        assert found == settings | {"chat_template": template}
    AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.large
def test_a_base_model_learns_to_answer_and_to_stop(shop):
    options = {"data": (str(EXAMPLE),), "seq_len": 256, "batch": 2, "steps": 16, "lr": 1e-3}
    name = "HuggingFaceTB/SmolLM2-135M"
    out = shop.train(name, chat_template=f"{name}-Instruct", lora=8, **options)
    for place in (out / "model", out / "adapter"):
        said = answer(place, "Who are you?")
        assert said == "I am Pebble, the Shardwise demo model. Keep rolling!<|im_end|>"
