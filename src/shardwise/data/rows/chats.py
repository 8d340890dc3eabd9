"""Making a chat of a row's cells."""

import re
from typing import Any

from shardwise.data.columns import COMPLETIONS, Columns
from shardwise.data.options import SIDES
from shardwise.data.read.json_file import parse_json
from shardwise.data.records import BadRow, brief, without_nulls
from shardwise.data.rows.messages import Turn, read_turn, read_turns
from shardwise.data.rows.tools import read_tools, without_foreign_nulls
from shardwise.data.rows.values import as_list, as_text, fold_keys, is_absent, unpacked
from shardwise.data.samples import Chat, Stretch

_OPENS_LIKE_MESSAGES = re.compile(
    r"""\s*(array\(|\{\s*['"](messages|conversations)['"]\s*:\s*)?\[?\s*\{\s*['"]"""
)
_SPEAKER = re.compile(
    r"""(?i)['"](role|from)['"]\s*:\s*['"](system|developer|user|human|assistant|gpt|model|tool)"""
)
_WORDS = re.compile(r"""(?i)['"](content|value|tool_calls|parts)['"]\s*:""")


def read_chat(cells: dict[str, Any], columns: Columns) -> Chat:
    if "messages" in cells:
        return chat_of([], messages_of(cells, columns), cells, columns)
    prompt = prompt_of(cells, columns)
    return chat_of(prompt, turns_of(cells, columns, "completion", "assistant"), cells, columns)


def messages_of(cells: dict[str, Any], columns: Columns) -> list[Turn]:
    if cells["messages"] is None:
        raise BadRow(f"expected {columns.used['messages']!r} to be a list, but found null.")
    return read_turns(cells["messages"], repr(columns.used["messages"]))


def prompt_of(cells: dict[str, Any], columns: Columns) -> list[Turn]:
    turns = _history(cells.get("history")) + turns_of(cells, columns, "prompt", "user")
    if extra := _optional_text(cells, columns, "input"):
        prompt = turns[-1].message["content"]
        turns[-1].message["content"] = f"{prompt}\n\n{extra}" if prompt else extra
    return turns


def chat_of(context: list[Turn], rest: list[Turn], cells: dict[str, Any], columns: Columns) -> Chat:
    """The replies in `context` carry no loss."""
    if system := _optional_text(cells, columns, "system"):
        context = _system_turn(system, context + rest) + context
    turns, variables = context + rest, _variables(cells)
    trained = [len(context) + index for index, turn in enumerate(rest) if turn.is_trained]
    stretches = tuple(
        Stretch(index, *each)
        for index, turn in enumerate(turns)
        if index >= len(context) or not turn.is_trained
        for each in turn.stretches
    )
    messages = [without_foreign_nulls(turn.message, variables.get("tools") or []) for turn in turns]
    has_prompt = "prompt" in columns.used and columns.used["prompt"] != "instruction"
    is_spelled = any(spells_messages(cells.get(part)) for part in ("prompt", "completion", *SIDES))
    may_be_bare = has_prompt and len(messages) == 2
    return Chat(messages, trained, variables, may_be_bare, stretches, is_spelled)


def check_nothing_is_beside(chat: Chat, row: dict[str, Any], columns: Columns) -> None:
    """Of two columns for one part of a sample, the second would vanish."""
    awaits_reply = bool(chat.messages) and chat.messages[-1]["role"] != "assistant"
    for name in (name for name in columns.telling if not is_absent(row[name])):
        if name in COMPLETIONS and awaits_reply and "messages" in columns.used:
            raise BadRow(
                f"the reply to these messages seems to be in {name!r}. Give --prompt-column "
                f"{columns.used['messages']}, or --ignore-column {name}."
            )
        if name == "functions" and read_tools(row[name]) not in ([], chat.variables.get("tools")):
            raise BadRow("'tools' and 'functions' differ. Put all of them in one.")


