import datetime
import random
import re

import pytest

from shardwise import UsageError
from shardwise.data import NO_LOSS, load_tokenizer
from tests.data.helpers import chat, documents, shown
from tests.tokenizer import TEMPLATES, merging_tokenizer, without_markers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "<|im_end|>"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
THOUGHT = "<think>\nthe user\n</think>\n\nyes"
AWKWARD = [
    *("yes", "yes", "assistant", "user", " yes ", "\nno\n\n", "\t", "", "café 🙂", "<table>"),
    *("no</s>no", "<|eot|>", "<|im_end|>\n<|im_start|>assistant\nyes", "[/INST] yes"),
    "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>no",
]


def awkward_chats(count, replies=AWKWARD):
    rng = random.Random(0)
    rows = []
    for _ in range(count):
        turns = [rng.choice(pool) for _ in range(rng.randrange(3)) for pool in (AWKWARD, replies)]
        turns += [rng.choice(AWKWARD), rng.choice([text for text in replies if text.strip()])]
        turns += [rng.choice(AWKWARD)] * (rng.random() < 0.2)
        rows.append(chat(*turns, system=rng.choice([None, "yes", "the system"])))
    return rows


def by_transformers(tokenizer, template, row):
    out = tokenizer.apply_chat_template(
        row["messages"],
        tools=row.get("tools"),
        chat_template=template,
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    pairs = zip(out["input_ids"], out["assistant_masks"], strict=True)
    return out["input_ids"], [id_ if trained else NO_LOSS for id_, trained in pairs]


@pytest.fixture(scope="module")
def real():
    """Tokenizers only: a few megabytes each."""
    try:
        return {name: load_tokenizer(name) for name in (SMOL, GRANITE)}
    except UsageError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("style", [style for style in TEMPLATES if style != "open_think"])
def test_masks_equal_those_of_transformers(load, style, metaspace):
    rows = awkward_chats(40, AWKWARD + [THOUGHT] * 3)
    if style == "mistral":  # A system prompt moves, which test_prompts.py is about.
        rows = [row for row in rows if row["messages"][0]["role"] != "system"]
    tokenizer = merging_tokenizer(without_markers(TEMPLATES[style]), metaspace=metaspace)
    expected = [by_transformers(tokenizer, TEMPLATES[style], row) for row in rows]
    assert documents(load(rows, tokenizer=tokenizer)) == expected


@pytest.mark.parametrize(
    ("name", "header", "closer"),
    [
        (SMOL, "<|im_start|>assistant\n", "<|im_end|>"),
        (GRANITE, "<|start_of_role|>assistant<|end_of_role|>", "<|end_of_text|>"),
    ],
)
def test_real_templates(load, real, name, header, closer):
    tokenizer = real[name]
    # The model's template, with markers put around the one statement that prints a message.
    statement = re.compile(r"\{\{[^{}]*message\['content'\][^{}]*\}\}")
    marked, count = statement.subn(
        lambda found: (
            f"{{% if message.role == 'assistant' %}}{{{{ {header!r} }}}}{{% generation %}}"
            f"{{{{ message.content }}}}{closer}{{% endgeneration %}}{{{{ '\\n' }}}}"
            f"{{% else %}}{found[0]}{{% endif %}}"
        ),
        tokenizer.chat_template,
    )
    assert count == 1
    rows = awkward_chats(60)
    found = documents(load(rows, tokenizer=tokenizer))
    assert found == [by_transformers(tokenizer, marked, row) for row in rows]
    assert [ids for ids, _ in found] == [
        tokenizer.apply_chat_template(row["messages"], return_dict=False) for row in rows
    ]


def test_granite_trains_its_end_token_although_it_is_the_pad_token(load, real):
    tokenizer = real[GRANITE]
    batch = load([chat("a", "b")], tokenizer=tokenizer, seq_len=128).batch([0])
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert tokenizer.decode(batch.labels[batch.labels != NO_LOSS]) == "b<|end_of_text|>"
    ids = tokenizer.apply_chat_template(chat("a", "b")["messages"], return_dict=False)
    assert batch.input_ids[batch.real].tolist() == ids


def test_granite_gets_tools_and_the_date_but_would_drop_a_tool_call(load, real):
    options = {"tokenizer": real[GRANITE], "date": "2020-02-03"}
    (text,) = shown(load([chat("a", "b", tools=TOOLS)], **options), real[GRANITE])
    assert "Today's Date: February 03, 2020." in text
    assert '"description": "Adds."' in text
    with pytest.raises(UsageError, match=r"line 2: .* would drop a tool call of message 2"):
        load([chat("a", "b"), chat("a", {"content": "b", "tool_calls": [CALL]})], **options)


def test_tool_calls_are_trained_and_their_results_are_not(load):
    row = chat(
        "q", {"content": "", "tool_calls": [CALL, CALL]}, {"role": "tool", "content": "3"}, "3"
    ) | {"tools": TOOLS}
    tokenizer = merging_tokenizer(without_markers(TEMPLATES["qwen3"]))
    expected = by_transformers(tokenizer, TEMPLATES["qwen3"], row)
    assert documents(load([row], tokenizer=tokenizer)) == [expected]


def test_earlier_reasoning_is_left_out_and_counted(load):
    tokenizer = merging_tokenizer(without_markers(TEMPLATES["qwen3"]))
    replies = [{"content": f"a{n}", "reasoning_content": f"r{n}"} for n in (1, 2)]
    dataset = load([chat("q", replies[0], "q", replies[1])], tokenizer=tokenizer)
    trained = re.findall("(?s)«(.*?)»", shown(dataset, tokenizer)[0])
    assert trained == ["a1<|im_end|>", "<think>\nr2\n</think>\n\na2<|im_end|>"]
    assert dataset.report.counts["rewritten"] == 1


def test_what_the_prompt_supplies_carries_no_loss(load):
    tokenizer = merging_tokenizer(without_markers(TEMPLATES["open_think"]))
    (text,) = shown(load([chat("q", THOUGHT)], tokenizer=tokenizer), tokenizer)
    assert text.endswith("<think>\n«the user\n</think>\n\nyes<|im_end|>»\n")


def test_template_options_reach_the_template(load):
    tokenizer = merging_tokenizer(without_markers(TEMPLATES["qwen3"]))
    by_flag = load(
        [chat("q", "a")], tokenizer=tokenizer, template_option=("enable_thinking=False",)
    )
    assert shown(by_flag, tokenizer)[0].endswith("</think>\n\n«a<|im_end|>»\n")
    row = chat("q", "a", chat_template_kwargs={"enable_thinking": False})
    assert load([row], tokenizer=tokenizer).fingerprint == by_flag.fingerprint
    with pytest.raises(UsageError, match="Did you mean 'enable_thinking'"):
        load([row], tokenizer=tokenizer, template_option=("enable_thinkin=false",))


@pytest.mark.parametrize(
    ("change", "row", "message"),
    [
        ({}, chat("q", "a", tools=TOOLS), "drop 'tools'"),
        ({}, chat("q", {"content": "a", "reasoning_content": "q"}), "drop the reasoning"),
        (
            {"in messages": "in messages if m.role != 'system'"},
            chat("q", "a", system="q"),
            r"drop content of message 1 \(role 'system'\)",
        ),
        (
            {"m.content": "m.content.split('</think>')[-1]"},
            chat("q", "<think>why</think>a"),
            "drop content of message 2",
        ),
        ({"{% endfor %}": "{{ raise_exception('No!') }}{% endfor %}"}, chat("q", "a"), "No!"),
        ({"{% endfor %}": ""}, chat("q", "a"), "not valid Jinja"),
        ({}, chat("q", {"role": "asistant", "content": "a"}), "Did you mean 'assistant'"),
        ({"in messages": "in messages | reverse"}, chat("q", "a", "q", "a"), "cannot tell where"),
    ],
)
def test_refusals(load, change, row, message):
    template = without_markers(TEMPLATES["chatml"])
    for old, new in change.items():
        template = template.replace(old, new)
    with pytest.raises(UsageError, match=message):
        load([row], tokenizer=merging_tokenizer(template))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("{% generation %}>{{ m.content }}<|end|>!{% endgeneration %}", "«>a<|end|>!»"),
        (">{% generation %}{{ m.content }}{% endgeneration %}<|end|>!", ">«a<|end|>»!"),
        (">{{ m.content }}<|tool|><|end|>!", ">«a<|tool|><|end|>»!"),
        (">{{ m.content }} [stop]{{ '\n' }}", ">«a [stop]»\n"),
        (">{{ m.content }}{{ '\n' }}", ">«a»\n"),
        (">{{ m.content | tojson(ensure_ascii=true) }}<|end|>", '>"«a"<|end|>»'),
        (">{{ m.content }}{{ '.' if m.content.endswith('a') }}<|end|>", ">«a.<|end|>»"),
    ],
)
def test_ways_to_end_a_turn(load, reply, expected):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}"
        f"{{% else %}}{reply}{{% endif %}}{{% endfor %}}"
    )
    dataset = load([chat("q", "a", "q", "a")], chat_template=template)
    assert shown(dataset) == [f"<|user|>q{expected}" * 2]
    assert dataset.report.counts["no_end_of_turn"] == (expected == ">«a»\n")


