"""`shardwise plan`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.options import with_options
from shardwise.cli.train import ConfigFile
from shardwise.console import say
from shardwise.data import DataOptions
from shardwise.errors import UsageError
from shardwise.options import flag, pick
from shardwise.plan.machine import Machine
from shardwise.train.config_file import merged_options, read_options
from shardwise.train.options import TrainOptions


@with_options(Machine, TrainOptions, DataOptions)
def plan(
    config: ConfigFile = None,
    top: Annotated[int, typer.Option(help="How many layouts to list.")] = 5,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show one layer's ops under the best layout.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    **given: Any,
) -> None:
    """List the layouts that fit, best first. Of train's options, those that you give are kept."""
    if "devices" not in given:
        raise UsageError("--devices is missing. Say how many to plan for, as in --devices 8.")
    if top < 1:
        raise UsageError(f"--top {top} must be at least 1.")
    machine = pick(Machine, given)
    for_train = {name: value for name, value in given.items() if name not in vars(machine)}
    options, data_options = merged_options(config, for_train)
    if options.device != "cpu":  # as `train` chooses on a GPU
        options = dataclasses.replace(options, dtype=options.dtype or "bf16")
    in_file = read_options(config) if config else {}
    # Imported here, so that the other commands start without the trainer.
    from shardwise.plan.ranking.request import Request
    from shardwise.plan.report import render
    from shardwise.plan.summary import make_plan
    from shardwise.train.job.inputs.model import StartingModel

    model = StartingModel(options)
    request = Request(
        model.options, data_options.seq_len, machine, frozenset([*in_file, *for_train])
    )
    words = _words(config, for_train)
    result = make_plan(model.config, request, top=top, explained=explain, words=words)
    say(json.dumps(result, indent=2) if as_json else render(result))
    raise typer.Exit(0 if result["layouts"] else 1)


def _words(config: Path | None, given: dict[str, Any]) -> list[str]:
    words = [str(config)] if config else []
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        for item in value if isinstance(value, tuple) else [value]:
            words += [flag(name), str(item)]
    return words
