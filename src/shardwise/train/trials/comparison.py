"""One step of a shrunken model, by the trainer and by transformers, element by element."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.layout import Part
from shardwise.model import reference
from shardwise.model.configs import quietly
from shardwise.model.experts import factor_names
from shardwise.parallel.state import LocalShard
from shardwise.train.spec import TrainSpec
from shardwise.train.start.fresh import Drawn
from shardwise.train.start.initial import initial_tensors
from shardwise.train.token_rows import picker
from shardwise.train.trials.rows import RandomRows

TOLERANCE = 1e-4
# A gradient that is zero but for rounding is judged against this share of the largest one.
_NOISE_FLOOR = 1e-3
_MOST_DRAWS = 5


@dataclass(frozen=True)
class Step:
    """What one rank, or transformers, ends a step with."""

    numbers: dict[str, float]
    gradients: dict[str, tuple[Part, NDArray[np.float32]]]

    @staticmethod
    def of(numbers: dict[str, float], shards: Iterable[LocalShard]) -> "Step":
        gradients = {}
        for shard in (shard for shard in shards if shard.parameter.requires_grad):
            grad = shard.local_grad
            grad = torch.zeros(shard.part.local_shape) if grad is None else grad.clone()
            gradients[shard.name] = shard.part, grad.numpy()
        return Step(numbers, gradients)


@dataclass(frozen=True)
class Difference:
    name: str
    rank: int | None
    """Where it is largest. None for a number that all ranks share, or elements that none holds."""
    error: float
    """The largest, as a share of the largest expected element. Never NaN."""


@dataclass(frozen=True)
class Verdict:
    numbers: list[Difference]
    gradients: list[Difference]
    """Worst first."""

    @property
    def wrong(self) -> list[Difference]:
        return [each for each in (*self.numbers, *self.gradients) if each.error > TOLERANCE]


def expected_step(spec: TrainSpec, rows: RandomRows, folder: Path) -> Step:
    """transformers' step on a random model, which it saves so that our loading is compared too.

    Some draws magnify rounding past the tolerance, as when a norm meets a vector near zero. They
    show themselves when the weights are moved by a rounding error, and are drawn again.
    """
    draws = []
    for seed in range(spec.options.seed, spec.options.seed + _MOST_DRAWS):
        model = reference.random_model(spec.config, seed)
        before = _transformers_step(model, spec, rows)
        step = _transformers_step(reference.rounded_otherwise(model), spec, rows)
        draws.append((compare([before], step).gradients[0].error, model, step))
        if draws[-1][0] < TOLERANCE / 5:
            break
    _, model, step = min(draws, key=lambda draw: draw[0])
    model.generation_config = type(model.generation_config)() if model.can_generate() else None
    # In a process group transformers writes on the first rank alone, but each has its own trial.
    vars(model)["should_save_on_this_rank"] = lambda _: True
    with quietly():
        model.save_pretrained(folder)
    return step


def starting_tensors(spec: TrainSpec, folder: Path) -> dict[str, LazyTensor]:
    return initial_tensors(spec, folder) | _random_factors(spec)


def _random_factors(spec: TrainSpec) -> dict[str, LazyTensor]:
    """B is random too: at zero it would hide A's gradient."""
    if not spec.lora:
        return {}
    shapes = {
        factor: (shape, 0.1)
        for name in spec.lora.targets
        for factor, shape in spec.lora.factor_shapes(name, spec.shapes[name]).items()
    }
    for name in spec.trained_token_weights:
        shapes[factor_names(name)[0]] = (len(spec.lora.tokens), spec.shapes[name][1]), 0.01
    return {
        factor: Drawn(factor, shape, spec.options.seed, functools.partial(_normal, std))
        for factor, (shape, std) in shapes.items()
    }


def _normal(std: float, out: Tensor, generator: torch.Generator) -> None:
    out.normal_(0, std, generator=generator)


def _transformers_step(model: Any, spec: TrainSpec, rows: RandomRows) -> Step:
    """With LoRA the model runs on the merged weights, whose gradients give the factors'."""
    lora, parameters = spec.lora, dict(model.named_parameters())
    factors = {name: lazy.load(lazy.box) for name, lazy in _random_factors(spec).items()}
    names = (*lora.targets, *spec.trained_token_weights) if lora else ()
    before = {name: parameters[name].data for name in names}
    adapted = []
    for name, weight in before.items():
        assert lora
        (a, b), target = factor_names(name), lora.targets.get(name)
        left = factors[b].requires_grad_() if target else picker(lora, len(weight))
        update = lora.scale * left @ factors[a].requires_grad_()
        adapted.append(update.mT if target and target.is_transposed else update)
        parameters[name].data = weight + adapted[-1].detach()
    loss, gradients = reference.loss_and_gradients(model, rows.documents())
    for name, weight in before.items():
        parameters[name].data = weight
    if adapted:
        torch.autograd.backward(adapted, [gradients[name] for name in before])
    trained = (name for name in spec.shapes if name not in spec.frozen)
    gradients = {name: gradients[name] for name in trained if parameters[name].requires_grad}
    gradients |= {name: factor.grad for name, factor in factors.items() if factor.grad is not None}
    whole = {name: (Part.whole(grad.shape), grad.numpy()) for name, grad in gradients.items()}
    norm = math.sqrt(sum(float(grad.double().square().sum()) for grad in gradients.values()))
    return Step({"loss": loss, "gradient norm": norm}, whole)


def compare(ranks: Sequence[Step], expected: Step) -> Verdict:
    """Every rank's own part is compared, so copies that disagree are caught too."""
    numbers = [
        Difference(name, None, max(_relative(r.numbers[name] - value, value) for r in ranks))
        for name, value in expected.numbers.items()
    ]
    wholes: Mapping[str, NDArray[np.float32]] = {
        name: values for name, (_, values) in expected.gradients.items() if values.size
    }
    floor = _NOISE_FLOOR * max(float(np.abs(whole).max()) for whole in wholes.values())
    gradients = [_compare(name, whole, ranks, floor) for name, whole in wholes.items()]
    return Verdict(numbers, sorted(gradients, key=lambda each: -each.error))


def _compare(
    name: str, whole: NDArray[np.float32], ranks: Sequence[Step], floor: float
) -> Difference:
    scale, held = max(float(np.abs(whole).max()), floor), np.zeros(whole.shape, bool)
    differences = []
    for rank, step in enumerate(ranks):
        if name not in step.gradients:
            continue
        part, local = step.gradients[name]
        for box, here in part.boxes():
            held[box.slices] = True
            largest = float(np.abs(local[here.slices] - whole[box.slices]).max())
            differences.append(Difference(name, rank, _relative(largest, scale)))
    if not held.all():
        return Difference(name, None, math.inf)
    return max(differences, key=lambda each: each.error)


def _relative(difference: float, scale: float) -> float:
    error = abs(difference) / max(abs(scale), 1e-30)
    return math.inf if math.isnan(error) else error
