"""Reading a file of options: TOML, YAML or JSON."""

import datetime
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from shardwise.data.read.records import BadRow, BrokenFile, brief, fold, without_repeats
from shardwise.data.read.textfile import read_text
from shardwise.errors import UsageError
from shardwise.paths import expanded

# Up to a line's value. Text that is copied from a web page has no-break spaces there.
_KEY = re.compile(r"(?m)^[ \xa0-]*([\w-]+[ \xa0]*[:=][ \xa0]*)?")


def read_config(path: str | Path) -> dict[str, Any]:
    """The file's options, with top-level keys in lower case and `_` for `-`. Dates are strings."""
    path = expanded(path)
    # Notepad adds ".txt" to the name that one types.
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    if suffix not in _PARSERS:
        raise UsageError(f"{path}: a config file's name must end in .toml, .yaml, .yml or .json.")
    text = _KEY.sub(lambda key: key[0].replace("\xa0", " "), read_text(path))
    try:
        values = _PARSERS[suffix](text) if text.strip() else {}
        if not isinstance(values, dict):
            raise BrokenFile(1, f"expected options with their values, but found {brief(values)}.")
        return _fold_keys(values, text)
    except BrokenFile as fault:
        raise UsageError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None


def _fold_keys(values: dict[Any, Any], text: str) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in values.items():
        name = fold(str(key))
        if name in folded:
            raise _repeated(text, str(key))
        folded[name] = value.isoformat() if isinstance(value, datetime.date) else value
    return folded


def _repeated(text: str, key: str) -> BrokenFile:
    uses = re.finditer(rf"(?<![\w-]){re.escape(key)}[\"']?\s*[:=]", text)
    line = text.count("\n", 0, max((use.start() for use in uses), default=0)) + 1
    return BrokenFile(line, f"{key!r} is given twice. Remove one.")


def _parse_toml(text: str) -> Any:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        reason, _, place = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", place)
        lines = text.rstrip("\n").split("\n")
        number = min(int(found[1]), len(lines)) if found else len(lines)
        line = lines[number - 1].strip()
    if "overwrite" in reason:
        hint = "The key is given twice. Remove one."
    elif "\\" in line:
        hint = "Put a path with backslashes in single quotes."
    else:
        hint = 'Write key = value, with text in straight quotes (out = "run") and true or false.'
    raise BrokenFile(number, f"{brief(line)} is not valid TOML: {reason}. {hint}")


def _parse_json(text: str) -> Any:
    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        try:
            return without_repeats(pairs)
        except BadRow:
            keys = [key for key, _ in pairs]
            raise _repeated(text, max(keys, key=keys.count)) from None

    try:
        return json.loads(text, object_pairs_hook=build)
    except json.JSONDecodeError as error:
        raise BrokenFile(error.lineno, f"not valid JSON: {error.msg}.") from None


class _YamlLoader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does. In PyYAML's 1.1, 1e-4 is text, 010 is 8 and 1:30 is 90."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [rule for rule in rules if not rule[0].endswith((":int", ":float", ":timestamp"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise BrokenFile(
                    key.start_mark.line + 1, f"{key.value!r} is given twice. Remove one."
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _teach_number(kind: type, pattern: str) -> None:
    tag = f"!{kind.__name__}"
    _YamlLoader.add_implicit_resolver(tag, re.compile(pattern), list("+-.0123456789"))
    _YamlLoader.add_constructor(tag, lambda _, node: kind(node.value))


_teach_number(int, r"[-+]?\d+(_\d+)*$")
_teach_number(float, r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?$")


def _parse_yaml(text: str) -> Any:
    # PyYAML refuses a tab after a value or a colon, which YAML allows.
    text = re.sub(r"(?m)[ \t]+$|(?<=:)\t+|\t+(?=#)", " ", text)
    try:
        values = yaml.load(text, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BrokenFile(
            line,
            f"not valid YAML: {error.problem}. Write key: value, indent with spaces, and put "
            "a path with backslashes in single quotes.",
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BrokenFile(line, "the line holds a control character. Remove it.") from None
    return {} if values is None else values


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}
