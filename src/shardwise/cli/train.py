"""`shardwise train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.config_file import read_options
from shardwise.cli.options import pick, with_options
from shardwise.console import remark
from shardwise.data import DataOptions
from shardwise.train.faults import RunFailed
from shardwise.train.options import TrainOptions

ConfigFile = Annotated[
    Path | None, typer.Argument(help="A TOML or YAML file of options. Flags override it.")
]


def merged_options(config: Path | None, given: dict[str, Any]) -> tuple[TrainOptions, DataOptions]:
    values = read_options(config, TrainOptions, DataOptions) if config else {}
    if given.keys() & {"steps", "epochs"}:
        values = {key: value for key, value in values.items() if key not in ("steps", "epochs")}
    return pick(TrainOptions, values | given), pick(DataOptions, values | given)


@with_options(TrainOptions, DataOptions)
def train(config: ConfigFile = None, **given: Any) -> None:
    """Fine-tune a model on any layout. Run it again on the same --out to resume."""
    options, data_options = merged_options(config, given)
    # Imported here, so that the other commands start without the runtime.
    from shardwise.train.job import entry

    try:
        status = entry.train(options, data_options)
    except RunFailed as failure:
        remark(f"error: {failure}")
        status = 1
    raise typer.Exit(status)
