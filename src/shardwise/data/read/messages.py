"""Bringing chat messages, in any of the usual spellings, to the form that templates expect."""

import ast
import math
from collections.abc import Callable
from typing import Any

from shardwise.data.read.json_file import parse_json
from shardwise.data.read.records import BadRow, brief, fold, without_repeats
from shardwise.data.read.samples import Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# How OpenAI's format and other trainers' turn a reply's loss off.
_NO_LOSS = {"weight": 0, "train": False, "training": False, "loss": False, "masked": True}
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}


def fold_keys(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"expected {what} to be an object, but found {brief(value)}.")
    return without_repeats((fold(str(key)), item) for key, item in value.items())


def as_text(value: Any, what: str) -> str:
    """A string, a number, or a list of text parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(_part_text(part, what) for part in value)
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    found = "null" if value is None else brief(value)
    raise BadRow(f"expected {what} to be text, but found {found}.")


def unpacked(value: Any, what: str) -> Any:
    """A list or an object, which a table's cell holds as JSON or, from pandas, as Python."""
    if not isinstance(value, str):
        # pandas writes an empty cell as NaN, the one value that differs from itself.
        return value if value == value else None
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except BadRow as fault:
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise BadRow(f"expected {what} to be a list or an object; it is {fault}") from None


def as_list(value: Any, what: str) -> list[Any]:
    items = unpacked(value, what)
    if items is not None and not isinstance(items, list):
        raise BadRow(f"expected {what} to be a list, but found {brief(items)}.")
    return items or []


def read_messages(value: Any, what: str) -> list[Message]:
    return [
        _read_message(item, f"message {number}")
        for number, item in enumerate(as_list(value, what), 1)
    ]


def is_trained(message: Message) -> bool:
    is_off = any(message.get(key) == value for key, value in _NO_LOSS.items())
    return message["role"] == "assistant" and not is_off


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """A copy in which `change` has been applied to the arguments of each tool call."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": changed(call["function"])}
        return {**call, "arguments": change(call["arguments"])}

    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": [changed(call) for call in message["tool_calls"]]}


def is_blank(message: Message) -> bool:
    others = (message.get(key) for key in ("tool_calls", *REASONING_KEYS))
    return not message["content"].strip() and not any(others)


def _part_text(part: Any, what: str) -> str:
    if isinstance(part, str):
        return part
    fields = fold_keys(part, f"each part of {what}")
    kind = fold(str(fields.get("type", "text")))
    if kind not in ("text", "input_text", "output_text"):
        raise BadRow(f"{what} has a part of type {brief(kind)}, but only text can be trained on.")
    return as_text(fields.get("text"), f"the 'text' of each part of {what}")


def _read_message(value: Any, what: str) -> Message:
    message = {key: item for key, item in fold_keys(value, what).items() if item is not None}
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    calls = as_list(message.pop("tool_calls", None), f"the tool calls of {what}")
    if "function_call" in message:
        calls = [*calls, _wrap_call(message.pop("function_call"))]
    if not isinstance(role, str) or (content is None and not calls):
        raise BadRow(
            f"expected {what} to have 'role' and 'content' (or 'from' and 'value'), but found "
            f"{brief(value)}."
        )
    if fold(role) == "function_call":
        found = unpacked(content, f"the function call in {what}")
        calls = [_wrap_call(call) for call in (found if isinstance(found, list) else [found])]
        role, content = "assistant", None
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"the weight of {what} is {brief(message['weight'])}, but must be 0 or 1.")
    if calls:
        message["tool_calls"] = [_read_call(call, f"a tool call of {what}") for call in calls]
    return {
        "role": _ROLES.get(fold(role), fold(role)),
        "content": "" if content is None else as_text(content, f"the content of {what}"),
        **message,
    }


def _wrap_call(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _read_call(value: Any, what: str) -> dict[str, Any]:
    call = fold_keys(value, what)
    if "function" in call:
        return {**call, "function": _read_call(call["function"], what)}
    if not isinstance(call.get("name"), str):
        raise BadRow(f"expected {what} to have a 'name', but found {brief(value)}.")
    key = next((key for key in _ARGUMENT_KEYS if call.get(key) is not None), "arguments")
    # OpenAI stores arguments as a string of JSON. Templates would quote that a second time.
    arguments = unpacked(call.get(key), f"the arguments of {what}")
    if key != "arguments":
        del call[key]
    call["arguments"] = {} if arguments is None else arguments
    return call
