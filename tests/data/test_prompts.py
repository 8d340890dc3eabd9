"""Each trained reply follows the prompt that inference would give it, and tools are a server's."""

import itertools
import json
import re

import pytest

from shardwise import UsageError
from tests.data.helpers import chat, shown
from tests.data.test_masks import AWKWARD, awkward_chats
from tests.tokenizer import TEMPLATES, merging_tokenizer, without_markers

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "Oslo"}
REAL = ["qwen2_5", "qwen3", "llama3_1", "gptoss", "mistral_nemo", "hermes3_tool_use"]


def call(arguments=ARGUMENTS, name="weather"):
    function = {"name": name, "arguments": arguments}
    return {"id": "abcdefghi", "type": "function", "function": function}


def with_call(reply=None, result=None, tools=TOOLS):
    messages = [
        {"role": "user", "content": "Rain?"},
        reply or {"role": "assistant", "content": "", "tool_calls": [call()]},
        result or {"role": "tool", "content": "wet", "tool_call_id": "abcdefghi"},
        {"role": "assistant", "content": "It rains."},
        {"role": "user", "content": "Thanks."},
        {"role": "assistant", "content": "Welcome."},
    ]
    return {"messages": messages, "tools": tools}


@pytest.fixture
def real(outside_data):
    """A tokenizer with a released model's template."""

    def tokenizer(name):
        text = (outside_data / "templates" / f"{name}.jinja").read_text()
        made = merging_tokenizer(text)
        made.add_tokens(sorted(set(re.findall(r"<[|\uff5c][^<>' ]+[|\uff5c]>", text))))
        return made

    return tokenizer


def replies(dataset, tokenizer):
    """For each trained stretch, all the text before it and its own."""
    return sorted(
        (re.sub("[«»]", "", text[: found.start()]), found[1])
        for text in shown(dataset, tokenizer)
        for found in re.finditer("(?s)«(.*?)»", text)
    )


def prompts(tokenizer, row, **variables):
    messages = row["messages"]
    return sorted(
        tokenizer.apply_chat_template(
            messages[:turn],
            row.get("tools"),
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
        for turn, message in enumerate(messages)
        if message["role"] == "assistant"
    )


@pytest.mark.parametrize(
    ("style", "marked"), [*itertools.product(["mistral", "open_think"], [0, 1]), ("qwen3", 0)]
)
def test_with_any_template_and_awkward_text(load, style, marked):
    tokenizer = merging_tokenizer(TEMPLATES[style] if marked else without_markers(TEMPLATES[style]))
    options = {"template_option": ("enable_thinking=false",)} if style == "qwen3" else {}
    plain = [text for text in AWKWARD if text.strip() and text == text.strip()]
    for row in awkward_chats(25, plain):
        found = replies(load([row], tokenizer=tokenizer, **options), tokenizer)
        assert [before for before, _ in found] == prompts(tokenizer, row, enable_thinking=False)
        said = [m["content"] for m in row["messages"] if m["role"] == "assistant"]
        form = {"mistral": "{}</s>", "open_think": "\n</think>\n\n{}<|im_end|>"}
        expected = map(form.get(style, "{}<|im_end|>").format, said)
        assert sorted(text for _, text in found) == sorted(expected)


@pytest.mark.parametrize("name", REAL)
def test_released_templates_with_a_call_before_the_last_question(load, real, name):
    tokenizer, row = real(name), with_call()
    row["messages"].insert(0, {"role": "system", "content": "Be brief."})
    found = replies(load([row], tokenizer=tokenizer, seq_len=4096), tokenizer)
    assert [before for before, _ in found] == prompts(tokenizer, row)
    for word in ("Oslo", "It rains.", "Welcome."):
        assert sum(word in text for _, text in found) == 1


def test_gpt_oss_learns_its_analysis_before_a_call_and_stops_after_one(load, real):
    tokenizer, row = real("gptoss"), with_call(calling(call(), thinking="Ask first."))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|call|>", "<|return|>", "<|end|>"]})
    dataset = load([row], tokenizer=tokenizer, seq_len=4096)
    found = replies(dataset, tokenizer)
    assert [before for before, _ in found] == prompts(tokenizer, row)
    assert sum("Ask first." in text for _, text in found) == 1
    assert tokenizer.convert_ids_to_tokens(dataset.report.stop_ids) == ["<|return|>", "<|call|>"]


def test_mistral_nemo_sees_its_system_prompt_before_every_reply(load, real):
    tokenizer = real("mistral_nemo")
    dataset = load([chat("q1", "a1", "q2", "a2", system="S")], tokenizer=tokenizer)
    assert shown(dataset, tokenizer) == [
        "<s>[INST]S\n\nq1[/INST]«a1</s>»",
        "<s>[INST]q1[/INST]a1</s>[INST]S\n\nq2[/INST]«a2</s>»",
    ]
    assert dataset.report.counts["apart"] == 1


@pytest.mark.parametrize(
    "reply", ["<think>\nwhy\n</think>\n\nso", {"content": "so", "reasoning_content": "why"}]
)
def test_r1_distill_learns_the_reasoning_that_its_template_never_prints(load, real, reply):
    tokenizer, row = real("deepseek_r1_distill"), chat("q1", reply, "q2", reply)
    dataset = load([row], tokenizer=tokenizer, template_option=("enable_thinking=true",))
    answer = "why\n</think>\n\nso<\uff5cend▁of▁sentence\uff5c>"
    expected = [(prompt, answer) for prompt in prompts(tokenizer, row, enable_thinking=True)]
    assert replies(dataset, tokenizer) == expected
    with pytest.raises(UsageError, match=r"has reasoning.*enable_thinking=true"):
        load([row], tokenizer=tokenizer)


def said(role, content):
    return {"role": role, "content": content, "tool_call_id": "abcdefghi"}


def calling(*calls, **fields):
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **fields}


