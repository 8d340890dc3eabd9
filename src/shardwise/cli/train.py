"""`shardwise train`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.options import with_options
from shardwise.console import remark
from shardwise.data import DataOptions
from shardwise.train import api
from shardwise.train.faults import RunFailed
from shardwise.train.options import TrainOptions

ConfigFile = Annotated[
    Path | None, typer.Argument(help="A TOML or YAML file of options. Flags override it.")
]
_RUN_AGAIN = 75
"""The exit status of a run that was interrupted and lost nothing: EX_TEMPFAIL of sysexits.h."""


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    try:
        yield
    except RunFailed as failure:
        remark(f"error: {failure}")
        raise typer.Exit(1) from None


@with_options(TrainOptions, DataOptions)
def train(config: ConfigFile = None, **given: Any) -> None:
    """Fine-tune a model on any layout. Run it again on the same --out to resume."""
    with reporting_failure(), contextlib.suppress(KeyboardInterrupt):
        if api.train(config=config, **given).stopped != "time_limit":
            return
    raise typer.Exit(_RUN_AGAIN)
