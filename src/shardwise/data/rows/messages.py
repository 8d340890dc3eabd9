"""Bringing chat messages, in any of the usual spellings, to the form that templates expect."""

from itertools import accumulate
from typing import Any, NamedTuple

from shardwise.data.columns import MEDIA
from shardwise.data.records import BadRow, brief, fold, without_nulls
from shardwise.data.rows.marks import MARK_KEYS, detailed_spans, mark_of
from shardwise.data.rows.tools import read_calls
from shardwise.data.rows.values import as_list, as_text, fold_keys, is_absent
from shardwise.data.samples import Message, Span

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_CALL_KEYS = ("tool_calls", "toolcalls", "tool_call", "function_call")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_PART_FIELDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "content"),
    **dict.fromkeys(("reasoning", "thinking", "think"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use"), "tool_calls"),
}


class Turn(NamedTuple):
    message: Message
    is_trained: bool  # only ever a reply
    stretches: tuple[tuple[str, int, int], ...] = ()  # as `Stretch`, without the turn


class _Part(NamedTuple):
    field: str
    value: Any
    mark: bool | None


def read_turns(value: Any, what: str) -> list[Turn]:
    items, turns = as_list(value, what), list[Turn]()
    # Only Arrow gives a question a null for tool calls. It has put nulls in the arguments too.
    if any(_has_null_calls(item) for item in items):
        items = without_nulls(items)
    for number, item in enumerate(items, 1):
        fields = fold_keys(item, f"message {number}")
        turn = read_turn(fields, f"message {number}")
        # ms-swift gives each of a reply's calls a message of its own.
        is_call = fold(str(fields.get("role") or fields.get("from"))) == "tool_call"
        if is_call and "tool_calls" not in turn.message:
            raise BadRow(f"message {number} has the role 'tool_call', but holds no call.")
        has_more = any(map(turn.message.get, REASONING_KEYS))
        if is_call and not has_more and turns and turns[-1].message["role"] == "assistant":
            if turns[-1].is_trained != turn.is_trained:
                raise BadRow(f"message {number} is a call of the reply before, with another mark.")
            calls = [*turns[-1].message.get("tool_calls", ()), *turn.message.pop("tool_calls")]
            merged = turn.message | turns[-1].message | {"tool_calls": calls}
            turns[-1] = turns[-1]._replace(message=merged)
        else:
            turns.append(turn)
    return turns


def _has_null_calls(item: Any) -> bool:
    is_question = isinstance(item, dict) and item.get("role") == "user"
    return is_question and item.get("tool_calls", ()) is None


def read_turn(fields: dict[str, Any], what: str) -> Turn:
    message = {key: item for key, item in fields.items() if item is not None}
    given_role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if content in (None, "") and "refusal" in message:
        content = message.pop("refusal")
    has_more = message.keys() & {*_CALL_KEYS, *REASONING_KEYS}
    if not isinstance(given_role, str) or (content is None and not has_more):
        raise BadRow(
            f"expected {what} to have 'role' and 'content' (or 'from' and 'value'), but found "
            f"{brief(fields)}."
        )
    for key in (key for key in MEDIA if message.get(key)):
        raise BadRow(f"{what} has {key!r}, but only text can be trained on.")
    role = _ROLES.get(fold(given_role), fold(given_role))
    parts = [_Part("tool_calls", message.pop(key), None) for key in _CALL_KEYS if key in message]
    if fold(given_role) in _CALL_ROLES and not is_absent(content):
        parts.append(_Part("tool_calls", content, None))
    elif content is not None:
        parts += _parts(content, "content", f"the content of {what}", role)
    keys = [key for key in REASONING_KEYS if isinstance(message.get(key), str | list | dict)]
    key = next((key for key in keys if message[key]), REASONING_KEYS[0])
    if key in keys:
        parts += _parts(message[key], "reasoning", f"the reasoning of {what}", role)
    return _joined({"role": role, "content": "", **message}, parts, key, what)


def _parts(value: Any, field: str, what: str, role: str) -> list[_Part]:
    parts = []
    for part in value if isinstance(value, list) else [value]:
        if not isinstance(part, dict):
            parts.append(_Part(field, as_text(part, what), None))
            continue
        fields = fold_keys(part, what)
        kind = fold(str(fields.get("type") or "text"))
        # With no type, an object may as well be data, of which one value is not the whole.
        given = {key for key, item in fields.items() if item is not None} - MARK_KEYS
        is_whole = len(given) == 1 and (part is not value or field != "content")
        if not fields.get("type") and not is_whole:
            raise BadRow(f"expected {what} to be text, but found {brief(value)}.")
        if kind not in _PART_FIELDS:
            raise BadRow(
                f"{what} has a part of type {brief(kind)}, but only text can be trained on."
            )
        found = (fields.get(key) for key in ("text", "value", "content", kind))
        held = next((each for each in found if each is not None), None)
        mark = mark_of(fields, f"a part of {what}", is_reply=role == "assistant")
        if _PART_FIELDS[kind] == "tool_calls":
            parts.append(_Part("tool_calls", fields if held is None else held, mark))
        else:
            text = as_text(held, f"the 'text' of each part of {what}")
            parts.append(_Part(field if field != "content" else _PART_FIELDS[kind], text, mark))
    return parts


def _joined(message: Message, parts: list[_Part], reasoning_key: str, what: str) -> Turn:
    """The message with its parts put together, and with the loss that its marks give them."""
    is_reply = message["role"] == "assistant"
    mark = mark_of(message, what, is_reply=is_reply)
    default, spans = is_reply if mark is None else mark, {}
    for field, key in (("content", "content"), ("reasoning", reasoning_key)):
        if own := [part for part in parts if part.field == field]:
            message[key] = "".join(part.value for part in own)
            detailed = detailed_spans(message, field, len(message[key]), what)
            ends = accumulate(len(part.value) for part in own)
            spans[key] = [
                (max(end - len(part.value), start), min(end, stop))
                for part, end in zip(own, ends, strict=True)
                if (default or (detailed and mark is None) if part.mark is None else part.mark)
                for start, stop in ([(0, end)] if detailed is None else detailed)
                if max(end - len(part.value), start) < min(end, stop)
            ]
    of_calls = [part for part in parts if part.field == "tool_calls"]
    if calls := [x for part in of_calls for x in read_calls(part.value, f"a tool call of {what}")]:
        message["tool_calls"] = calls
    if not is_reply:
        return Turn(message, False, tuple((key, *x) for key, its in spans.items() for x in its))
    states = {default if part.mark is None else part.mark for part in of_calls if calls}
    is_partly_on = True in states or any(spans.values())
    if False in states and is_partly_on:
        raise BadRow(f"{what} trains only some of a reply with tool calls. Mark all of it alike.")
    if not is_partly_on:
        return Turn(message, default and is_blank(message))
    gaps = ((key, *gap) for key, its in spans.items() for gap in _gaps(its, len(message[key])))
    return Turn(message, True, tuple(gaps))


def _gaps(spans: list[Span], size: int) -> list[Span]:
    edges = [0, *(edge for span in spans for edge in span), size]
    return [gap for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1]]


def is_blank(message: Message) -> bool:
    others = (message.get(key) for key in ("tool_calls", *REASONING_KEYS))
    return not message["content"].strip() and not any(others)
