"""A model's own initialisation, without holding the model.

Most parameters get one draw or constant, which is noted on the meta device and can be repeated on
any part. The buffers, and the few parameters that get more than that, are computed whole.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.model.configs import build_model, quietly

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

aten = torch.ops.aten
_DRAWS = (aten.normal_.default, aten.uniform_.default)
_CONSTANTS = (aten.fill_.Scalar, aten.zero_.default)


@dataclass
class Recipe:
    op: Any
    arguments: tuple[Any, ...]
    zero_rows: list[int] = field(default_factory=list)
    """Such as the padding token's embedding."""

    def draw(self, out: Tensor, generator: torch.Generator) -> None:
        self.op(out, *self.arguments, **({"generator": generator} if self.op in _DRAWS else {}))


class _Recorder(compat.TorchDispatchMode):
    def __init__(self, parameters: dict[str, Tensor]) -> None:
        super().__init__()
        self._parameters = {id(p.untyped_storage()): (name, p) for name, p in parameters.items()}
        self.recipes: dict[str, Recipe] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args and compat.writes_first_argument(func) else None
        if target is None or id(target.untyped_storage()) not in self._parameters:
            return func(*args, **(kwargs or {}))
        name, whole = self._parameters[id(target.untyped_storage())]
        is_row = target.is_contiguous() and whole.ndim == 2 and target.shape == whole.shape[1:]
        if func in (*_DRAWS, *_CONSTANTS) and target.shape == whole.shape:
            self.recipes[name] = Recipe(func, args[1:])
        elif func is aten.zero_.default and is_row and name in self.recipes:
            self.recipes[name].zero_rows.append(target.storage_offset() // target.numel())
        else:
            self.recipes.pop(name, None)
        return target


def recipes(config: "PreTrainedConfig") -> dict[str, Recipe]:
    """For the parameters that have one."""
    model = _untied(config, torch.float32)
    with _Recorder(dict(model.named_parameters())) as recorder, quietly():
        model.initialize_weights()
    return recorder.recipes


def computed(
    config: "PreTrainedConfig", dtype: torch.dtype, seed: int, parameters: Collection[str] = ()
) -> dict[str, Tensor]:
    """Every buffer and the named parameters, on the CPU."""
    model, tensors = _untied(config, dtype), {}
    for name, tensor in (*model.named_buffers(remove_duplicate=False), *model.named_parameters()):
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_parameter and name not in parameters:
            compat.mark_initialized(tensor)
            continue
        real = tensors[name] = torch.zeros_like(tensor, device="cpu")
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, nn.Parameter(real) if is_parameter else real)
    with torch.random.fork_rng([]), quietly():
        torch.default_generator.manual_seed(seed)
        model.initialize_weights()
    state = {**dict(model.named_buffers(remove_duplicate=False)), **dict(model.named_parameters())}
    return {name: state[name].detach() for name in tensors}


def _untied(config: "PreTrainedConfig", dtype: torch.dtype) -> Any:
    """transformers ties weights after it initialises them, so the first one's values stay."""
    model = build_model(config, dtype)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            own = nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
            module.register_parameter(name, own)
    return model
