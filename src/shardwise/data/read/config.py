"""Reading a file of options: TOML, YAML or JSON."""

import json
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from shardwise.data.read.records import TOO_DEEP, BrokenFile, brief, fold
from shardwise.data.read.textfile import MOST_SETTINGS, read_text
from shardwise.errors import UsageError
from shardwise.options import MOST_DEPTH
from shardwise.paths import expanded

# Up to a line's value. Text that is copied from a web page has no-break spaces there.
_KEY = re.compile(r"(?m)^(?! )[ \xa0-]*([\w-]+[ \xa0]*[:=][ \xa0]*)?")


class _Unquoted(NamedTuple):
    """A value that may be meant as text: the folder 2025_01_31 is not the number 20250131."""

    text: str
    value: Any


class _Table(list[tuple[Any, Any]]):
    """A mapping's pairs, among which a key may still repeat."""


def read_config(path: str | Path, *, as_text: Container[str] = ()) -> dict[str, Any]:
    """The file's options, with top-level keys in lower case and `_` for `-`. Dates are strings.

    The options in `as_text` are given as they were typed.
    """
    path = expanded(path)
    # Notepad adds ".txt" to the name that one types.
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    if suffix not in _PARSERS:
        raise UsageError(f"{path}: a config file's name must end in .toml, .yaml, .yml or .json.")
    text = _KEY.sub(lambda key: key[0].replace("\xa0", " "), read_text(path))

    def plain(item: Any, is_text: bool, depth: int) -> Any:
        if depth > MOST_DEPTH:
            raise BrokenFile(1, TOO_DEEP)
        if isinstance(item, _Unquoted):
            return item.text if is_text else item.value
        if not isinstance(item, _Table):
            return [plain(x, is_text, depth + 1) for x in item] if type(item) is list else item
        values = {}
        for key, value in item:
            typed = str(plain(key, True, depth + 1))
            name = typed if depth else fold(typed)
            if name in values:
                uses = re.finditer(rf"(?<![\w-]){re.escape(typed)}[\"']?\s*[:=]", text)
                line = text.count("\n", 0, max((use.start() for use in uses), default=0)) + 1
                raise BrokenFile(line, f"{typed!r} is given twice. Remove one.")
            values[name] = plain(value, not depth and name in as_text, depth + 1)
        return values

    try:
        values = plain(_PARSERS[suffix](text), False, 0) if text.strip() else None
        if not isinstance(values, dict | None):
            raise BrokenFile(1, f"expected options with their values, but found {brief(values)}.")
    except BrokenFile as fault:
        raise UsageError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path}: {TOO_DEEP if type(error) is RecursionError else error}"
        ) from None
    return values or {}


def _parse_toml(text: str) -> Any:
    from tomlkit import exceptions, items, parse

    def as_typed(item: Any) -> Any:
        if isinstance(item, dict):
            return _Table((key, as_typed(value)) for key, value in item.items())
        if isinstance(item, list):
            return list(map(as_typed, item))
        if isinstance(item, items.Integer | items.Float):
            return _Unquoted(item.as_string(), item.unwrap())
        if isinstance(item, items.Date | items.DateTime | items.Time):
            return item.as_string()
        return item if isinstance(item, bool) else item.unwrap()

    try:
        return as_typed(parse(text))
    except exceptions.TOMLKitError as error:
        lines = text.rstrip("\n").split("\n")
        number = min(getattr(error, "line", len(lines)), len(lines))
        line, reason = lines[number - 1].strip(), str(error).partition(" at line ")[0].rstrip(".")
    if "already exists" in reason:
        hint = "The key is given twice. Remove one."
    elif "\\" in line:
        hint = "Put a path with backslashes in single quotes."
    else:
        hint = 'Write key = value, with text in straight quotes (out = "run") and true or false.'
    raise BrokenFile(number, f"{brief(line)} is not valid TOML: {reason}. {hint}")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(
            text, object_pairs_hook=_Table, parse_float=lambda x: _Unquoted(x, float(x))
        )
    except json.JSONDecodeError as error:
        raise BrokenFile(error.lineno, f"not valid JSON: {error.msg}.") from None


class _YamlLoader(yaml.CSafeLoader):
    """Reads numbers as YAML 1.2 does. In PyYAML's 1.1, 1e-4 is text, 010 is 8 and 1:30 is 90."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [rule for rule in rules if rule[0].endswith((":null", ":bool", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def table(self, node: yaml.MappingNode) -> _Table:
        self.flatten_mapping(node)
        return _Table(self.construct_pairs(node, deep=True))


def _teach(name: str, read: Callable[[str], Any], pattern: str | None = None) -> None:
    tag = f"tag:yaml.org,2002:{name}"
    _YamlLoader.add_constructor(tag, lambda _, node: _Unquoted(node.value, read(node.value)))
    if pattern:
        _YamlLoader.add_implicit_resolver(tag, re.compile(pattern), list("+-.0123456789"))


_YamlLoader.add_constructor("tag:yaml.org,2002:map", _YamlLoader.table)
_teach("bool", lambda text: text.lower() in ("true", "yes", "on"))
_teach("int", int, r"[-+]?\d+(_\d+)*$")
_teach("float", float, r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?$")


def _parse_yaml(text: str) -> Any:
    # libyaml takes the tab of an empty line or a comment for indentation.
    text = re.sub(r"(?m)^\t[ \t]*(?=#|$)", "", text)
    try:
        _check_yaml_size(text)
        return yaml.load(text, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        if "nesting" in str(error.problem):
            raise BrokenFile(1, TOO_DEEP) from None
        raise BrokenFile(
            error.problem_mark.line + 1 if error.problem_mark else 1,
            f"not valid YAML: {error.problem}. Write key: value, indent with spaces, and put "
            "a path with backslashes in single quotes.",
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise BrokenFile(line, "the line holds a control character. Remove it.") from None


def _check_yaml_size(text: str) -> None:
    """Before anything is built: aliases can spell out to any size, and libyaml recurses in C."""
    size, sizes, opened = 0, dict[str | None, int](), []
    for event in yaml.parse(text, _YamlLoader):
        if isinstance(event, yaml.CollectionStartEvent | yaml.ScalarEvent):
            opened.append((event.anchor, size))
            size += 1 + len(getattr(event, "value", ""))
        if isinstance(event, yaml.CollectionEndEvent | yaml.ScalarEvent):
            anchor, start = opened.pop()
            sizes[anchor] = size - start
        size += sizes.get(event.anchor, 0) if isinstance(event, yaml.AliasEvent) else 0
        if len(opened) > MOST_DEPTH or size > 2 * MOST_SETTINGS:
            large = f"its aliases spell out past the limit of {MOST_SETTINGS:,} characters."
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise BrokenFile(line, TOO_DEEP if len(opened) > MOST_DEPTH else large)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}
