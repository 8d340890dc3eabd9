"""Prints docs/reference.md: every command and every public name, from the code."""

import inspect
import itertools
import re
import typing

import typer.main

import shardwise
from shardwise.cli.main import app

_OF_TRAINING = ("train", "evaluate", "TrainResult", "Sample")
_HEAD = """\
# Reference

`make reference` writes this page from the code. Each flag of `train` is also a key of its config
file and a keyword of [`sw.train`](#swtrain), with `_` for `-`. A switch has an opposite,
such as `--no-pack`."""


def _cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def _value(annotation):
    """What follows a flag: its choices, or its kind."""
    if typing.get_origin(annotation) is typing.Literal:
        return "|".join(typing.get_args(annotation))
    kinds = {int: "N", float: "X", bool: ""}
    inner = typing.get_args(annotation)
    return _value(inner[0]) if inner else kinds.get(annotation, "TEXT")


def _row(parameter):
    name = max(parameter.opts, key=len)
    if name.startswith("-"):
        name = f"{name} {_value(parameter.type_descriptor.annotation)}".strip()
    text, _, default = (parameter.help or "").partition("[default: ")
    default = default.rstrip("]") or (
        "" if parameter.default in (None, False) else parameter.default
    )
    if parameter.secondary_opts:
        default = "off" if default.startswith("no-") else "on"
    return f"| `{_cell(name)}` | {default} | {_cell(text)} |"


def commands():
    of_train = []
    for name, command in typer.main.get_command(app).commands.items():
        rows = [_row(each) for each in command.params if not each.hidden]
        shared = [row for row in rows if row in of_train]
        yield f"## shardwise {name}\n\n{_cell(command.help)}"
        if len(shared) == len(of_train) > 0:
            yield "It takes every flag of `train`."
        elif shared:
            flags = (re.search(r"`([^ `]+)", row)[1] for row in shared)
            yield f"Of `train`'s, it takes {', '.join(f'`{flag}`' for flag in flags)}."
        if own := [row for row in rows if row not in shared]:
            yield "\n".join(["| Flag or argument | Default | Meaning |", "|---|---|---|", *own])
        of_train = of_train or rows


def _signature(value):
    """Without annotations, which each Python prints in its own way."""
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"]
    return str(inspect.Signature(bare))


def _prose(docstring):
    """A section such as "Args:" becomes a list."""
    text, *section = re.split(r"\n(?:Args|Attributes):\n", docstring)
    entries = re.findall(r"(?m)^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", "".join(section))
    listed = [f"- `{name}`: {' '.join(meaning.split())}" for name, meaning in entries]
    return "\n".join([text, *listed]).strip()


def names():
    for name in [*_OF_TRAINING, *(x for x in shardwise.__all__ if x not in _OF_TRAINING)]:
        value = getattr(shardwise, name)
        is_called = inspect.isfunction(value) or inspect.isfunction(vars(value).get("__init__"))
        yield f"## sw.{name}"
        if is_called:
            yield f"`{name}{_signature(value)}`"
        if value.__doc__ and not value.__doc__.startswith(f"{name}("):
            yield _prose(inspect.cleandoc(value.__doc__))


def page():
    return "\n\n".join(itertools.chain([_HEAD], commands(), names())) + "\n"


if __name__ == "__main__":
    print(page(), end="")
