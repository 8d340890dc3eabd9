"""`shardwise check`."""

from typing import Any

import typer

from shardwise.cli.options import with_options
from shardwise.cli.train import ConfigFile, merged_options
from shardwise.console import remark, say
from shardwise.data import DataOptions
from shardwise.train.faults import RunFailed
from shardwise.train.options import TrainOptions


@with_options(TrainOptions, DataOptions)
def check(config: ConfigFile = None, **given: Any) -> None:
    """Rehearse a layout on a shrunken model, against transformers. Exits with 1 if they differ."""
    options, data_options = merged_options(config, given)
    # Imported here, so that the other commands start without the trainer.
    from shardwise.plan.check import describe, rehearse, report
    from shardwise.plan.shrink import shrink
    from shardwise.train.job.source import load_config
    from shardwise.train.trials.trial import tried_spec

    full_size = tried_spec(load_config(options.model), options, data_options.seq_len)
    spec = shrink(full_size)
    if (dp := spec.dims.dp) != full_size.dims.dp:
        say(f"dp is lowered from {full_size.dims.dp} to {dp}: further ranks do the same.")
    say(describe(spec))
    try:
        verdicts = rehearse(spec)
    except RunFailed as failure:
        remark(f"error: {failure}")
        raise typer.Exit(1) from None
    say("\n".join(report(verdicts)))
    raise typer.Exit(1 if any(verdict.wrong for verdict in verdicts.values()) else 0)
