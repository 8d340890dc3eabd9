"""Command-line flags from dataclasses, so that commands and config files share one definition."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any

import typer

Command = Callable[..., None]


def with_options(
    *classes: type, only: Collection[str] | None = None, without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Gives a command, in place of its `**given`, a flag for each field that has help text.

    `given` receives only the flags that the user typed, so that they can override a config file.
    A field's metadata holds its `help` and, optionally, a `metavar`.
    """
    flags = {
        field.name: _flag(field, hints[field.name])
        for cls in classes
        for hints in [typing.get_type_hints(cls)]
        for field in dataclasses.fields(cls)
        if "help" in field.metadata
        and field.name not in without
        and (only is None or field.name in only)
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> None:
            typed = {name: values.pop(name) for name in flags}
            given = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in typed.items()
                if value is not None and value != []
            }
            command(**values, **given)

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [*(p for p in own if p.kind is not p.VAR_KEYWORD), *flags.values()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _flag(field: dataclasses.Field[Any], hint: Any) -> inspect.Parameter:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        (hint,) = set(typing.get_args(hint)) - {type(None)}
    if typing.get_origin(hint) is tuple:
        hint = types.GenericAlias(list, typing.get_args(hint)[0])
    flag = field.name.replace("_", "-")
    help_text = field.metadata["help"]
    if field.default not in (dataclasses.MISSING, None, ()):
        switch = flag if field.default else f"no-{flag}"
        help_text += f"  [default: {switch if hint is bool else field.default}]"
    option = typer.Option(
        f"--{flag}/--no-{flag}" if hint is bool else f"--{flag}",
        help=help_text,
        metavar=field.metadata.get("metavar", "<str>" if hint == list[str] else None),
        show_default=False,
    )
    annotation = Annotated[hint | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
