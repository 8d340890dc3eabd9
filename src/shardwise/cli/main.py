"""The `shardwise` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from shardwise.cli.check import check
from shardwise.cli.data import data
from shardwise.cli.diff import diff
from shardwise.cli.evaluate import evaluate
from shardwise.cli.inspect import inspect
from shardwise.cli.nemo_flags import WithNemoFlags
from shardwise.cli.plan import plan
from shardwise.cli.reshard import reshard
from shardwise.cli.train import train
from shardwise.console import remark, say
from shardwise.errors import UsageError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train)
app.command()(evaluate)
app.command()(plan)
app.command()(check)
app.command()(data)
app.command(cls=WithNemoFlags)(reshard)
app.command()(inspect)
app.command()(diff)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"shardwise {version('shardwise')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train on any parallel layout and get the answer that one device would."""


def main() -> None:
    try:
        app(prog_name="shardwise")
    except UsageError as error:
        remark(f"error: {error}")
        sys.exit(2)
