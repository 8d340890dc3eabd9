"""LoRA: a frozen matrix W acts as W + scale * B @ A.

The factors of `x.weight` are the parameters `x.weight_lora_a` [r, in] and `x.weight_lora_b`
[out, r]. An experts module has a leading dimension of experts on all three. The sum is built only
for experts that run their own code.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from shardwise.errors import UsageError, did_you_mean
from shardwise.layout import Placement, Shard
from shardwise.model import facts
from shardwise.model.experts import factor_names, is_experts, is_own_experts, matrices, standing_in
from shardwise.model.quantized import held_by, matrix, named_weights
from shardwise.model.structure import Structure, aliases, within
from shardwise.model.survey import Survey, is_linear, is_transposed_linear
from shardwise.ops import dense
from shardwise.train.freezing import named_by
from shardwise.train.linear import Linear, linear
from shardwise.train.options import TrainOptions, comma_separated

_ROUTER = re.compile(r"(.*\.)?(router(\..*)?|gate)")


@dataclass(frozen=True)
class Projection:
    block: str
    """attention (with all else that mixes tokens), mlp or experts."""
    name: str
    """Such as `q_proj`."""
    path: str
    """From the layer to the module, or for experts to the parameter: `self_attn.q_proj`."""
    is_transposed: bool = False
    """Whether the matrix is [in, out]."""


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: Mapping[str, Projection]
    """By the name of the frozen matrix, in the model's order."""
    tokens: tuple[int, ...] = ()
    """Those whose rows of the embedding and the head train too. See `token_rows`."""
    ranks: Mapping[str, int] = field(default_factory=dict)
    """Of the targets to which an adapter gave another rank. The scale is the same for all."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def factor_shapes(self, name: str, shape: torch.Size) -> dict[str, tuple[int, ...]]:
        *experts, outputs, inputs = shape
        if self.targets[name].is_transposed:
            outputs, inputs = inputs, outputs
        (a, b), rank = factor_names(name), self.ranks.get(name, self.rank)
        return {a: (*experts, rank, inputs), b: (*experts, outputs, rank)}

    def factor_placements(self, name: str, ndim: int, split: Placement) -> dict[str, Placement]:
        """A split of the matrix's inputs goes to A, and one of its outputs to B."""
        (a, b), last = factor_names(name), ndim - 1
        if not isinstance(split, Shard) or split.dim < last - 1:
            return {a: split, b: split}
        if (split.dim == last) != self.targets[name].is_transposed:
            return {a: Shard(last, segments=split.segments)}
        return {b: Shard(last - 1, segments=split.segments)}


def projections(model: nn.Module, structure: Structure, survey: Survey) -> dict[str, Projection]:
    """The matrices in the layers that a low-rank update can be added to."""
    tied, unused = aliases(model), set(survey.unused)
    excluded = {*tied, *tied.values()}
    return {
        name: projection
        for layer in structure.layers
        for name, projection in _in_layer(model.get_submodule(layer), layer, structure, survey)
        if name not in excluded and structure.key(name) not in unused
    }


def _in_layer(
    layer: nn.Module, prefix: str, structure: Structure, survey: Survey
) -> Iterator[tuple[str, Projection]]:
    kind = structure.key(f"{prefix}.")
    routers = [router.path for key, router in survey.routers.items() if key.startswith(kind)]
    for path, module in layer.named_modules():
        if is_linear(module):
            key = structure.key(f"{prefix}.{path}")
            if key in survey.not_linear or within(path, routers) or _ROUTER.fullmatch(path):
                continue
            mixes = within(key, (*survey.attention, *survey.mixers))
            block = "attention" if mixes or re.search(r"(attn|attention)\.", path) else "mlp"
            name, is_transposed = path.rpartition(".")[2], is_transposed_linear(module)
            yield f"{prefix}.{path}.weight", Projection(block, name, path, is_transposed)
        elif is_experts(module) or is_own_experts(module):
            is_transposed = bool(getattr(module, "is_transposed", False))
            for name, weight in module.named_parameters(recurse=False):
                if name in matrices(module) if is_experts(module) else weight.ndim == 3:
                    projection = Projection("experts", name, f"{path}.{name}", is_transposed)
                    yield f"{prefix}.{path}.{name}", projection


def choose_lora(
    options: TrainOptions, model: Any, structure: Structure, survey: Survey
) -> Lora | None:
    if not options.lora:
        return None
    refused = facts.NO_LORA.get(model.config.model_type)
    found = {n: p for n, p in projections(model, structure, survey).items() if p.name != refused}
    if not found:
        raise UsageError(
            "--lora needs linear layers or experts, but this model's layers have none."
        )
    choices = sorted({word for p in found.values() for word in (p.block, p.name)})
    asked = set(comma_separated(options.lora_targets))
    for word in sorted(asked - {"all", *choices}):
        raise UsageError(
            f"--lora-targets {word!r} matches nothing in this model.{did_you_mean(word, choices)} "
            f"Choose from all, {', '.join(choices)}."
        )
    others = [named_by(each, options, model, structure) for each in ("freeze", "unfreeze")]
    targets = {
        name: projection
        for name, projection in found.items()
        if not asked or asked & {"all", projection.block, projection.name}
        if not any(name in each for each in others)
    }
    if not targets:
        raise UsageError("--freeze and --unfreeze leave LoRA no target. Name less, or drop --lora.")
    alpha = 2.0 * options.lora if options.lora_alpha is None else options.lora_alpha
    return Lora(options.lora, alpha, targets)


def add_lora(model: nn.Module, lora: Lora, fast_experts: tuple[str, ...]) -> None:
    """Adds fp32 factors to the targets that a model on the meta device has."""
    for name, weight in list(named_weights(model)):
        if name not in lora.targets:
            continue
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        shapes = lora.factor_shapes(name, weight.shape).values()
        for factor, shape in zip(factor_names(attribute), shapes, strict=True):
            module.register_parameter(factor, nn.Parameter(torch.empty(shape, device="meta")))
        vars(module)["lora_scale"] = lora.scale
        if is_linear(module):
            module.forward = functools.partial(_beside, module, module.forward)
        elif path not in fast_experts:
            module.forward = functools.partial(_merged, module, attribute, module.forward)


def _beside(module: Any, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    # The factors stay fp32 where the weight is one that transformers keeps so.
    a, b = module.weight_lora_a.to(input.dtype), module.weight_lora_b.to(input.dtype)
    held = held_by(module).get("weight")
    is_ours = (
        not held.is_transposed if held else getattr(forward, "__func__", None) is Linear.forward
    )
    # Where a weight is split, so is one of its factors.
    if is_ours and not has_torch_function((a, b)):
        weight = matrix(module, "weight")
        if dense.adapts(input, weight, module.bias, a, b):
            return dense.lora_linear(input, weight, module.bias, a, b, module.lora_scale)
    low_rank = linear(input, a) * module.lora_scale
    # B's gradient is computed in B's layout, and matmuls with short output rows are slow.
    return forward(input) + linear(low_rank, b.T.contiguous().T)


def _merged(
    module: Any, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    a, b = (getattr(module, factor) for factor in factor_names(name))
    update = (b @ a) * module.lora_scale
    is_transposed = getattr(module, "is_transposed", False)
    with standing_in(
        module, {name: getattr(module, name) + (update.mT if is_transposed else update)}
    ):
        return forward(*args, **kwargs)
