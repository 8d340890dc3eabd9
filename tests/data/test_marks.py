"""What data says about its own loss is obeyed, or refused."""

import json
import re

import numpy as np
import pytest

from shardwise import UsageError
from tests.data.helpers import chat, shown, texts
from tests.tokenizer import TEMPLATES, merging_tokenizer, without_markers

MARKS = [
    *[(key, 0, 1) for key in ("weight", "loss_scale", "step_loss_mask")],
    *[(key, False, True) for key in ("train", "training", "loss")],
    ("loss_weight", 0.0, 1.0),
    ("masked", True, False),
    ("Train", "false", "true"),
]


def trained(dataset, tokenizer=None):
    return re.findall("(?s)«(.*?)»", "".join(shown(dataset, tokenizer)))


def part(text, **marks):
    return {"type": "text", "text": text, **marks}


def between(start, last, train):
    return {"begin_offset": start, "end_offset": last, "train": train}


@pytest.mark.parametrize(("key", "off", "on"), MARKS)
def test_a_reply_or_a_part_that_is_turned_off_carries_no_loss(load, key, off, on):
    row = chat("q", {"content": "a", key: off}, "q", {"content": "b", key: on})
    assert trained(load([row])) == ["b<|end|>"]
    parts = [part("ab"), part("cd", **{key: off}), part("ef", **{key: on})]
    assert trained(load([chat("q", {"content": parts})])) == ["ab", "ef<|end|>"]
    assert trained(load([chat("q", {"content": parts, key: off})])) == ["ef<|end|>"]
    assert trained(load([{"prompt": "q", "completion": parts}], chat_template="none")) == [
        *("ab", "ef<|end|>")
    ]
    with pytest.raises(UsageError, match="must be 0 or 1"):
        load([chat("q", {"content": "a", key: 0.5})])


@pytest.mark.parametrize("key", ["train_detail", "training_detail"])
def test_ranges_of_characters_include_their_ends(load, key):
    ranges = [between(0, 1, True), between(2, 3, False), between(5, 99, True)]
    reply = {"content": "abcdefg", key: ranges}
    assert trained(load([chat("q", reply)])) == ["ab", "fg<|end|>"]
    overlapping = reply | {key: [between(1, 5, False), between(0, 6, True)]}
    assert trained(load([chat("q", overlapping)])) == ["a", "g<|end|>"]
    off = reply | {key: [between(0, 6, False)]}
    assert trained(load([chat("q", off, "q", reply | {"train": False}, "q", "z")])) == ["z<|end|>"]
    for wrong in (between(9, 12, True), between(3, 2, True), {"begin_offset": 0}):
        with pytest.raises(UsageError, match="range"):
            load([chat("q", reply | {key: [wrong]})])


@pytest.mark.parametrize("style", TEMPLATES)
@pytest.mark.parametrize("texts", [("yes ", "no ", "the"), ("yes", " no", " the")])
def test_a_token_that_takes_a_space_from_its_neighbour_goes_with_its_word(load, style, texts):
    tokenizer = merging_tokenizer(without_markers(TEMPLATES[style]))
    reply = {"content": [part(text, train="no" not in text) for text in texts]}
    row = chat("no", reply, "no", reply, system="no")
    found = "|".join(trained(load([row], tokenizer=tokenizer), tokenizer))
    assert (found.count("yes| the"), found.count("no")) == (2, 0)


def test_white_space_that_a_token_shares_with_a_trained_part_is_trained(load):
    tokenizer = merging_tokenizer(TEMPLATES["chatml"], metaspace=True)
    reply = {"content": [part("yes\n"), part("\nno", train=False)]}
    assert trained(load([chat("q", reply)], tokenizer=tokenizer), tokenizer)[0] == "yes\n\n"


def test_marks_in_reasoning(load):
    tokenizer = merging_tokenizer(TEMPLATES["qwen3"])
    for reply in (
        {"content": "a", "reasoning_content": [part("x", train=False), part("y")]},
        {"content": "a", "thinking": "xy", "reasoning_training_detail": [between(1, 1, True)]},
        {"content": [part("<think>\n"), part("x", train=False), part("y\n</think>\n\na")]},
    ):
        found = trained(load([chat("q", reply, "q", reply)], tokenizer=tokenizer), tokenizer)
        assert found == ["a<|im_end|>", "<think>\n", "y\n</think>\n\na<|im_end|>"]


def test_a_marked_part_that_cannot_be_found_is_refused(load, tokenizer):
    template = tokenizer.chat_template.replace("message.content", "message.content | tojson")
    reply = {"content": [part("bad", train=False), part("\ngood")]}
    with pytest.raises(UsageError, match="cannot tell where"):
        load([chat("q", reply)], chat_template=template)
    reply = {
        "content": [part("a"), {"type": "tool_call", "value": '{"name": "f"}', "train": False}]
    }
    with pytest.raises(UsageError, match="only some of a reply"):
        load([chat("q", reply)])


