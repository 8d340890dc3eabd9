"""A model's own initialisation, without holding the model.

Most parameters get one draw or constant, which is noted on the meta device and can be repeated on
any part. The buffers, and the few parameters that get more than that, are computed whole.
"""

import contextlib
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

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


def computed_buffers(config: "PreTrainedConfig", dtype: torch.dtype) -> dict[str, Tensor]:
    """As `from_pretrained` computes those that are not stored."""
    model = _untied(config, dtype)
    named = model.named_buffers(remove_duplicate=False)
    return _initialized(model, {name: torch.zeros_like(x, device="cpu") for name, x in named}, 0)


def whole_tensors(
    config: "PreTrainedConfig", names: Collection[str], seed: int
) -> dict[str, Tensor]:
    """Of these parameters and buffers. Some get their values only from a constructor."""
    model = _untied(config, torch.float32)
    shapes = {parameter.shape for name, parameter in model.named_parameters() if name in names}

    def drop(_module: nn.Module, _name: str, new: nn.Parameter) -> nn.Parameter:
        return (
            new
            if new.is_meta or new.shape in shapes
            else nn.Parameter(new.to("meta"), new.requires_grad)
        )

    if not names:
        return {}
    with seeded(seed), register_module_parameter_registration_hook(drop):
        built = build_model(config, device="cpu").state_dict()
    return _initialized(model, {name: built[name] for name in names}, seed + 1)


def _initialized(model: Any, tensors: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Runs a meta model's initialisation with these real tensors in it."""
    parameters = dict(model.named_parameters())
    for name in parameters.keys() - tensors.keys():
        compat.mark_initialized(parameters[name])
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        real = nn.Parameter(tensor, requires_grad=False) if name in parameters else tensor
        setattr(model.get_submodule(path), attribute, real)
    with seeded(seed), quietly():
        model.initialize_weights()
    return {name: operator.attrgetter(name)(model).detach() for name in tensors}


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For torch's own CPU generator, which is left as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def _untied(config: "PreTrainedConfig", dtype: torch.dtype) -> Any:
    """transformers ties weights after it initialises them, so the first one's values stay."""
    model = build_model(config, dtype)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            own = nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
            module.register_parameter(name, own)
    return model
