"""Preference pairs, in each library's spelling."""

import pytest

from shardwise import UsageError
from tests.data.helpers import chat, shown

Q, GOOD, BAD = chat("q", "good")["messages"] + chat("q", "bad")["messages"][1:]
PAIR = [f"<|begin|><|user|>q<|end|><|assistant|>«{answer}<|end|>»" for answer in ("good", "bad")]
SPELLINGS = {
    "trl": {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
    "trl, text": {"prompt": "q", "chosen": "good", "rejected": "bad"},
    "trl, implicit": {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
    "ultrafeedback": {
        "prompt": "q",
        "chosen": [Q, GOOD],
        "rejected": [Q, BAD],
        "messages": [Q, GOOD],
    },
    "repeated in messages": {"chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]},
    "llama-factory, alpaca": {"instruction": "q", "input": "", "chosen": "good", "rejected": "bad"},
    "llama-factory, sharegpt": {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "openai": {
        "input": {"messages": [Q], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "ms-swift": {"messages": [Q, GOOD], "rejected_response": "bad"},
    "ms-swift, messages": {"messages": [Q, GOOD], "rejected_messages": [Q, BAD]},
    "ms-swift, query": {"query": "q", "response": "good", "rejected_response": "bad"},
    "orca": {"system": "", "question": "q", "chosen": "good", "rejected": "bad"},
    "distilabel": {"input": "q", "Chosen": "good", "Rejected": "bad"},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_pair(load, name):
    dataset = load([SPELLINGS[name]], objective="dpo")
    assert shown(dataset) == PAIR
    assert len(dataset) == 1


def test_columns_can_be_named_and_a_table_can_spell_out_the_messages(load):
    table = f'ask,a,b\nq,"{[Q, GOOD]}","{[Q, BAD]}"\n'
    names = {"prompt_column": "ask", "chosen_column": "a", "rejected_column": "b"}
    assert shown(load(table, "data.csv", objective="dpo", **names)) == PAIR


def test_replies_in_the_prompt_carry_no_loss(load):
    before = chat("a", "b", "c", system="s")["messages"]
    chosen, _ = shown(
        load([{"chosen": [*before, GOOD], "rejected": [*before, BAD]}], objective="dpo")
    )
    assert chosen.endswith("<|assistant|>b<|end|><|user|>c<|end|><|assistant|>«good<|end|>»")
    assert chosen.count("«") == 1


def test_openais_tools_reach_the_template(load):
    tool = {"type": "function", "function": {"name": "clock", "parameters": {}}}
    row = SPELLINGS["openai"] | {"input": {"messages": [Q], "tools": [tool]}}
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    assert all(
        "clock" in text for text in shown(load([row], objective="dpo", chat_template=template))
    )


def test_transcripts_are_cut_where_they_part_and_get_no_template(load):
    row = {"chosen": "Human: hi Assistant: yes", "rejected": "Human: hi Assistant: no"}
    expected = [f"Human: hi Assistant:« {word}<|end|>»" for word in ("yes", "no")]
    assert shown(load([row], objective="dpo")) == expected


def test_an_empty_answer_is_its_end_of_turn(load):
    dataset = load([{"prompt": "q", "chosen": "good", "rejected": ""}], objective="dpo")
    assert shown(dataset)[1] == "<|begin|><|user|>q<|end|><|assistant|>«<|end|>»"


def test_a_pair_is_cut_and_left_out_as_one(load):
    rows = [
        {"prompt": "too long a prompt", "chosen": "a", "rejected": "b"},
        {"prompt": "q", "chosen": "x" * 20, "rejected": "y"},
    ]
    dataset = load(rows, objective="dpo", seq_len=10)
    assert [text.partition("«")[2] for text in shown(dataset)] == ["xxxxx»", "y<|end|>»"]
    assert (dataset.report.counts["cut"], dataset.report.counts["nothing_to_learn"]) == (2, 1)
    assert dataset.batch([0]).position_ids[0, :17].tolist() == [*range(10), *range(7)]


@pytest.mark.parametrize(
    ("rows", "objective", "message"),
    [
        ([chat("q", "a")], "dpo", "no preference pair"),
        ([SPELLINGS["trl"]], "sft", "--objective dpo"),
        ([SPELLINGS["ms-swift"]], "sft", "--objective dpo"),
        ([{"ask": "q", "chosen": "good", "rejected": "bad"}], "dpo", "--prompt-column"),
        ([{"ask": "q", "chosen": "Paris", "rejected": "Prague"}], "dpo", "--prompt-column"),
        ([{"prompt": None, "chosen": "It is a", "rejected": "It is b"}], "dpo", "'prompt' is null"),
        ([{"prompt": [Q, GOOD], "chosen": "a", "rejected": "b"}], "dpo", "ends in a reply"),
        ([SPELLINGS["trl"] | chat("q", "good", system="s")], "dpo", "that 'prompt' lacks"),
        ([{"prompt": "q", "chosen": None, "rejected": "bad"}], "dpo", "'chosen' to be text"),
        ([{"prompt": "z", "chosen": [Q, GOOD], "rejected": [Q, BAD]}], "dpo", "not the prompt"),
        ([{"chosen": [Q, GOOD], "rejected": chat("z", "b")["messages"]}], "dpo", "may differ only"),
        ([SPELLINGS["trl"], chat("q", "a")], "own", "line 2: .*cannot be trained on together"),
    ],
)
def test_what_is_no_clear_pair_is_refused(load, rows, objective, message):
    with pytest.raises(UsageError, match=message):
        load(rows, objective=objective)
