"""A run with everything looked up and checked: all that its ranks are given."""

import functools
from dataclasses import dataclass
from typing import Any

from shardwise.checkpoint import Adapter
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.data import Dataset
from shardwise.model.experts import factor_names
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
    token_names: tuple[str, ...] = ()
    """Of the tokens that train beside LoRA."""

    @property
    def options(self) -> TrainOptions:
        return self.spec.options

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """One for the whole run, as it keeps the frozen weights' checksums between saves."""
        lora, weights = self.spec.lora, self.source.weights
        if lora is None:
            return None
        factors = {
            name: factor_names(name) for name in (*lora.targets, *self.spec.trained_token_weights)
        }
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
            **({"lora_tokens": list(self.spec.lora.tokens)} if self.spec.lora else {}),
        }
