"""Cutting a pipeline stage out of an unmodified model, whose own forward pass still runs it.

The layers before the stage hand on what they get, and the last of them hands on the previous
stage's result. The first layer after the stage ends the forward pass.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

from torch import Tensor, nn

from shardwise.model.structure import Structure, within
from shardwise.model.survey import Survey, hidden_argument


class StageEnd(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def stage_of(name: str, structure: Structure, survey: Survey, stages: Collection[range]) -> int:
    """Of a parameter. Outside the layers it is the first stage's, or after them the last's."""
    if (layer := structure.layer_of(name)) is not None:
        return next(stage for stage, layers in enumerate(stages) if layer in layers)
    return len(stages) - 1 if within(name, survey.after_layers) else 0


def cut_stage(
    model: nn.Module,
    structure: Structure,
    survey: Survey,
    stages: tuple[range, ...],
    index: int,
    received: Callable[[], Tensor],
    zero: Tensor,
) -> None:
    """Takes the other stages out of a meta model. `received` gives what the previous one sent."""
    kept = stages[index]
    for number, path in enumerate(structure.layers):
        if number in kept:
            continue
        layer, length = model.get_submodule(path), survey.tuple_lengths.get(structure.kinds[number])
        remove_tensors(layer, zero, (*layer.parameters(), *layer.buffers()))
        source = received if number == kept.start - 1 else None
        layer.forward = _end if number >= kept.stop else functools.partial(_skip, source, length)
    for path, module in model.named_modules():
        own = dict(module.named_parameters(path, recurse=False))
        if own and stage_of(next(iter(own)), structure, survey, stages) != index:
            remove_tensors(module, zero, own.values(), recurse=False)
            if path == structure.embedding:
                module.forward = functools.partial(_no_embedding, module.weight)


def remove_tensors(
    module: nn.Module, zero: Tensor, tensors: Iterable[Tensor], *, recurse: bool = True
) -> None:
    """Views of `zero` stay in their place, for code that reads a device, a dtype or a shape."""
    removed = set(tensors)
    for owner in module.modules() if recurse else [module]:
        for listed in (owner.named_parameters, owner.named_buffers):
            for name, tensor in list(listed(recurse=False, remove_duplicate=False)):
                if tensor in removed:
                    delattr(owner, name)
                    setattr(owner, name, zero.expand(tensor.shape))


def _skip(
    source: Callable[[], Tensor] | None, length: int | None, /, *args: Any, **kwargs: Any
) -> Any:
    hidden = source() if source else hidden_argument(args, kwargs)
    return hidden if length is None else (hidden, *[None] * (length - 1))


def _end(*args: Any, **kwargs: Any) -> NoReturn:
    raise StageEnd(hidden_argument(args, kwargs))


def _no_embedding(weight: Tensor, ids: Tensor) -> Tensor:
    return weight.new_zeros(*ids.shape, weight.shape[1])
