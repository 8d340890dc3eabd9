"""Tools and calls of them, in the form that an OpenAI-compatible server hands to a template."""

import contextlib
from collections.abc import Callable
from typing import Any

from shardwise.data.records import BadRow, brief, without_nulls
from shardwise.data.rows.values import as_list, fold_keys, unpacked
from shardwise.data.samples import Message

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params")
_MAY_BE_NULL = ("default", "const")
_SCHEMA_KEYS = {"input_schema": "parameters", "inputSchema": "parameters"}


def read_tools(value: Any) -> list[Any]:
    given = unpacked(value, "'tools'")
    items = [given] if isinstance(given, dict) else as_list(given, "'tools'")
    tools = [unpacked(item, "each of 'tools'") for item in items if item is not None]
    # A schema may mean its null default, unless other nulls in one show that Arrow put it there.
    functions = (tool.get("function") or tool for tool in tools if isinstance(tool, dict))
    schemas = [function.get("parameters") for function in functions if isinstance(function, dict)]
    is_from_arrow = without_nulls(schemas, but=_MAY_BE_NULL) != schemas
    return list(map(_read_tool, without_nulls(tools, but=() if is_from_arrow else _MAY_BE_NULL)))


def _read_tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        raise BadRow(f"expected each of 'tools' to be an object, but found {brief(tool)}.")
    if "function" in tool:
        function, wrapper = unpacked(tool["function"], "each tool's function"), tool
    elif "name" in tool and tool.get("type", "function") == "function":
        function, wrapper = {key: item for key, item in tool.items() if key != "type"}, {}
    else:
        return tool  # a model's built-in tool
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"expected each of 'tools' to have a 'name', but found {brief(tool)}.")
    function = {_SCHEMA_KEYS.get(key, key): item for key, item in function.items()}
    if isinstance(function.get("parameters"), str):
        function["parameters"] = unpacked(function["parameters"], "each tool's parameters") or {}
    return _wrapped(wrapper, function)


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    found = unpacked(value, what)
    return [_read_call(x, what) for x in (found if isinstance(found, list) else [found]) if x]


def _read_call(value: Any, what: str) -> dict[str, Any]:
    call = fold_keys(unpacked(value, what), what)
    if call.get("function") is not None:
        function = fold_keys(unpacked(call["function"], what), what)
    else:
        function = {key: item for key, item in call.items() if key not in ("id", "type")}
        call = {key: call[key] for key in call.keys() & {"id"}}
    call, function = ({k: v for k, v in x.items() if v is not None} for x in (call, function))
    if not isinstance(function.get("name"), str):
        raise BadRow(f"expected {what} to have a 'name', but found {brief(value)}.")
    key = next((key for key in _ARGUMENT_KEYS if key in function), "arguments")
    if key not in function and (others := function.keys() - {"name", "id", "call_id", "index"}):
        raise BadRow(f"expected {what} to have 'arguments', but found {brief(min(others))}.")
    # OpenAI stores arguments as a string of JSON, and some exports encode that once more.
    arguments = unpacked(function.get(key), f"the arguments of {what}")
    with contextlib.suppress(BadRow):
        while isinstance(arguments, str) and arguments.lstrip().startswith(("{", '"')):
            arguments = unpacked(arguments, what)
    if key != "arguments":
        del function[key]
    without_nulls(arguments)  # Refuses what is nested too deeply.
    return _wrapped(call, function | {"arguments": {} if arguments is None else arguments})


def _wrapped(wrapper: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    typed = wrapper if "type" in wrapper else {"type": "function", **wrapper}
    return {**typed, "function": function}


def name_of(tool: dict[str, Any]) -> Any:
    return tool.get("function", tool).get("name")


def without_foreign_nulls(message: Message, tools: list[dict[str, Any]]) -> Message:
    """A null argument that the called tool does not have is another tool's, from Arrow."""

    def changed(function: dict[str, Any]) -> dict[str, Any]:
        own = (tool["function"] for tool in tools if "function" in tool)
        schema = next((f.get("parameters") for f in own if f["name"] == function["name"]), None)
        if not isinstance(schema, dict) or not isinstance(function["arguments"], dict):
            return function
        known, given = schema.get("properties"), function["arguments"].items()
        known = known if isinstance(known, dict) else {}
        return function | {"arguments": {k: v for k, v in given if v is not None or k in known}}

    return with_functions(message, changed)


def with_functions(message: Message, change: Callable[[dict[str, Any]], Any]) -> Message:
    """A copy in which `change` has been applied to the name and arguments of each tool call."""
    if "tool_calls" not in message:
        return message
    calls = [{**call, "function": change(call["function"])} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}
