import json

import pytest

from shardwise import UsageError
from tests.data.helpers import chat, shown
from tests.tokenizer import TEMPLATES, merging_tokenizer

EXPECTED = "<|begin|><|system|>s<|end|><|user|>q\n\ni<|end|><|assistant|>«42<|end|>»"
MESSAGES = chat("q\n\ni", "42", system="s")["messages"]
PARTS = [{"type": "text", "text": "q\n"}, {"Type": "Text", "Text": "\ni"}]
SHAREGPT = [{"from": "human", "value": "q\n\ni"}, {"from": "gpt", "value": "42"}]


@pytest.mark.parametrize(
    ("row", "options", "shape"),
    [
        ({"messages": MESSAGES, "prompt": "other", "text": "other"}, {}, "messages"),
        (MESSAGES, {}, "messages"),
        ({"messages": json.dumps(MESSAGES)}, {}, "messages"),
        ({"messages": repr(MESSAGES)}, {}, "messages"),
        (chat({"content": PARTS}, {"content": 42, "tool_calls": None}, system="s"), {}, "messages"),
        (
            {"Messages ": [{"Role": m["role"].upper(), "CONTENT": m["content"]} for m in MESSAGES]},
            {},
            "messages",
        ),
        ({"messages": MESSAGES, "tools": float("nan")}, {}, "messages"),
        ({"conversations": SHAREGPT, "system": "s"}, {}, "ShareGPT"),
        ({"instruction": "q", "input": "i", "output": "42", "system": "s"}, {}, "Alpaca"),
        ({"instruction": "q", "context": "i", "response": 42, "system": "s"}, {}, "Alpaca"),
        ({"prompt": MESSAGES[:2], "completion": MESSAGES[2:]}, {}, "prompt and completion"),
        (
            {"messages": None, "system": "s", "prompt": "q\n\ni", "completion": "42"},
            {},
            "prompt and completion",
        ),
        ({"dialog": MESSAGES, "messages": 1}, {"messages_column": "Dialog"}, "messages"),
        (
            {"Q": "q", "More Info": "i", "text": "42", "who": "s"},
            {
                "prompt_column": "q",
                "input_column": "More Info",
                "completion_column": "text",
                "system_column": "who",
            },
            "prompt and completion",
        ),
    ],
)
def test_every_shape_gives_the_same_tokens(load, row, options, shape):
    dataset = load([row, row], **options)
    assert shown(dataset) == [EXPECTED] * 2
    assert dataset.report.shapes == {shape: 2}


def test_text_column_wins_over_other_shapes(load):
    dataset = load([{"body": "abc", "prompt": "q", "completion": "a"}], text_column="body")
    assert shown(dataset) == ["a«bc<|end|>»"]
    assert dataset.report.unused_columns == ["prompt", "completion"]


def test_replies_inside_the_prompt_carry_no_loss(load):
    messages = chat("a", "b", "c", "d")["messages"]
    rows = [
        {"prompt": messages[:3], "completion": messages[3:]},
        {"history": [["a", "b"]], "instruction": "c", "input": float("nan"), "output": "d"},
    ]
    expected = (
        "<|begin|><|user|>a<|end|><|assistant|>b<|end|><|user|>c<|end|><|assistant|>«d<|end|>»"
    )
    assert shown(load(rows)) == [expected] * 2


def test_tool_calls_in_three_spellings(load):
    function = {"name": "add", "arguments": {"a": 1}}
    result = {"role": "tool", "content": "1"}
    turns = [("human", "q"), ("function_call", json.dumps(function)), ("observation", "1")]
    rows = [
        chat("q", {"tool_calls": [{"function": function}]}, result),
        chat("q", {"tool_calls": [{"function": {**function, "arguments": '{"a":1}'}}]}, result),
        {"conversations": [{"from": role, "value": value} for role, value in turns]},
    ]
    tokenizer = merging_tokenizer(TEMPLATES["qwen3"])
    (text,) = set(shown(load(rows, tokenizer=tokenizer), tokenizer))
    assert f"«<tool_call>{json.dumps(function)}</tool_call><|im_end|>»" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "q", "answer": "a"}', "'question', 'answer'. Expected .* --prompt-column"),
        ('{"instruction": "q", "text": "t"}', "Expected 'text'"),
        ('{"text": null}', "'text' to be text, but found null"),
        ('{"text": NaN}', "'text' to be text, but found nan"),
        ('{"text": "a", "Text": "b"}', "'text' appears twice"),
        ('{"text": "a", "text": "b"}', "'text' appears twice"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"text": "a"', "not valid JSON"),
        ("7", "the row to be an object"),
        pytest.param('{"text":' + "[" * 100_000, "JSON", id="deep"),
        ('{"messages": "hello"}', "'messages' to be a list"),
        ('{"messages": [{"role": "user"}]}', "message 1 to have 'role' and 'content'"),
        (json.dumps(chat("q", {"content": {"value": 3}})), "to be text"),
        (json.dumps(chat("q", {"content": [{"title": "T", "text": "a"}]})), "to be text"),
        (json.dumps(chat("q", "a", {"role": "tool_call", "content": ""})), "holds no call"),
        (json.dumps(chat("q", {"tool_calls": [{"name": "f", "with": 1}]})), "have 'arguments'"),
        (json.dumps(chat([{"type": "image"}], "a")), "part of type 'image'"),
        (json.dumps(chat("q", {"content": "a", "weight": 0.5})), "must be 0 or 1"),
        (json.dumps(chat("q", "a", system="s") | {"system": "t"}), "two system prompts"),
    ],
)
@pytest.mark.parametrize("number", [1, 3])
def test_a_bad_row_is_named_or_skipped(load, line, message, number):
    lines = ['{"text": "ab"}', "", '{"text": "cd"}']
    lines.insert(number - 1, line)
    with pytest.raises(UsageError, match=rf"data\.jsonl, line {number}: .*{message}"):
        load("\n".join(lines))
    report = load("\n".join(lines), skip_bad_rows=True).report
    assert (report.documents, report.counts["skipped"]) == (2, 1)
    assert f"line {number}" in str(report)


def test_a_misspelt_column_option_is_refused(load):
    row = {"prompt": "q", "completion": "a", "body": "b"}
    with pytest.raises(UsageError, match="Did you mean 'body'"):
        load([row], text_column="bdy")
    with pytest.raises(UsageError, match="--input-column is 'bdy'"):
        load([row], input_column="bdy")


def test_cut_empty_and_untrainable_samples_are_counted(load):
    rows = [
        chat("q", "a"),
        chat("q", "a" * 30),
        chat("q" * 30, "a"),
        chat("q"),
        chat("q", " "),
        chat(),
        {"text": " \n"},
        chat("", "a"),
    ]
    report = load(rows, seq_len=20).report
    counts = {event: count for event, count in report.counts.items() if count}
    assert counts == {"cut": 2, "nothing_to_learn": 2, "empty": 3, "no_prompt": 1}
    assert (report.samples, report.documents, report.cut_tokens) == (8, 3, 2 * 16)
    assert (report.tokens, report.trained_tokens) == (7 + 20 + 6, 2 + 15 + 2)
    assert report.lengths == {"shortest": 6, "median": 7, "95th percentile": 20, "longest": 20}
    with pytest.raises(UsageError, match=r"(?s)nothing to train on.*--seq-len 20"):
        load(rows[2:7], seq_len=20)
