"""Telling from a row's columns what it holds, and making a sample of it."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from shardwise.data.options import DataOptions
from shardwise.data.read.messages import (
    as_list,
    as_text,
    fold_keys,
    is_trained,
    read_messages,
    unpacked,
)
from shardwise.data.read.records import BadRow, TableRow, brief, fold
from shardwise.data.read.samples import Chat, Message, Text
from shardwise.errors import did_you_mean

# For each part of a sample, the columns that may hold it. The first that is present counts.
USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt"),
    "completion": ("completion", "output", "response"),
    "text": ("text",),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "documents": ("documents",),
    "variables": ("chat_template_kwargs",),
}
_CHAT_EXTRAS = ("system", "tools", "documents", "variables")


class Columns(NamedTuple):
    shape: str
    used: dict[str, str]  # from the part of a sample to its column
    unused: tuple[str, ...]


def read_sample(value: Any, options: DataOptions) -> tuple[Text | Chat, Columns]:
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Text):
        return value, Columns("text", {}, ())
    row = fold_keys({"messages": value} if isinstance(value, list) else value, "the row")
    present = tuple(name for name, cell in row.items() if cell is not None)
    try:
        columns = find_columns(present, options)
    except BadRow:
        # If it is a null that spoils the row, say that, not that the column is missing.
        columns = find_columns(tuple(row), options)
    cells = {part: row[name] for part, name in columns.used.items()}
    if "text" in cells:
        return Text(_text(cells, columns, "text")), columns
    if isinstance(value, TableRow):
        cells |= {
            part: _if_messages(cells[part]) for part in cells.keys() & {"prompt", "completion"}
        }
    return _chat(cells, columns), columns


@lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], options: DataOptions) -> Columns:
    given = _given_columns(names, options)
    free = [name for name in names if name not in given.values()]
    found = {
        part: next(name for name in usual if name in free)
        for part, usual in USUAL_NAMES.items()
        if any(name in free for name in usual)
    } | given
    decisive = (given.keys() - {"system"}) or found.keys()
    parts: tuple[str, ...]
    if "messages" in decisive:
        shape = "ShareGPT" if found["messages"] == "conversations" else "messages"
        parts = ("messages", *_CHAT_EXTRAS)
    elif "text" not in given and {"prompt", "completion"} <= found.keys():
        shape = "Alpaca" if found["prompt"] == "instruction" else "prompt and completion"
        parts = ("prompt", "input", "completion", "history", *_CHAT_EXTRAS)
    elif "text" in decisive and not decisive & {"prompt", "completion"}:
        # Beside half of a pair, "text" may be the other half, so that is left to the user.
        shape, parts = "text", ("text",)
    else:
        raise _no_shape(names)
    used = {part: found[part] for part in parts if part in found}
    return Columns(shape, used, tuple(name for name in names if name not in used.values()))


def _given_columns(names: tuple[str, ...], options: DataOptions) -> dict[str, str]:
    given = {}
    for part in ("text", "messages", "prompt", "input", "completion", "system"):
        name = getattr(options, f"{part}_column")
        if name and fold(name) in names:
            given[part] = fold(name)
        elif name and part not in ("input", "system"):
            raise BadRow(
                f"there is no column {name!r} (--{part}-column) among {_listed(names)}."
                + did_you_mean(fold(name), names)
            )
    return given


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(brief, names[:12])) + (", ..." if len(names) > 12 else "") or "none"


def _no_shape(names: tuple[str, ...]) -> BadRow:
    return BadRow(
        f"the columns are {_listed(names)}. Expected 'text', 'messages', 'conversations', "
        "'prompt' and 'completion', or 'instruction' and 'output'. Name others with "
        "--text-column, --messages-column, or --prompt-column and --completion-column."
    )


def _chat(cells: dict[str, Any], columns: Columns) -> Chat:
    if "messages" in cells:
        if cells["messages"] is None:
            raise BadRow(f"expected {columns.used['messages']!r} to be a list, but found null.")
        context, rest = [], read_messages(cells["messages"], repr(columns.used["messages"]))
    else:
        context = _history(cells.get("history")) + _turns(cells, columns, "prompt", "user")
        rest = _turns(cells, columns, "completion", "assistant")
        if extra := _optional_text(cells, columns, "input"):
            prompt = context[-1]["content"]
            context[-1]["content"] = f"{prompt}\n\n{extra}" if prompt else extra
    if system := _optional_text(cells, columns, "system"):
        context = _system_turn(system, context + rest) + context
    trained = [len(context) + index for index, turn in enumerate(rest) if is_trained(turn)]
    messages = context + rest
    is_pair = columns.shape == "prompt and completion" and len(messages) == 2
    return Chat(messages, trained, _variables(cells), is_pair)


def _if_messages(cell: str) -> Any:
    """The messages that a table's cell spells, or else the cell as it is."""
    try:
        items = as_list(cell, "the cell") if re.match(r"\s*\[\s*\{", cell) else [{}]
        keys = fold_keys(items[0], "the cell").keys()
    except BadRow:
        return cell
    is_message = keys & {"role", "from"} and keys & {"content", "value", "tool_calls"}
    return items if is_message else cell


def _text(cells: dict[str, Any], columns: Columns, part: str) -> str:
    value, what = cells[part], repr(columns.used[part])
    # They may be rival answers, passages or a whole column. Joined, they would be none of these.
    if isinstance(value, list) and sum(isinstance(item, str) for item in value) > 1:
        raise BadRow(
            f"expected {what} to be text, but found a list of {len(value):,} texts. Join them, "
            "or give each a row of its own."
        )
    return as_text(value, what)


def _optional_text(cells: dict[str, Any], columns: Columns, part: str) -> str:
    value = cells.get(part)
    # pandas writes an empty cell as NaN, the one value that differs from itself.
    if value is None or value != value:
        return ""
    text = _text(cells, columns, part)
    return text if text.strip() else ""


def _turns(cells: dict[str, Any], columns: Columns, part: str, role: str) -> list[Message]:
    """A prompt or a completion is either one turn's text or a list of messages."""
    value, what = cells[part], repr(columns.used[part])
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and fold_keys(first, what).keys() & {"role", "from"}:
        return read_messages(value, what)
    return [{"role": role, "content": _text(cells, columns, part)}]


def _history(value: Any) -> list[Message]:
    turns = []
    for pair in as_list(value, "'history'"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(f"expected 'history' to hold [prompt, answer] pairs, not {brief(pair)}.")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            turns.append({"role": role, "content": as_text(text, "'history'")})
    return turns


def _system_turn(system: str, messages: list[Message]) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}]
    if messages[0]["content"].strip() != system.strip():
        raise BadRow("the system column and the first message give two system prompts. Keep one.")
    return []


def _variables(cells: dict[str, Any]) -> dict[str, Any]:
    variables = unpacked(cells.get("variables"), "'chat_template_kwargs'") or {}
    if not isinstance(variables, dict):
        raise BadRow(f"expected 'chat_template_kwargs' to be an object, not {brief(variables)}.")
    for name in ("tools", "documents"):
        if items := as_list(cells.get(name), repr(name)):
            variables = {**variables, name: [unpacked(item, f"each of {name!r}") for item in items]}
    return variables
