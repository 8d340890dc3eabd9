"""Dense layers on whichever matmul is faster here."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from shardwise.model.quantized import held_by
from shardwise.ops import dense


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    matmul = dense.linear if dense.is_faster(x.device, x.dtype) else F.linear
    return matmul(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


def quantized_forward(module: Any, input: torch.Tensor) -> torch.Tensor:
    """Of any linear layer that holds its weight quantized."""
    encoding = held_by(module)["weight"].encoding
    out = dense.quantized_linear(input, module.weight_codes, module.weight_scales, encoding)
    return out if module.bias is None else out + module.bias


def with_faster_linear(
    forward: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """`forward(x, ...)`, for a module that calls `F.linear` itself, as a router does."""
    with _ChoosesLinear() if dense.is_faster(x.device, x.dtype) else contextlib.nullcontext():
        return forward(x, *args, **kwargs)


class _ChoosesLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if func is F.linear else func)(*args, **(kwargs or {}))
