"""Reading a file of options: TOML, YAML or JSON."""

import json
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import tomlkit
import yaml
from tomlkit import items

from shardwise.data.read.textfile import MOST_SETTINGS, read_text
from shardwise.data.records import TOO_DEEP, BrokenFile, Spelled, brief, fold
from shardwise.errors import UsageError
from shardwise.options import MOST_DEPTH
from shardwise.paths import expanded

# Up to a line's value. Text that is copied from a web page has no-break spaces there.
# A block of text is matched whole, and left as it is.
_KEY = re.compile(r"(?m)(\|[-+]?\n( .*\n|\n)*)|^[ \xa0-]*([\w-]+[ \xa0]*[:=][ \xa0]*)?")
# As in YAML 1.2. In PyYAML's 1.1, 1e-4 is text, 010 is 8 and 1:30 is 90.
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_HINT = "Put text in straight quotes, and a path with backslashes in single quotes."


def read_config(path: str | Path, *, as_text: Container[str] = ()) -> dict[str, Any]:
    """The file's options, with top-level keys in lower case and `_` for `-`. Dates are strings.

    Those in `as_text` stay as they were typed: the folder 2025_01_31 is no number.
    """
    path = expanded(path)
    # Notepad adds ".txt" to the name that one types.
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    if suffix not in (".toml", ".yaml", ".yml", ".json"):
        raise UsageError(f"{path}: a config file's name must end in .toml, .yaml, .yml or .json.")
    text, size = _KEY.sub(lambda key: key[1] or key[0].replace("\xa0", " "), read_text(path)), 0

    def plain(node: Any, is_text: bool, depth: int) -> Any:
        nonlocal size
        value = _opened(node, is_text)
        size += len(value) + 1 if isinstance(value, str) else 1
        if depth > MOST_DEPTH or size > MOST_SETTINGS + len(text):
            large = f"its aliases spell out past the limit of {MOST_SETTINGS:,} characters."
            raise BrokenFile(1, TOO_DEEP if depth > MOST_DEPTH else large)
        if not isinstance(value, tuple):
            return [plain(x, is_text, depth + 1) for x in value] if type(value) is list else value
        values = {}
        for key, item in value:
            typed = str(plain(key, True, depth + 1))
            if typed == "<<" and isinstance(merged := plain(item, False, depth), dict):
                return merged | plain(tuple(x for x in value if x[0] is not key), False, depth)
            if (name := typed if depth else fold(typed)) in values:
                uses = re.finditer(rf"(?<![\w-]){re.escape(typed)}[\"']?\s*[:=]", text)
                line = text.count("\n", 0, max((use.start() for use in uses), default=0)) + 1
                raise BrokenFile(line, f"{typed!r} is given twice. Remove one.")
            values[name] = plain(item, not depth and name in as_text, depth + 1)
        return values

    try:
        values = plain(_parse(text, suffix), False, 0) if text.strip() else None
        if not isinstance(values, dict | None):
            raise BrokenFile(1, f"expected options with their values, but found {brief(values)}.")
    except BrokenFile as fault:
        raise UsageError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None
    except RecursionError:
        raise UsageError(f"{path}: {TOO_DEEP}") from None
    except (ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise UsageError(f"{path}: {error}") from None
    return values or {}


def _parse(text: str, suffix: str) -> Any:
    try:
        if suffix == ".json":
            return json.loads(text, object_pairs_hook=tuple, parse_float=Spelled)
        if suffix == ".toml":
            return tomlkit.parse(text)
        # libyaml takes the tab of an empty line or a comment for indentation.
        return yaml.compose(re.sub(r"(?m)^\t[ \t]*(?=#|$)", "", text), yaml.CSafeLoader)
    except json.JSONDecodeError as error:
        line, reason = error.lineno, f"not valid JSON: {error.msg}."
    except tomlkit.exceptions.ParseError as error:
        cause = str(error).partition(" at line ")[0].replace("already exists.", "is given twice")
        line, reason = error.line, f"not valid TOML: {cause}. Write key = value. {_HINT}"
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        reason = f"not valid YAML: {error.problem}. Write key: value, indent with spaces. {_HINT}"
    except yaml.reader.ReaderError as error:
        line, reason = text.encode().count(b"\n", 0, error.position) + 1, f"{error.reason}."
    raise BrokenFile(line, TOO_DEEP if "nest" in reason else reason)


def _opened(node: Any, is_text: bool) -> Any:
    """One level of any parser's tree: a tuple of a mapping's pairs, a list, or a value."""
    if isinstance(node, yaml.Node) and not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
        raise BrokenFile(
            node.start_mark.line + 1, f"not valid YAML: the tag {node.tag} is unknown."
        )
    if isinstance(node, yaml.CollectionNode):
        return tuple(node.value) if isinstance(node, yaml.MappingNode) else node.value
    if isinstance(node, yaml.ScalarNode):
        typed, kind = node.value, node.tag.rpartition(":")[2]
        if kind == "null" or is_text or node.style:
            return None if kind == "null" else typed
        if _NUMBER.fullmatch(typed):
            return float(typed) if re.search("[.eE]", typed) else int(typed)
        return typed.lower() in ("true", "yes", "on") if kind == "bool" else typed
    if isinstance(node, dict | list):
        return tuple(node.items()) if isinstance(node, dict) else list(node)
    if isinstance(node, items.Item):
        is_value = isinstance(node, items.String) or (isinstance(node, int | float) and not is_text)
        return node.unwrap() if is_value or isinstance(node, items.Bool) else node.as_string()
    return node.text if is_text and isinstance(node, Spelled) else node