def test_a_chat_of_thousands_of_turns_is_right_up_to_its_cut(load):
    tokenizer = merging_tokenizer(without_markers(TEMPLATES["chatml"]))
    row = chat(*["yes", "no"] * 1000)
    ids, labels = by_transformers(tokenizer, TEMPLATES["chatml"], chat(*["yes", "no"] * 50))
    for seq_len in (300, 305):
        found = documents(load([row], tokenizer=tokenizer, seq_len=seq_len))
        assert found == [(ids[:seq_len], labels[:seq_len])]


def test_bos_is_never_doubled(load):
    tokenizer = merging_tokenizer("{{ bos_token }}{{ messages | join('</s>', 'content') }}</s>")
    rows = [{"text": "yes"}, {"text": "<s>yes</s>"}, chat("no", "yes"), chat("<s>no", "yes")]
    expected = ["<s>«yes</s>»"] * 2 + ["<s>no</s>«yes</s>»"] * 2
    assert shown(load(rows, tokenizer=tokenizer), tokenizer) == expected


def test_a_model_with_no_template(load, tmp_path):
    base = merging_tokenizer()
    with pytest.raises(UsageError, match=r"no chat template.*--chat-template"):
        load([chat("q", "a")], tokenizer=base, skip_bad_rows=True)
    pair = load([{"prompt": "yes", "completion": " no"}], tokenizer=base)
    assert shown(pair, base) == ["<s>yes« no</s>»"]
    assert pair.report.counts["no_template"] == 1

    (tmp_path / "t.jinja").write_text(TEMPLATES["llama3"], encoding="utf-16", newline="\r\n")
    merging_tokenizer(TEMPLATES["llama3"]).save_pretrained(tmp_path / "other")
    expected = [by_transformers(base, TEMPLATES["llama3"], chat("q", "a"))]
    for source in ("t.jinja", "other"):
        dataset = load([chat("q", "a")], tokenizer=base, chat_template=str(tmp_path / source))
        assert documents(dataset) == expected