def from_arrow(row):
    """With the nulls that a second tool's keys leave."""
    row = json.loads(json.dumps(row))
    row["tools"][0]["function"]["parameters"]["properties"] |= {"day": None}
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] |= {"day": None}
    return row


FLAT_CALL = {"name": "weather", "arguments": ARGUMENTS}
SPELLINGS = {
    "flat schema": with_call(tools=[FUNCTION]),
    "typed flat schema": with_call(tools=[{"type": "function", **FUNCTION}]),
    "schemas as text": with_call(tools=json.dumps([FUNCTION])),
    "input_schema": with_call(
        tools=[{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}]
    ),
    "functions": {"messages": with_call()["messages"], "functions": [FUNCTION]},
    "encoded twice": with_call(calling(call(json.dumps(json.dumps(ARGUMENTS))))),
    "flat call": with_call(calling(FLAT_CALL)),
    "arrow": from_arrow(with_call()),
    "roles": with_call(said("tool_call", json.dumps(FLAT_CALL)), said("tool_response", "wet")),
    "parts": with_call(
        said("assistant", [{"type": "tool_call", "value": json.dumps(FLAT_CALL)}]),
        said("tool", [{"type": "text", "value": "wet"}]),
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "hermes3_tool_use"])
def test_tools_in_other_spellings_give_the_clean_forms_tokens(load, real, name, spelling):
    tokenizer, clean = real(name), with_call()
    expected = tokenizer.apply_chat_template(clean["messages"], TOOLS, return_dict=False)
    dataset = load([SPELLINGS[spelling]], tokenizer=tokenizer, seq_len=4096)
    assert dataset.document(dataset.report.documents - 1)[0].tolist() == expected
    assert dataset.fingerprint == load([clean], tokenizer=tokenizer, seq_len=4096).fingerprint


def test_a_null_that_is_meant_stays(load):
    tokenizer = merging_tokenizer(TEMPLATES["qwen3"])
    schema = {"properties": {"city": {"type": "string", "default": None}}}
    row = with_call(
        calling(call({"city": None})), tools=[FUNCTION | {"parameters": schema, "strict": None}]
    )
    (text,) = shown(load([row], tokenizer=tokenizer), tokenizer)
    assert '"default": null' in text and '{"city": null}' in text
    row["messages"][0]["tool_calls"] = None
    assert '"arguments": {}' in shown(load([row], tokenizer=tokenizer), tokenizer)[0]


