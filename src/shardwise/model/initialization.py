"""A model's own initialisation, without holding the model.

Most parameters get one draw or constant, which is noted on the meta device and can be repeated on
any part. The buffers, and the few parameters that get more than that, are computed whole.
"""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from shardwise import compat
from shardwise.model.configs import build_model, quietly
from shardwise.rules.registry import name_of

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

    def forget(self, tensor: Tensor) -> None:
        name, _ = self._parameters.get(id(tensor.untyped_storage()), ("", None))
        self.recipes.pop(name, None)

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


class _NoticesSkips(TorchFunctionMode):
    """Initialisers that need values, such as the truncated normal, pass over a meta tensor."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) == "is_meta":
            self._recorder.forget(args[0])
        return func(*args, **(kwargs or {}))


def recipes(config: "PreTrainedConfig") -> dict[str, Recipe]:
    """For the parameters that have one."""
    model = _untied(config)
    with _Recorder(dict(model.named_parameters())) as recorder, _NoticesSkips(recorder), quietly():
        model.initialize_weights()
    return recorder.recipes


def computed_buffers(config: "PreTrainedConfig", dtype: torch.dtype) -> dict[str, Tensor]:
    """As `from_pretrained` computes those that are not stored."""
    model = build_model(config, dtype)
    for parameter in model.parameters():
        compat.mark_initialized(parameter)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, torch.zeros_like(buffer, device="cpu"))
    with seeded(0), quietly():
        model.initialize_weights()
    return dict(model.named_buffers(remove_duplicate=False))


def whole_tensors(
    config: "PreTrainedConfig", names: Collection[str], seed: int
) -> dict[str, Tensor]:
    """From a model built on the CPU, whose parameters of other shapes are dropped as they come."""
    if not names:
        return {}
    named = build_model(config).named_parameters()
    shapes = {parameter.shape for name, parameter in named if name in names}

    def drop(_module: nn.Module, _name: str, new: Any) -> Any:
        is_kept = new.is_meta or new.shape in shapes
        return new if is_kept else nn.Parameter(new.to("meta"), new.requires_grad)

    with seeded(seed), register_module_parameter_registration_hook(drop):
        built = build_model(config, device="cpu").state_dict()
    return {name: built[name] for name in names}


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For torch's own CPU generator, which is left as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def _untied(config: "PreTrainedConfig") -> Any:
    """transformers ties weights after it initialises them, so the first one's values stay."""
    model = build_model(config)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            own = nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
            module.register_parameter(name, own)
    return model
