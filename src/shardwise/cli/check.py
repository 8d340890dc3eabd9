"""`shardwise check`."""

from typing import Any

import typer

from shardwise.cli.options import with_options
from shardwise.cli.train import ConfigFile, reporting_failure
from shardwise.console import say
from shardwise.data import DataOptions
from shardwise.train.config_file import merged_options
from shardwise.train.options import TrainOptions


@with_options(TrainOptions, DataOptions)
def check(config: ConfigFile = None, **given: Any) -> None:
    """Rehearse a layout on a shrunken model, against transformers. Exits with 1 if they differ."""
    options, data_options = merged_options(config, given)
    # Imported here, so that the other commands start without the trainer.
    from shardwise.plan.check import describe, rehearse, report
    from shardwise.plan.shrink import shrink
    from shardwise.train.job.inputs.model import StartingModel
    from shardwise.train.trials.trial import tried_spec

    model = StartingModel(options)
    full_size = model.narrowed(tried_spec(model.config, model.options, data_options.seq_len))
    spec = shrink(full_size)
    for name in ("dp", "replicas"):
        if (fewer := getattr(spec.dims, name)) != (asked := getattr(full_size.dims, name)):
            say(f"{name} is lowered from {asked} to {fewer}: further ranks do the same.")
    say(describe(spec))
    with reporting_failure():
        verdicts = rehearse(spec)
    say("\n".join(report(verdicts)))
    raise typer.Exit(1 if any(verdict.wrong for verdict in verdicts.values()) else 0)
