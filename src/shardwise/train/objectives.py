"""Objectives: a sample's loss from its log-probabilities, with no rank or micro-batch in sight."""

import collections
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from shardwise.errors import UsageError
from shardwise.train.options import TrainOptions

WITH_GRADIENT = ""
"""The name under which a scorer counts the losses that have one."""
_OUR_METRICS = (
    *("step", "loss", "aux_loss", "tokens", "expert_load", "grad_norm", "lr", "seconds"),
    *("tokens_per_s", "flops_per_s", "peak_memory_bytes", WITH_GRADIENT),
)


@dataclass(frozen=True)
class Sample:
    """What an objective is told of the sample whose log-probabilities it gets.

    Attributes:
        columns: its row's other fields, as the data has them.
        tokens: the id of each trained token.
        lengths: how many of those each of its texts has. A pair has chosen, and then rejected.
        reference: the log-probabilities of the `reference` model for the same tokens.
    """

    columns: Mapping[str, Any]
    tokens: Tensor
    lengths: tuple[int, ...]
    _reference: Tensor | None = field(default=None, repr=False)

    @property
    def reference(self) -> Tensor:
        if self._reference is None:
            raise UsageError(
                "The objective reads sample.reference, but no reference model was named. Pass "
                "reference=, with the model that the run starts from or another like it."
            )
        return self._reference


Objective = Callable[[Tensor, Sample], Any]
"""It returns a scalar loss, or that and a dict of scalars to log."""


def dpo(logprobs: Tensor, sample: Sample, beta: float) -> tuple[Tensor, dict[str, Tensor]]:
    ratios = (logprobs - sample.reference).split(sample.lengths)
    chosen, rejected = (beta * side.sum() for side in ratios)
    margin = chosen - rejected
    rewards = {"chosen_reward": chosen, "rejected_reward": rejected}
    return -F.logsigmoid(margin), {"margin": margin, "accuracy": margin > 0, **rewards}


def objective_of(options: TrainOptions) -> Objective | None:
    """None for SFT, whose loss is a mean over tokens and has a faster path."""
    if options.objective == "dpo":
        return functools.partial(dpo, beta=options.dpo_beta)
    return options.own_objective


class Scorer:
    """Runs an objective on the samples of a step that this rank has, and keeps what it logs."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._logged = collections.defaultdict[str, list[Any]](list)

    def summed_loss(self, logprobs: Tensor, samples: Sequence[tuple[Sample, int]]) -> Tensor:
        """Each sample comes with the seed of whatever the objective draws from torch."""
        # With no sample, or constant losses, this rank must still build the same backward graph.
        losses, device = [logprobs[:0].sum()], logprobs.device
        pieces = logprobs.split([len(sample.tokens) for sample, _ in samples] or [0])
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for own, (sample, seed) in zip(pieces, samples, strict=False):
                torch.default_generator.manual_seed(seed)
                if device.type == "cuda":
                    torch.cuda.manual_seed(seed)
                result = self._objective(own.clone(), sample)
                has_metrics = isinstance(result, tuple) and isinstance(result[-1], Mapping)
                loss, metrics = result if has_metrics and len(result) == 2 else (result, {})
                losses.append(_scalar(loss, "loss").to(device, torch.float32))
                self._logged[WITH_GRADIENT].append(losses[-1].requires_grad)
                for name, value in metrics.items():
                    self._logged[_checked_name(name)].append(_scalar(value, repr(name)).detach())
        return torch.stack(losses).sum()

    def sums(self) -> dict[str, tuple[float, int]]:
        """Of each logged number, with how many samples gave it."""
        return {name: (sum(map(float, its)), len(its)) for name, its in self._logged.items()}


def _scalar(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(())
    if isinstance(value, numbers.Real | np.bool_):
        return torch.tensor(float(value), dtype=torch.float64)
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise UsageError(
        f"The objective's {what} is {found[:80]}, but must be one number. Return a scalar such as "
        "-logprobs.mean(), or that and a dict of scalars to log."
    )


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or name in _OUR_METRICS or name.startswith(("eval_", "initial_")):
        raise UsageError(f"The objective logs {name!r}, which the run cannot. Use another name.")
    return name
