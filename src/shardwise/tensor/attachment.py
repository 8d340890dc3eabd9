"""How a module sees its plain local parameters with their layouts, only while the model runs.

FSDP2 refuses a subclass of Parameter and swaps parameters around each forward pass, and a
TorchFunctionMode is not restored under recomputation. So the layout is added at each read.
"""

import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh
from shardwise.tensor import strictness
from shardwise.tensor.sharded import Sharding, plain, tag

_RECORD = "_shardwise_parameters"


@dataclass(frozen=True)
class Record:
    """Kept on each module, so that it is found in a submodule or through a wrapper too."""

    mesh: Mesh
    layouts: Mapping[str, Layout]


def record_layouts(model: nn.Module, mesh: Mesh, layouts: Mapping[str, Layout]) -> None:
    """`layouts` has each parameter under the name that `named_parameters` gives it."""
    by_identity = {parameter: layouts[name] for name, parameter in model.named_parameters()}
    # A module with no parameters may be shared with other models, as some activations are.
    for module in (
        m for m in model.modules() if m is model or next(m.parameters(), None) is not None
    ):
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        setattr(module, _RECORD, Record(mesh, {name: by_identity[p] for name, p in own}))


def record_of(module: nn.Module) -> Record | None:
    return vars(module).get(_RECORD)


def mesh_of(model: nn.Module) -> Mesh | None:
    """The mesh that the model was parallelized over, if it was."""
    return next((record.mesh for record in map(record_of, model.modules()) if record), None)


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[tuple[nn.Module, bool]] = []
        """The modules in their forward pass, each with the strictness to go back to."""


_running = _Running()


def in_forward() -> bool:
    return bool(_running.modules)


def watch(module: nn.Module, *, strict: bool) -> None:
    """While `module` runs, attached parameters show their layouts."""
    module.register_forward_pre_hook(functools.partial(_enter, strict))
    module.register_forward_hook(_leave, always_call=True)


def attach(module: nn.Module, name: str, sharding: Sharding) -> None:
    compat.retype_parameter_table(module, _Parameters).shardings[name] = sharding


class _Parameters(dict[str, Any]):
    """A module's parameters. `module.weight` reads by key, and everything else by iterating."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.shardings: dict[str, Sharding] = {}

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        sharding = self.shardings.get(name)
        # Between its forward passes, FSDP2 keeps a DTensor here.
        if not (sharding and type(parameter) in (nn.Parameter, Tensor)):
            return parameter
        if not (_running.modules or _recomputing()):
            return parameter
        if parameter.shape != sharding.local_shape:
            raise UsageError(
                f"Parameter {name!r} has shape {list(parameter.shape)}, but this rank's part of it "
                f"has shape {list(sharding.local_shape)}. Resize weights before parallelize."
            )
        return tag(plain(parameter), sharding)


def _recomputing() -> bool:
    """What is recomputed may be a method of a module, which runs none of the module's hooks."""
    return compat.in_backward() and torch.is_grad_enabled()


def _enter(strict: bool, module: nn.Module, args: Any) -> None:
    _running.modules.append((module, strictness.state.strict))
    strictness.state.strict |= strict


def _leave(module: nn.Module, args: Any, output: Any) -> None:
    # This also runs when an earlier hook raised before `_enter`.
    if _running.modules and _running.modules[-1][0] is module:
        strictness.state.strict = _running.modules.pop()[1]
