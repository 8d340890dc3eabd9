"""Making a sample of a row."""

import re
from typing import Any

from shardwise.data.columns import COMPLETIONS, Columns, find_columns
from shardwise.data.options import DataOptions
from shardwise.data.read.json_file import parse_json
from shardwise.data.records import BadRow, brief, without_nulls
from shardwise.data.rows.marks import is_example
from shardwise.data.rows.messages import Turn, read_turn, read_turns
from shardwise.data.rows.tools import read_tools, without_foreign_nulls
from shardwise.data.rows.values import as_list, as_text, fold_keys, is_absent, unpacked
from shardwise.data.samples import Chat, Stretch, Text

_OPENS_LIKE_MESSAGES = re.compile(
    r"""\s*(array\(|\{\s*['"](messages|conversations)['"]\s*:\s*)?\[?\s*\{\s*['"]"""
)
_SPEAKER = re.compile(
    r"""(?i)['"](role|from)['"]\s*:\s*['"](system|developer|user|human|assistant|gpt|model|tool)"""
)
_WORDS = re.compile(r"""(?i)['"](content|value|tool_calls|parts)['"]\s*:""")


def read_sample(value: Any, options: DataOptions) -> tuple[Text | Chat | None, Columns]:
    """The sample is None if the row is marked as no example to follow."""
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Text):
        return value, Columns("text", {})
    row = fold_keys({"messages": value} if isinstance(value, list) else value, "the row")
    present = tuple(name for name, cell in row.items() if cell is not None)
    try:
        columns = find_columns(present, options)
    except BadRow:
        # If it is a null that spoils the row, say that, not that the column is missing.
        columns = find_columns(tuple(row), options)
    if not is_example(row, columns, bool(options.text_column)):
        return None, columns
    cells = {part: row[name] for part, name in columns.used.items()}
    if "text" not in cells:
        chat = _chat(cells, columns)
        _check_nothing_is_beside(chat, row, columns)
        return chat, columns
    if not options.text_column and _spells_messages(cells["text"]):
        raise BadRow(
            "'text' spells out a chat. Give --messages-column text to read it as one, or "
            "--text-column text to train on it as it stands."
        )
    return Text(_text(cells, columns, "text")), columns


def _chat(cells: dict[str, Any], columns: Columns) -> Chat:
    if "messages" in cells:
        if cells["messages"] is None:
            raise BadRow(f"expected {columns.used['messages']!r} to be a list, but found null.")
        context, rest = [], read_turns(cells["messages"], repr(columns.used["messages"]))
    else:
        context = _history(cells.get("history")) + _turns(cells, columns, "prompt", "user")
        rest = _turns(cells, columns, "completion", "assistant")
        if extra := _optional_text(cells, columns, "input"):
            prompt = context[-1].message["content"]
            context[-1].message["content"] = f"{prompt}\n\n{extra}" if prompt else extra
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
    is_pair = columns.shape == "prompt and completion" and len(messages) == 2
    is_spelled = any(_spells_messages(cells.get(part)) for part in ("prompt", "completion"))
    return Chat(messages, trained, variables, is_pair, stretches, is_spelled)


def _check_nothing_is_beside(chat: Chat, row: dict[str, Any], columns: Columns) -> None:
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


def _spells_messages(cell: Any) -> bool:
    if not isinstance(cell, str):
        return False
    if cell.startswith(('"[', '"{')):  # encoded twice
        return _spells_messages(cell[1:-1].replace('\\"', '"').replace("\\n", "\n"))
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


def _text(cells: dict[str, Any], columns: Columns, part: str) -> str:
    value, what = _single(cells, columns, part), repr(columns.used[part])
    if isinstance(value, str):
        return value
    turn = read_turn({"role": "assistant", "content": value}, what)
    if turn.stretches or not turn.is_trained or len(turn.message) > 2:
        raise BadRow(f"expected {what} to be plain text. Put its marks or calls in 'messages'.")
    return turn.message["content"]


def _optional_text(cells: dict[str, Any], columns: Columns, part: str) -> str:
    text = "" if is_absent(cells.get(part)) else _text(cells, columns, part)
    if _spells_messages(text):
        raise BadRow(f"{columns.used[part]!r} spells out messages. Put them in 'messages'.")
    return text if text.strip() else ""


def _turns(cells: dict[str, Any], columns: Columns, part: str, role: str) -> list[Turn]:
    """A prompt or a completion is either one turn's text or a list of messages."""
    value, what = cells[part], repr(columns.used[part])
    is_spelled = _spells_messages(value)
    if is_spelled or isinstance(value, dict):
        fields = value = unpacked(unpacked(value, what), what)
        if isinstance(fields, dict):
            value = fields.get("messages") or fields.get("conversations") or [fields]
    first = value[0] if isinstance(value, list) and value else None
    if not (isinstance(first, dict) and fold_keys(first, what).keys() & {"role", "from"}):
        return [read_turn({"role": role, "content": _single(cells, columns, part)}, what)]
    turns = read_turns(value, what)
    if is_spelled and role == "assistant" and turns[0].message["role"] != role:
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
