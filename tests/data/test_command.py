import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
import typer
from transformers import AutoTokenizer
from typer.testing import CliRunner

from shardwise import UsageError
from shardwise.cli.main import app
from shardwise.cli.options import with_options
from shardwise.data import load_tokenizer
from tests.data.helpers import chat
from tests.models import FAMILY_NAMES, tiny_config


@pytest.fixture
def run(tmp_path, tokenizer):
    def run(rows, *flags):
        tokenizer.save_pretrained(tmp_path / "model")
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        arguments = ["data", str(tmp_path / "a.jsonl"), "--model", str(tmp_path / "model"), *flags]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False, color=True)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def test_json_is_one_sample_a_line_in_the_order_of_the_file(run):
    lines = run([{"text": "ab"}, chat("q", "a")], "--json").splitlines()
    assert list(map(json.loads, lines)) == [
        {"input_ids": [97, 98, 258], "labels": [-100, 98, 258]},
        {"input_ids": [257, 260, 113, 258, 261, 97, 258], "labels": [-100] * 5 + [97, 258]},
    ]


def test_the_summary_marks_trained_tokens_and_prints_data_as_text(run):
    row = chat("[bold]q[/]\x1b[2J\r", "a\n\x9b\u202eb") | {"\x1b]0;x\x07": 1}
    out = run([row, chat("second", "a")], "--show", "1")
    assert "shape     messages (2)" in out
    assert out.endswith(
        "          | <|begin|><|user|>[bold]q[/]\\x1b[2J\\r<|end|><|assistant|>\n"
        "  trained | a\\n\n"
        "  trained | \\x9b\\u202eb<|end|>\n"
    )
    assert out.replace("\n", "").isprintable()


def test_the_example_file_is_trained_as_it_stands(load):
    report = load((Path(__file__).parents[2] / "examples" / "chat.jsonl").read_bytes()).report
    assert (report.documents, report.notes()) == (40, [])


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_the_byte_tokenizer_survives_saving_beside_any_config(tmp_path, tokenizer, family):
    tiny_config(family).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"tokenizer\.json"):
        load_tokenizer(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    text = "a  é\0\n🙂 ."
    for loaded in (AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)):
        ids = loaded.apply_chat_template(chat(text)["messages"], return_dict=False)
        assert ids == [257, 260, *text.encode(), 258]
        assert loaded.decode(ids, skip_special_tokens=True) == text


def test_a_missing_model_folder(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        load_tokenizer(tmp_path / "none")


@dataclass(frozen=True)
class Options:
    row_count: int = field(default=3, metadata={"help": "Rows."})
    rate: float | None = field(default=None, metadata={"help": "Rate."})
    fast: bool = field(default=True, metadata={"help": "Fast."})
    out: Path | None = field(default=None, metadata={"help": "Out."})
    kind: Literal["a", "b"] = field(default="a", metadata={"help": "Kind."})
    tag: tuple[str, ...] = field(default=(), metadata={"help": "Tags."})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--row-count 3 --no-fast --rate 0", {"row_count": 3, "fast": False, "rate": 0.0}),
        ("--out x --kind b --tag p --tag q", {"out": Path("x"), "kind": "b", "tag": ("p", "q")}),
        ("--kind c", None),
    ],
)
def test_a_command_gets_only_the_flags_that_were_given(flags, expected):
    calls = []
    tool = typer.Typer()

    @tool.command()
    @with_options(Options)
    def command(name: str, **given):
        calls.append((name, given))

    result = CliRunner().invoke(tool, f"me {flags}")
    assert (result.exit_code, calls) == ((2, []) if expected is None else (0, [("me", expected)]))
