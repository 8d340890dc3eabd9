"""The README, the tutorial and the recipes, run as they are written.

A folder that has a hub model's name stands in for it. `test_packaging.py` runs the blocks that
install, and the tutorial on its real model.
"""

import contextlib
import dataclasses
import inspect
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import trl
from typer.testing import CliRunner

import shardwise as sw
from scripts import reference
from shardwise.cli.main import app
from shardwise.data import byte_tokenizer
from shardwise.train.config_file import merged_options
from tests.manual import README, RECIPES, ROOT, TUTORIAL, blocks
from tests.models import tiny_model
from tests.train.common import column, pairs

STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe",
    "Qwen/Qwen3-30B-A3B": "qwen3_moe",
}


@pytest.fixture
def clone(tmp_path):
    for name in ("examples", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / README, tmp_path)
    with contextlib.chdir(tmp_path):
        yield tmp_path


@pytest.fixture
def stand_ins(clone):
    for name, family in STAND_INS.items():
        tiny_model(family, vocab_size=263, max_position_embeddings=1024).save_pretrained(name)
        byte_tokenizer().save_pretrained(name)


def on_two_machines(command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shared = os.environ | {
        "HEAD": "127.0.0.1",
        "GPUS": "2",
        "PET_MASTER_PORT": str(port),
        "PATH": path,
    }
    machines = [subprocess.Popen(["bash", "-c", command], env=shared | {"NODE": n}) for n in "01"]
    assert [machine.wait() for machine in machines] == [0, 0]


def follow(page, *, torchrun=on_two_machines):
    for block in blocks(page):
        if block.language == "python":
            exec(block.code, {"__name__": "__main__"})
        elif block.language == "toml":
            Path(block.file).write_text(block.code)
        elif not block.installs:
            for command in block.commands:
                program, *arguments = shlex.split(command)
                if program == "torchrun":
                    torchrun(command)
                    continue
                assert program == "shardwise"
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, result.output


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    ("page", "runs"),
    [(README, ["runs/granite", "runs/terse"]), (TUTORIAL, ["pebble", "terse", "mood"])],
)
def test_a_page_runs(page, runs):
    follow(page)
    assert all(Path(run, "finished.json").exists() for run in runs)


@pytest.mark.usefixtures("stand_ins")
def test_every_recipe_runs():
    follow(RECIPES)
    recipes = {path.stem for path in Path("examples").glob("*.toml")} - {"tiny-mixtral"}
    assert {path.parent.name for path in Path("runs").glob("*/finished.json")} == recipes


@pytest.mark.usefixtures("stand_ins")
def test_the_objectives_of_the_manual_run():
    names = {"sw": sw, "model": "HuggingFaceTB/SmolLM2-135M", "data": "examples/chat.jsonl"}
    names["pairs"] = pairs(9)
    for block in (each for each in blocks("docs/objectives.md") if each.language == "python"):
        exec(block.code, names)
    assert 0 < column(Path("focal"), "confidence")[0] < 1
    assert column(Path("ipo"), "loss")[0] == pytest.approx(25)


@pytest.mark.large
def test_the_recipes_learn_on_their_real_models(clone):
    follow(RECIPES, torchrun=lambda _: None)
    for name in ("chat-sft", "dpo", "continued-pretraining"):
        out = Path("runs", name)
        before, after = column(out, "initial_eval_loss")[0], column(out, "eval_loss")[-1]
        print(name, before, after)
        assert after < before
    losses = column(Path("runs/lora-moe"), "loss")
    assert losses[-1] < losses[0] / 2


def test_the_reference_is_that_of_the_code():
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "Run `make reference`."


def test_the_table_from_trl_names_options_that_both_have():
    classes = trl.SFTConfig, trl.DPOConfig, peft.LoraConfig
    theirs = {field.name for each in classes for field in dataclasses.fields(each)}
    theirs |= {
        *inspect.signature(trl.SFTTrainer).parameters,
        *inspect.signature(trl.DPOTrainer).parameters,
    }
    ours = {field.name for each in merged_options(None, {}) for field in dataclasses.fields(each)}
    rows = re.findall(r"(?m)^\| (`.*?) \| (.*?)\|", (ROOT / "docs/trl.md").read_text())
    left, right = (
        set(re.findall(r"`([a-z_\d]+)[`=]", " ".join(cells))) for cells in zip(*rows, strict=True)
    )
    assert left - theirs == {"add_tokens", "resize_token_embeddings", "sigmoid"}
    assert right - ours == {"callbacks"}


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / RECIPES]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page.name,
                path,
                anchor,
            )
