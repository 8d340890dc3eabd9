"""Refuses wrappers that would take a split model's shards for copies of one whole model."""

import functools
import inspect
import sys
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise.errors import UsageError
from shardwise.layout import Mesh

_OTHERS = ("FullyShardedDataParallel", "DeepSpeedEngine")
_meshes = WeakTensorKeyDictionary()


def watch_wrappers(model: nn.Module, mesh: Mesh) -> None:
    if mesh.size == 1:
        return
    _register_hook()
    _meshes.update(dict.fromkeys(model.parameters(), mesh))
    own = set(_fully_sharded(model))

    def check(*_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        others = (module for module in _fully_sharded(model) if module not in own)
        if any(_spans(group, mesh) for module in others for group in _groups(module)):
            _refuse("FSDP")
        if torch.is_grad_enabled() and _is_called_by_trainer():
            _refuse("transformers' Trainer")

    model.register_forward_pre_hook(check, prepend=True)


@functools.cache
def _register_hook() -> None:
    register_module_module_registration_hook(_check_wrapper)


def _check_wrapper(wrapper: nn.Module, _name: str, module: nn.Module | None) -> None:
    """These take the model as a member before they overwrite each rank's weights with rank 0's."""
    kind = type(wrapper).__name__
    is_wrapper = isinstance(wrapper, DistributedDataParallel) or kind in _OTHERS
    parameters = module.parameters() if is_wrapper and module is not None else ()
    if mesh := next(filter(None, map(_meshes.get, parameters)), None):
        group = vars(wrapper).get("process_group") or dist.group.WORLD
        if _spans(group, mesh):
            _refuse(kind)


def _spans(group: Any, mesh: Mesh) -> bool:
    """A group with one rank from each of several meshes joins true copies."""
    groups = group if isinstance(group, tuple) else [group]
    return any(len({*dist.get_process_group_ranks(x)} & {*mesh.ranks}) > 1 for x in groups)


def _fully_sharded(model: nn.Module) -> list[nn.Module]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]


def _groups(module: nn.Module) -> list[Any]:
    meshes = {p.device_mesh for p in module.parameters() if hasattr(p, "device_mesh")}
    return [group for mesh in meshes for group in mesh.get_all_groups()]


def _is_called_by_trainer() -> bool:
    """It offers no hook. It would clip by one rank's shards, and give each rank another batch."""
    trainer, frame = sys.modules.get("transformers.trainer"), inspect.currentframe()
    while trainer and frame:
        if frame.f_globals is vars(trainer):
            return True
        frame = frame.f_back
    return False


def _refuse(wrapper: str) -> NoReturn:
    raise UsageError(
        f"{wrapper} takes each rank's weights for a whole model, but parallelize has split this "
        "one, so it would corrupt them. For data parallelism, give the mesh a dp axis. Train in "
        "your own loop, or with `shardwise train`."
    )