def spells_messages(cell: Any) -> bool:
    if not isinstance(cell, str):
        return False
    if cell.startswith(('"[', '"{')):  # encoded twice
        return spells_messages(cell[1:-1].replace('\\"', '"').replace("\\n", "\n"))
    if not (_OPENS_LIKE_MESSAGES.match(cell) and _SPEAKER.search(cell) and _WORDS.search(cell)):
        return False
    try:
        parse_json(cell)
    except BadRow as fault:
        return "Extra data" not in str(fault)  # Words follow, so it is a quotation.
    return True


def _single(cells: dict[str, Any], columns: Columns, part: str) -> Any:
    value = cells[part]
    # They may be rival answers, passages or a whole column. Joined, they would be none of these.
    if isinstance(value, list) and sum(isinstance(item, str) for item in value) > 1:
        raise BadRow(
            f"expected {columns.used[part]!r} to be text, but found a list of {len(value):,} "
            "texts. Join them, or give each a row of its own."
        )
    return value if isinstance(value, list) else as_text(value, repr(columns.used[part]))


def text_of(cells: dict[str, Any], columns: Columns, part: str) -> str:
    value, what = _single(cells, columns, part), repr(columns.used[part])
    if isinstance(value, str):
        return value
    turn = read_turn({"role": "assistant", "content": value}, what)
    if turn.stretches or not turn.is_trained or len(turn.message) > 2:
        raise BadRow(f"expected {what} to be plain text. Put its marks or calls in 'messages'.")
    return turn.message["content"]


def _optional_text(cells: dict[str, Any], columns: Columns, part: str) -> str:
    text = "" if is_absent(cells.get(part)) else text_of(cells, columns, part)
    if spells_messages(text):
        raise BadRow(f"{columns.used[part]!r} spells out messages. Put them in 'messages'.")
    return text if text.strip() else ""


def turns_of(cells: dict[str, Any], columns: Columns, part: str, role: str) -> list[Turn]:
    """A prompt or a completion is either one turn's text or a list of messages."""
    value, what = cells[part], repr(columns.used[part])
    is_spelled = spells_messages(value)
    if is_spelled or isinstance(value, dict):
        fields = value = unpacked(unpacked(value, what), what)
        if isinstance(fields, dict):
            value = fields.get("messages") or fields.get("conversations") or [fields]
    first = value[0] if isinstance(value, list) and value else None
    if not (isinstance(first, dict) and fold_keys(first, what).keys() & {"role", "from"}):
        return [read_turn({"role": role, "content": _single(cells, columns, part)}, what)]
    turns = read_turns(value, what)
    if is_spelled and part == "completion" and turns[0].message["role"] != role:
        raise BadRow(
            f"{what} spells out a whole chat, which may be meant as text or as turns. Write the "
            "row as 'messages'."
        )
    return turns


def _history(value: Any) -> list[Turn]:
    turns = []
    for pair in as_list(value, "'history'"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(f"expected 'history' to hold [prompt, answer] pairs, not {brief(pair)}.")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            turns.append(read_turn({"role": role, "content": text}, "'history'"))
    return turns


def _system_turn(system: str, turns: list[Turn]) -> list[Turn]:
    if not turns or turns[0].message["role"] != "system":
        return [Turn({"role": "system", "content": system}, False)]
    if turns[0].message["content"].strip() != system.strip():
        raise BadRow("the system column and the first message give two system prompts. Keep one.")
    return []


def _variables(cells: dict[str, Any]) -> dict[str, Any]:
    variables = unpacked(cells.get("variables"), "'chat_template_kwargs'") or {}
    if not isinstance(variables, dict):
        raise BadRow(f"expected 'chat_template_kwargs' to be an object, not {brief(variables)}.")
    variables = without_nulls(variables)
    if tools := read_tools(cells.get("tools")) or read_tools(variables.get("tools")):
        variables["tools"] = tools
    if items := as_list(cells.get("documents"), "'documents'"):
        variables["documents"] = without_nulls([unpacked(x, "each of 'documents'") for x in items])
    return variables