def test_calls_in_messages_of_their_own_join_the_reply_before(load):
    tokenizer, each = (
        merging_tokenizer(TEMPLATES["qwen3"]),
        said("tool_call", json.dumps(FLAT_CALL)),
    )
    apart = {"messages": [*chat("q", "Wait.")["messages"], each, each]}
    joined = chat("q", calling(call(), call(), content="Wait."))
    assert len(set(shown(load([apart, joined], tokenizer=tokenizer), tokenizer))) == 1


def test_a_template_that_wants_no_wrapper_gets_none(load):
    template = (
        "{% for t in tools %}{{ t.name }};{% endfor %}{% for m in messages %}<|user|>"
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.name }}{{ c.arguments | tojson }}"
        "{% endfor %}<|end|>{% endfor %}"
    )
    (text,) = shown(load([chat("q", calling(call()), tools=TOOLS)], chat_template=template))
    assert text == 'weather;<|user|>q<|end|><|user|>«weather{"city": "Oslo"}<|end|>»'


@pytest.mark.parametrize("name", ["lf_glaive_toolcall.json", "lf_v1_sft.jsonl"])
def test_llama_factorys_own_examples(load, real, outside_data, name):
    tokenizer = real("qwen2_5")
    content = (outside_data / "templates" / name).read_bytes()
    text = shown(load(content, name, tokenizer=tokenizer, seq_len=4096), tokenizer)[0]
    wrapped = '{"type": "function", "function": {"name": "search_recipes"'
    assert (wrapped if "glaive" in name else "«Hello! I am {{name}}") in text


@pytest.mark.parametrize(
    ("reply", "lost"),
    [
        ({"reasoning_content": "r", "thinking": "other"}, "the reasoning"),
        ({"refusal": "No."}, "'refusal'"),
        ({"tool_plan": "First ask."}, "'tool_plan'"),
        ({"function_calls": "f(1)"}, "'function_calls'"),
        ({"reasoning_details": [{"text": "r"}]}, "'reasoning_details'"),
        ({"tools": TOOLS}, "'tools'"),
    ],
)
def test_a_field_that_the_template_does_not_print_makes_a_bad_row(load, reply, lost):
    tokenizer = merging_tokenizer(TEMPLATES["qwen3"])
    with pytest.raises(UsageError, match=f"would drop {lost} of message 2"):
        load([chat("q", {"content": "a", **reply})], tokenizer=tokenizer)


def test_every_tool_must_be_printed(load, tokenizer):
    template = "{{ tools[0] | tojson if tools }}" + tokenizer.chat_template
    row = chat("q", "a", tools=[FUNCTION, FUNCTION | {"name": "second"}])
    with pytest.raises(UsageError, match="would drop 'second' of 'tools'"):
        load([row], chat_template=template)
    with pytest.raises(UsageError, match="would drop 'tools'"):
        load([chat("q", "a", functions=[FUNCTION])])
    with pytest.raises(UsageError, match="no chat template, its tools"):
        load([{"prompt": "q", "completion": "a", "tools": TOOLS}], chat_template="none")


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "a", "thinking": "r"},
        {"content": [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}]},
        {"content": [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]},
        {"refusal": "a", "reasoning": {"text": "r"}},
    ],
)
def test_reasoning_reaches_the_template_under_the_key_that_it_reads(load, reply):
    tokenizer = merging_tokenizer(TEMPLATES["qwen3"])
    (text,) = shown(load([chat("q", reply)], tokenizer=tokenizer), tokenizer)
    assert text.endswith("«<think>\nr\n</think>\n\na<|im_end|>»\n")


def test_other_fields_that_go_unused_are_listed(load):
    row = chat(
        "q", {"content": "a", "lang": "en", "label": True}, chat_template_kwargs={"effort": "low"}
    )
    assert load([row]).report.unused_columns == ["messages.lang", "chat_template_kwargs.effort"]


@pytest.mark.parametrize("style", ["chatml", "gemma", "llama3"])
def test_text_that_a_template_made_ends_once(load, style):
    tokenizer = merging_tokenizer(TEMPLATES[style])
    text = tokenizer.apply_chat_template(chat("no", "yes")["messages"], tokenize=False)
    for each in (text, "<s>yes</s>\n"):
        (found,) = shown(load([{"text": each}], tokenizer=tokenizer), tokenizer)
        assert found == f"<s>«{each.removeprefix('<s>')}»"