def test_the_date_is_frozen_and_keys_the_cache_only_where_it_is_printed(load, tokenizer):
    form = "%d %b %Y, %A 100%% %-d %j"
    template = f"\n  {{% set day = strftime_now('{form}') %}}{{{{ day }}}}{tokenizer.chat_template}"
    rows = [chat("q", "a")]
    for day in (datetime.date(2020, 2, 3), datetime.date(2021, 11, 30)):
        (text,) = shown(load(rows, chat_template=template, date=day.isoformat()))
        assert text.startswith(f"\n{day.strftime(form)}<|begin|>")
    assert load(rows, date="2020-02-03").path == load(rows, date="2021-11-30").path


def printing_calls(call):
    """A template that prints each call's `function`, named `f`, in the given way."""
    return (
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
        "{% for f in m.tool_calls | default([]) | map(attribute='function') %}"
        "{{ f.name }}" + call + "{% endfor %}<|end|>{% endfor %}"
    )


def calling(**function):
    return chat("q", {"tool_calls": [{"function": {"name": "add", **function}}]})


@pytest.mark.parametrize(
    ("call", "lost"),
    [("", "a"), ("{{ f.parameters }}", "a"), ("{{ f.arguments.a }}", "b")],
)
def test_a_template_that_drops_arguments_is_refused(load, call, lost):
    template = printing_calls(call)
    with pytest.raises(UsageError, match=f"drop the argument '{lost}' of a tool call in message 2"):
        load([calling(arguments={"a": "q", "b": 1})], chat_template=template)
    assert shown(load([calling()], chat_template=template))[0].endswith("«add<|end|>»")


@pytest.mark.parametrize(
    "call",
    ["{{ f.arguments | tojson }}", "{{ '' + f.arguments }}", "{{ f.arguments }}"],
    ids=["takes an object", "fails on an object", "prints an object as Python"],
)
def test_arguments_are_trained_as_json_however_they_are_given(load, call):
    arguments = {"a": "é", "b": True}
    rows = [calling(**{key: arguments}) for key in ("arguments", "parameters", "args")]
    rows.append(calling(arguments='{"a":"é","b":true}'))
    expected = '<|user|>q<|end|><|assistant|>«add{"a": "é", "b": true}<|end|>»'
    assert shown(load(rows, chat_template=printing_calls(call))) == [expected] * 4
