"""A run with everything looked up and checked: all that its ranks are given."""

import dataclasses
import datetime
import functools
import importlib.util
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint import Adapter
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.data import DataOptions, Dataset, load_tokenizer, prepare
from shardwise.errors import UsageError
from shardwise.model.configs import setting
from shardwise.model.experts import factor_names
from shardwise.paths import expanded
from shardwise.train.initial import initial_tensors
from shardwise.train.job.folder import RunFolder
from shardwise.train.job.source import Source
from shardwise.train.options import TrainOptions
from shardwise.train.spec import TrainSpec

_WARMUP_SHARE = 0.03


@dataclass(frozen=True)
class Run:
    spec: TrainSpec
    source: Source
    dataset: Dataset
    eval_dataset: Dataset | None
    folder: RunFolder
    device_type: str
    date: str
    """What chat templates take for today, through every resume."""
    steps: int

    @property
    def options(self) -> TrainOptions:
        return self.spec.options

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """One for the whole run, as it keeps the frozen weights' checksums between saves."""
        lora, weights = self.spec.lora, self.source.weights
        if lora is None:
            return None
        factors = {name: factor_names(name) for name in lora.targets}
        transposed = tuple(name for name, its in lora.targets.items() if its.is_transposed)
        return Adapter(None if weights is None else str(weights), lora.scale, factors, transposed)

    @functools.cached_property
    def initial(self) -> dict[str, LazyTensor]:
        """For the ranks alone to ask: it holds open files, so it cannot be sent to them."""
        return initial_tensors(self.spec, self.source.weights)

    def settings(self) -> dict[str, Any]:
        """What the trajectory depends on, by option name. A resume must find the same."""
        return {
            "model": self.source.fingerprint,
            "seq_len": self.spec.seq_len,
            "data": self.dataset.fingerprint,
            **self.options.result_settings(),
        }


def check_required(options: TrainOptions) -> None:
    """What can be refused without loading anything."""
    for name, what in (("model", "NAME_OR_DIR"), ("data", "FILE"), ("out", "DIR")):
        if not getattr(options, name):
            raise UsageError(f"--{name} {what} is required, as a flag or in the config file.")
    for flag, paths in (("--data", options.data), ("--eval-data", options.eval_data)):
        for path in paths:
            if not expanded(path).exists():
                raise UsageError(f"{flag} {path} does not exist. Give a file or a folder.")
    if options.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UsageError("--tensorboard needs TensorBoard. Install the `tensorboard` extra.")


def check_positions(spec: TrainSpec) -> None:
    """A table of learned positions has no rows past its end."""
    most = setting(spec.config, ["max_position_embeddings", "max_target_positions"])
    model = spec.meta_model()
    tables = set(model.modules()) - {model.get_input_embeddings()}
    # Some tables start with a row or two for padding.
    is_learned = any(isinstance(m, nn.Embedding) and 0 <= len(m.weight) - most <= 2 for m in tables)
    if 0 < most < spec.seq_len and is_learned:
        raise UsageError(
            f"--seq-len {spec.seq_len} is past the {most} positions that this model has learned "
            f"embeddings for. Use --seq-len {most} or less."
        )


def choose_device(options: TrainOptions, local_ranks: int) -> str:
    gpus = torch.cuda.device_count()
    if options.device == "cpu" or (options.device == "auto" and not gpus):
        return "cpu"
    if gpus < local_ranks:
        raise UsageError(
            f"This layout needs {local_ranks} GPUs on this machine, but torch sees {gpus}. "
            "Lower the degrees, or rehearse with --device cpu."
        )
    return "cuda"


def prepare_run(
    spec: TrainSpec,
    source: Source,
    data_options: DataOptions,
    folder: RunFolder,
    device_type: str,
    earlier_date: str | None,
) -> Run:
    """Tokenizes the data, and gives every default that depends on it a value."""
    options = spec.options
    date = data_options.date or earlier_date or datetime.date.today().isoformat()
    data_options = dataclasses.replace(data_options, date=date)
    dataset = _tokenize(options.data, source, data_options, spec)
    held_out = None
    if options.eval_data:
        held_out = _tokenize(options.eval_data, source, data_options, spec)
    steps = options.steps or math.ceil((options.epochs or 1) * len(dataset) / options.batch)
    lora = spec.lora
    options = dataclasses.replace(
        options,
        steps=steps,
        epochs=None,
        lr=(2e-4 if lora else 2e-5) if options.lr is None else options.lr,
        warmup=math.ceil(_WARMUP_SHARE * steps) if options.warmup is None else options.warmup,
        router_loss=spec.router_loss,
        lora_alpha=lora.alpha if lora else None,
        lora_targets=tuple(sorted({p.path for p in lora.targets.values()})) if lora else (),
        export_dtype=options.export_dtype or ("fp32" if lora else options.dtype),
    )
    spec = dataclasses.replace(spec, options=options)
    return Run(spec, source, dataset, held_out, folder, device_type, date, steps)


def _tokenize(
    paths: tuple[str, ...], source: Source, options: DataOptions, spec: TrainSpec
) -> Dataset:
    dataset = prepare(paths, load_tokenizer(source.assets), options)
    if dataset.max_token_id >= spec.sizes.vocabulary:
        raise UsageError(
            f"The data holds token id {dataset.max_token_id}, but the model's vocab_size is "
            f"{spec.sizes.vocabulary}. Use the model's own tokenizer, or a larger vocab_size."
        )
    return dataset
