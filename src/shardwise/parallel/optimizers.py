"""Warns of optimizers and loss scaling that need whole tensors, and get a model's plain shards."""

import functools
import re
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise.layout import Replicate
from shardwise.parallel.state import local_shards

# By class name, because several libraries have their own of each.
_NOT_ELEMENTWISE = re.compile("(?i)adafactor|galore|lamb(?!da)|^lars|lbfgs|muon|shampoo|soap")
_split_names = WeakTensorKeyDictionary()


def watch_optimizers(model: nn.Module) -> None:
    split = [held for held in local_shards(model) if set(held.layout.placements) != {Replicate()}]
    for held in split:
        _split_names[held.parameter] = held.name
    if split:
        _register_hook()
        model.register_forward_pre_hook(_check_autocast)


def _check_autocast(*_: Any) -> None:
    # A GradScaler has no hook, and a step that it skips is never seen. fp16 is what calls for one.
    is_fp16 = any(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
        for device in ("cpu", "cuda")
    )
    if is_fp16 and torch.is_grad_enabled():
        warnings.warn(
            "This split model is training under fp16 autocast. A GradScaler sees only this rank's "
            "shards, so after an overflow the ranks would skip different steps. Use bf16.",
            RuntimeWarning,
            stacklevel=2,
        )


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_check_step)


def _check_step(optimizer: Optimizer, *_: Any) -> None:
    kind = type(optimizer).__name__
    if not _NOT_ELEMENTWISE.search(kind):
        return
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if name := next(filter(None, map(_split_names.get, parameters)), None):
        warnings.warn(
            f"{kind} combines a tensor's elements, but sees only this rank's shard of {name}, so "
            "its steps differ from those of one device. Use an elementwise one, such as AdamW.",
            RuntimeWarning,
            stacklevel=3,
        )