def test_loss_on_a_prompt_where_the_format_defines_it(load):
    dataset = load([chat({"content": "ask", "train": True}, "a")])
    assert (trained(dataset), dataset.report.counts["trained_prompt"]) == (["ask", "a<|end|>"], 1)
    assert trained(load([chat({"content": "ask", "weight": 1}, "a")])) == ["a<|end|>"]


@pytest.mark.parametrize(
    "columns",
    [{"label": False}, {"kto_tag": False}, {"Weight": 0}, {"loss": False}, {"masked": True}],
)
def test_a_row_marked_as_bad_is_left_out_and_said(load, columns):
    good = {key: not value for key, value in columns.items()}
    dataset = load([chat("q", "bad", **columns), chat("q", "good", **good)])
    assert trained(dataset) == ["good<|end|>"]
    assert "marks them as bad: 1 (first: " in str(dataset.report)


def test_a_label_in_a_table_or_beside_text(load):
    table = "prompt,completion,label\nq,bad,FALSE\nq,good,TRUE\nq,math,algebra"
    assert trained(load(table, "a.csv")) == ["good<|end|>", "math<|end|>"]
    answers = "prompt,completion,label\nq,No,No\nq,False,false\nq,0,0"
    assert len(trained(load(answers, "a.csv"))) == 3
    assert trained(load([chat("q", {"content": [part("a", label=False), part("b")]})])) == [
        "b<|end|>"
    ]
    assert len(trained(load([{"text": "ab", "label": 0}, {"text": "cd", "label": False}]))) == 2


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (chat("q", "a", "q"), {"chosen": {"from": "gpt", "value": "b"}, "rejected": "c"}),
        (chat("q", "a"), {"rejected_response": "b"}),
        (chat("<image>q", "a"), {"images": ["a.png"]}),
        (chat("q", "a"), {"label": 0}),
        (chat("q", "a"), {"label": "rejected"}),
        (chat("q", "a"), {"weight": 0.5}),
        (chat("q", "a", "q"), {"response": "b"}),
        ({"text": "ab"}, {"labels": [-100, 98]}),
        ({"instruction": "q", "output": "a"}, {"audios": "a.wav"}),
    ],
)
def test_a_column_that_changes_a_rows_meaning_is_refused_until_it_is_ignored(load, row, columns):
    with pytest.raises(UsageError, match=f"line 1: .*--ignore-column {next(iter(columns))}"):
        load([row | columns])
    expected = load([row]).fingerprint
    assert load([row | columns], ignore_column=tuple(columns)).fingerprint == expected
    assert load([row | dict.fromkeys(columns)]).fingerprint == expected


def test_one_side_of_a_pair_can_be_chosen(load):
    chosen, rejected = (chat("q", answer)["messages"] for answer in "ab")
    row = {"chosen": chosen, "rejected": rejected, "images": []}
    assert trained(load([row], messages_column="chosen")) == ["a<|end|>"]
    assert trained(load([row | {"messages": chosen}])) == ["a<|end|>"]


MESSAGES = chat("q", "a")["messages"]


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda x: json.dumps(json.dumps(x))])
def test_a_chat_that_is_spelled_out_in_a_cell_is_never_literal_text(load, spell):
    expected = shown(load([chat("q", "a")]))
    for prompt, completion in (
        (MESSAGES[:1], MESSAGES[1:]),
        ({"messages": MESSAGES[:1]}, MESSAGES[1]),
    ):
        assert shown(load([{"prompt": spell(prompt), "completion": spell(completion)}])) == expected
    with pytest.raises(UsageError, match="--messages-column text"):
        load([{"text": spell(MESSAGES)}])
    with pytest.raises(UsageError, match="as text or as turns"):
        load([{"prompt": "q", "completion": spell(MESSAGES)}])
    assert texts(load([{"text": spell(MESSAGES)}], text_column="text")) == [spell(MESSAGES)]


def test_a_spelled_chat_that_is_cut_off_is_refused_and_a_quoted_one_is_text(load):
    spelled = json.dumps(MESSAGES[:1])
    with pytest.raises(UsageError, match="not valid JSON"):
        load([{"prompt": spelled[:-3], "completion": "a"}])
    assert texts(load([{"prompt": f"{spelled} OK? [y/n]", "completion": "y"}]))[0].startswith("[{")
    assert load([{"prompt": spelled, "completion": "a"}]).report.counts["spelled"] == 1


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_numpys_printed_form_is_refused(load, column):
    cell = np.array(chat("q" * 70, "a", "q")["messages"])
    with pytest.raises(UsageError, match="NumPy's printed form"):
        load(f'{column},completion\n"{cell}",a', "a.csv")
