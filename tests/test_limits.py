"""Input past a limit is refused, and large input below one is read, in bounded memory."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.data import byte_tokenizer
from tests.data.helpers import chat
from tests.models import tiny_config

# One process for all the commands, since importing takes longer than any of them.
RUNNER = """
import contextlib, io, json, resource, signal, sys
import psutil, transformers.models.llama.modeling_llama
from shardwise.cli.main import main
from shardwise.train.job import entry

cap = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for line in sys.stdin:
    signal.alarm(120)
    sys.argv[1:], printed = json.loads(line), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            main()
        except SystemExit as ending:
            status = ending.code
    print(json.dumps([status, printed.getvalue()]), flush=True)
"""
DEEP = "[" * 5000 + "]" * 5000
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder, process = tmp_path_factory.mktemp("limits"), None
    byte_tokenizer().save_pretrained(folder / "model")
    tiny_config("llama", vocab_size=263).save_pretrained(folder / "model")
    (folder / "ok.jsonl").write_text('{"text": "abc"}')

    def command(words, **files):
        nonlocal process
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            Path(folder, name.replace("_", ".")).write_bytes(data)
        if process is None or process.poll() is not None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(
                [sys.executable, "-c", RUNNER], cwd=folder, text=True, **pipes
            )
        print(json.dumps(words.split()), file=process.stdin, flush=True)
        if not (reply := process.stdout.readline()):
            pytest.fail(f"It ended with status {process.wait()}.")
        return json.loads(reply)

    yield command
    process.communicate()


TRAIN = "train --model model --data ok.jsonl --out run"


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--tp 1000", "limit of"),
        ("--dp 1000000000", "65,536"),
        ("--seq-len 1000000000", "16,777,216"),
        ("--seq-len 1000000 --batch 1000", "268,435,456"),
        ("--batch 1000000000", "1,048,576"),
        ("--lora 1000000000", "16,384"),
        ("--epochs 1e300", "1,000,000"),
        ("--timeout 1e300", "1,000,000,000"),
    ],
)
def test_a_flag(command, flags, limit):
    status, printed = command(f"{TRAIN} {flags}")
    assert status == 2 and limit in printed


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", f"data: {DEEP}"),
        ("a.yaml", "data: " + "[" * 400_000),
        ("a.toml", f"data = {DEEP}"),
        ("a.json", f'{{"data": {DEEP}}}'),
        ("a.json", f'{{"data": {DEEP[4800:5200]}}}'),
        ("a.yaml", ALIASES),
        ("a.yaml", MERGES),
        ("a.yaml", gzip.compress(b" " * 10**7) * 500),
    ],
    ids=range(8),
)
def test_a_config_file(command, name, content):
    status, printed = command(f"train {name}", **{name: content})
    assert status == 2 and ("limit of" in printed or "100 levels" in printed)


@pytest.mark.parametrize(
    "entry",
    [f'"a": {DEEP}', f'"a": {DEEP[4500:5500]}', '"num_hidden_layers": 1000000000'],
    ids=range(3),
)
def test_a_models_configuration(command, entry):
    config = f'{{"model_type": "llama", {entry}}}'
    status, printed = command(f"{TRAIN} --model huge.json", huge_json=config)
    assert status == 2 and "limit of" in printed


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz", "a.csv.gz"])
@pytest.mark.parametrize("space", [b" ", b" " * 99 + b"\n"], ids=["spaces", "lines"])
def test_a_small_gzip_of_white_space(command, name, space):
    content = gzip.compress(space * (10**7 // len(space))) * 1000
    status, printed = command(f"data {name} --model model --skip-bad-rows", **{name: content})
    assert status == 2 and "limit of 16 MB" in printed


@pytest.mark.parametrize("turns", [2, 100_000])
def test_a_chat_of_15_mb_is_cut_to_its_row(command, turns):
    size = (15_000_000 - 40 * turns) // turns
    row = chat("q", *[("word " * size)[:size]] * (turns - 1))
    status, printed = command("data a.jsonl --model model", a_jsonl=json.dumps(row))
    tokens = 1 + sum(2 + len(message["content"]) for message in row["messages"])
    assert status == 0 and f"losing {tokens - 1024:,} tokens" in printed


def test_a_reply_of_100_000_marked_parts(command):
    parts = [{"type": "text", "text": "ab", "train": bool(n % 2)} for n in range(100_000)]
    row = json.dumps(chat("q", {"content": parts}))
    status, printed = command("data a.jsonl --model model", a_jsonl=row)
    assert status == 0 and "of which 509 " in printed


def test_too_many_messages_in_pythons_spelling(command):
    row = json.dumps({"messages": repr(chat(*"qa" * 100_000)["messages"])})
    status, printed = command("data a.jsonl --model model", a_jsonl=row)
    assert status == 2 and "limit of 20,000 objects" in printed


def test_too_many_replies_in_one_row(command):
    row = json.dumps(chat(*"qa" * 20_000))
    status, printed = command("data a.jsonl --model model --seq-len 1000000", a_jsonl=row)
    assert status == 2 and "limit of 2,000 replies" in printed


def test_a_table_of_200_000_columns(command):
    header = ",".join(["text", *(f"c{n}" for n in range(200_000))])
    status, printed = command(
        "data a.csv --model model", a_csv=header + ("\nab" + ",1" * 200_000) * 3
    )
    assert status == 0 and "3 read" in printed


@pytest.mark.parametrize(
    "words", ["data NAME --model model", "inspect NAME", "train NAME", f"{TRAIN} --eval-data NAME"]
)
def test_a_files_name_cannot_reach_the_terminal(command, words):
    status, printed = command(words.replace("NAME", "\x1b]0;x\x07\x9b2J.jsonl"))
    assert status == 2 and r"\x1b]0;x\x07\x9b2J" in printed
    assert printed.replace("\n", "").isprintable()
