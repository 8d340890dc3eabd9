"""Objectives: a sample's loss from its log-probabilities, with no rank or micro-batch in sight."""

import collections
import functools
import hashlib
import numbers
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
    if isinstance(value, numbers.Real):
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


def fingerprint(objective: Objective) -> str:
    """Of its code and the numbers that it is bound to, wherever it was defined."""
    return hashlib.sha256(ascii(list(_traits(objective, set(), None))).encode()).hexdigest()[:16]


def _traits(value: Any, seen: set[int], home: str | None) -> Iterator[Any]:
    """It follows calls of functions from the objective's `home` module, and no others."""
    if isinstance(value, numbers.Number):
        yield str(value)
    elif id(value) in seen:
        return
    elif isinstance(value, types.CodeType):
        yield value.co_code, value.co_names
        for constant in value.co_consts:
            yield from [constant] if isinstance(constant, str) else _traits(constant, seen, home)
    elif isinstance(value, tuple):
        yield from (trait for item in value for trait in _traits(item, seen, home))
    elif isinstance(value, functools.partial):
        keywords = (item for _, item in sorted(value.keywords.items()))
        yield from _traits((value.func, *value.args, *keywords), seen, home)
    elif isinstance(value, types.MethodType):
        yield from _traits((value.__func__, _numbers_in(value.__self__)), seen, home)
    elif isinstance(value, types.FunctionType):
        if home in (None, value.__module__):
            seen.add(id(value))
            yield from _traits((value.__code__, *_bound_values(value)), seen, value.__module__)
    elif home is None and callable(value):
        method = value.forward if isinstance(value, torch.nn.Module) else value.__call__
        yield from _traits(method, seen, home) if isinstance(method, types.MethodType) else ()


def _bound_values(function: types.FunctionType) -> Iterator[Any]:
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    yield from map(function.__globals__.get, function.__code__.co_names)


def _numbers_in(instance: Any) -> tuple[Any, ...]:
    return tuple(
        x for x in getattr(instance, "__dict__", {}).values() if isinstance(x, float | int)
    )
