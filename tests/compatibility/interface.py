"""The public interface as plain data. `python -m tests.compatibility.interface` prints it."""

import enum
import inspect
import json
import typing

import typer.main

import shardwise
from shardwise import apex, jax, xla
from shardwise.cli.main import app


def _parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _exports():
    for prefix, module in {"": shardwise, "apex.": apex, "jax.": jax, "xla.": xla}.items():
        yield from ((prefix + name, getattr(module, name)) for name in module.__all__)


def python_names():
    """Each name's parameters as [name, kind, default]. A name that takes none has None."""
    names = {}
    for name, value in _exports():
        if not inspect.isclass(value):
            names[name] = _parameters(value)
            continue
        names[name] = None
        for member, it in vars(value).items():
            if inspect.isfunction(it) and (member == "__init__" or member[0] != "_"):
                names[f"{name}.{member}"] = _parameters(it)
            elif member[0] != "_" and isinstance(it, property | enum.Enum):
                names[f"{name}.{member}"] = None
    return names


def _choices(annotation):
    inner = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return sorted(inner)
    return [choice for each in inner for choice in _choices(each)]


def commands():
    """Each command's flags and arguments, with the choices of those that have some."""
    return {
        name: {
            spelling: _choices(option.type_descriptor.annotation)
            for option in command.params
            for spelling in (*option.opts, *option.secondary_opts)
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


if __name__ == "__main__":
    sections = {"python": python_names(), "commands": commands()}
    lines = (
        f" {json.dumps(title)}: {{\n"
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        + "\n }"
        for title, part in sections.items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
