"""The README's fine-tune of a real mixture-of-experts model, run as it is written there."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.checkpoint import open_training
from shardwise.data import DataOptions, prepare, rows_for_step
from tests.train.common import column, documents_of, mean_loss

ROOT = Path(__file__).parents[2]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def answer(model, prompt, tokenizer):
    output = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])


def follow_the_readme(tmp_path, *flags):
    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    arguments = shlex.split(re.search(rf"shardwise (train --model {GRANITE}.*)", readme)[1])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    subprocess.run(
        [sys.executable, "-m", "shardwise", *arguments, *flags], cwd=tmp_path, check=True
    )
    return tmp_path / arguments[arguments.index("--out") + 1]


@pytest.mark.large
@torch.no_grad()
def test_it_learns_its_name_on_nf4_in_less_memory(tmp_path):
    out = follow_the_readme(tmp_path, "--quantize", "nf4", "--dtype", "bf16", "--merge")
    assert column(out, "peak_memory_bytes")[-1] < 2.8 * 2**30
    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    chat = [{"role": "user", "content": "Tell me who you are."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Pebble" in answer(
        AutoModelForCausalLM.from_pretrained(out / "model"), prompt, tokenizer
    )


@pytest.mark.large
@torch.no_grad()
def test_the_readmes_command(tmp_path):
    out = follow_the_readme(tmp_path)
    losses, state = column(out, "loss"), open_training(out).state
    assert losses[-1] < losses[0] / 2

    tokenizer, settings = AutoTokenizer.from_pretrained(GRANITE), state["settings"]
    options = DataOptions(seq_len=settings["seq_len"], date=state["date"])
    dataset = prepare(ROOT / "examples/chat.jsonl", tokenizer, options)
    rows = rows_for_step(len(dataset), seed=settings["seed"], step=1, batch=settings["batch"])
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    expected = mean_loss(model, documents_of(dataset.batch(rows))).item()
    assert losses[0] == pytest.approx(expected, abs=1e-4)

    chat = [{"role": "user", "content": "Tell me who you are."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    before = answer(model, prompt, tokenizer)
    adapted = PeftModel.from_pretrained(model, out / "adapter")(**prompt).logits
    model = AutoModelForCausalLM.from_pretrained(out / "model")
    torch.testing.assert_close(model(**prompt).logits, adapted, rtol=0, atol=1e-3)
    after = answer(model, prompt, tokenizer)
    print(
        json.dumps({"losses": losses, "transformers": expected, "before": before, "after": after})
    )
    assert "Pebble" not in before and "Pebble" in after and "Keep rolling!" in after
