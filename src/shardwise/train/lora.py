"""LoRA: a frozen matrix W acts as W + scale * B @ A, and that sum is never built.

The factors of `x.weight` are the parameters `x.weight_lora_a` [r, in] and `x.weight_lora_b`
[out, r]. An experts module has a leading dimension of experts on all three.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from shardwise.errors import UsageError, did_you_mean
from shardwise.families import Experts, Family, Projection
from shardwise.layout import Part, Placement, Replicate, Shard
from shardwise.ops.experts import activation_name, lora_experts
from shardwise.train.fresh import fill_random
from shardwise.train.linear import Linear, linear
from shardwise.train.options import TrainOptions, comma_separated


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: Mapping[str, Projection]
    """By the name of the frozen matrix, in the model's order."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def factor_names(weight: str) -> tuple[str, str]:
    return f"{weight}_lora_a", f"{weight}_lora_b"


def choose_lora(options: TrainOptions, model: nn.Module, family: Family) -> Lora | None:
    if not options.lora:
        return None
    found = {name: family.projection(name) for name, _ in model.named_parameters()}
    projections = {name: projection for name, projection in found.items() if projection}
    choices = sorted({word for p in projections.values() for word in (p.block, p.name)})
    asked = set(comma_separated(options.lora_targets))
    for word in sorted(asked - {"all", *choices}):
        raise UsageError(
            f"--lora-targets {word!r} matches nothing in this model.{did_you_mean(word, choices)} "
            f"Choose from all, {', '.join(choices)}."
        )
    targets = {
        name: projection
        for name, projection in projections.items()
        if not asked or asked & {"all", projection.block, projection.name}
    }
    alpha = 2.0 * options.lora if options.lora_alpha is None else options.lora_alpha
    return Lora(options.lora, alpha, targets)


def add_lora(model: nn.Module, lora: Lora, family: Family) -> None:
    """Freezes a model on the meta device, and adds fp32 factors to the targets that it has."""
    model.requires_grad_(False)
    for name, weight in list(model.named_parameters()):
        if name not in lora.targets:
            continue
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        *experts, rows, columns = weight.shape
        shapes = ((*experts, lora.rank, columns), (*experts, rows, lora.rank))
        for factor, shape in zip(factor_names(attribute), shapes, strict=True):
            module.register_parameter(factor, nn.Parameter(torch.empty(shape, device="meta")))
        if isinstance(module, nn.Linear):
            module.__class__ = LoraLinear
            vars(module)["lora_scale"] = lora.scale
        else:
            assert family.experts
            activation = _activation(module)
            module.forward = functools.partial(
                _experts_forward, module, family.experts, lora.scale, activation
            )


def factor_placements(weight: str, ndim: int, placement: Placement) -> dict[str, Placement]:
    """A split of the matrix's columns goes to A, and one of its rows to B."""
    a, b = factor_names(weight)
    splits_columns = isinstance(placement, Shard) and placement.dim == ndim - 1
    return {a: placement, b: Replicate()} if splits_columns else {a: Replicate(), b: placement}


def fill_a(out: torch.Tensor, part: Part, *, name: str, seed: int) -> None:
    """Uniform within 1 / sqrt(inputs), as in PEFT. B starts at zero."""
    bound = part.shape[-1] ** -0.5
    fill_random(
        out, part, name=name, seed=seed, draw=lambda t, g: t.uniform_(-bound, bound, generator=g)
    )


class LoraLinear(Linear):
    weight_lora_a: torch.Tensor
    weight_lora_b: torch.Tensor
    lora_scale: float

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        low_rank = linear(input, self.weight_lora_a) * self.lora_scale
        # B's gradient is computed in B's layout, and matmuls with short output rows are slow.
        return super().forward(input) + linear(low_rank, self.weight_lora_b.T.contiguous().T)


def _activation(experts: nn.Module) -> str:
    name = activation_name(experts.act_fn)
    if name is None:
        raise UsageError(
            f"LoRA on experts needs a SiLU, GELU or ReLU gate, but this model's is "
            f"{experts.act_fn}. Use --lora-targets attention."
        )
    return name


def _experts_forward(
    module: nn.Module,
    names: Experts,
    scale: float,
    activation: str,
    hidden: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    **stand_ins: torch.Tensor,
) -> torch.Tensor:
    def factors(weight: str) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not hasattr(module, factor_names(weight)[0]):
            return None
        a, b = (stand_ins.get(name, getattr(module, name)) for name in factor_names(weight))
        return a, b

    return lora_experts(
        hidden,
        expert_ids,
        expert_weights,
        getattr(module, names.gate_up),
        getattr(module, names.down),
        gate_up_lora=factors(names.gate_up),
        down_lora=factors(names.down),
        scale=scale,
        activation=activation,
    )
