"""`shardwise evaluate`."""

import json
from typing import Annotated, Any

import torch.distributed as dist
import typer

from shardwise.cli.options import with_options
from shardwise.cli.train import ConfigFile, reporting_failure
from shardwise.console import say
from shardwise.data import DataOptions
from shardwise.options import flags_of
from shardwise.train import api
from shardwise.train.options import TrainOptions

_FLAGS = (
    *("model", "base", "tokenizer", "data", "data_weights", "eval_data", "eval_split", "batch"),
    *(
        "objective",
        "dpo_beta",
        "reference",
        "dtype",
        "quantize",
        "device",
        "timeout",
        "micro_batch",
    ),
    *("dp", "replicas", "cp", "tp", "ep", "etp", "pp", "vp", "stage_layers", "sequence_parallel"),
    *(each.name for each in flags_of(DataOptions)),
)


@with_options(TrainOptions, DataOptions, only=_FLAGS)
def evaluate(
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    **given: Any,
) -> None:
    """Print a model's validation loss on any layout, without training."""
    with reporting_failure():
        metrics = api.evaluate(config=config, **given)
    width = max(map(len, metrics))
    lines = (f"{name:<{width}}  {value:.6f}" for name, value in metrics.items())
    if not dist.is_initialized() or dist.get_rank() == 0:
        say(json.dumps(metrics) if as_json else "\n".join(lines))
