"""Checks and casts that every op applies to its operands."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import UsageError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def check_tensor(name: str, value: object, dims: str, dtypes: tuple[torch.dtype, ...]) -> None:
    """`dims` names the dimensions, as in "m, k"."""
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} is a {type(value).__name__}: pass a tensor of shape [{dims}].")
    check_ndim(name, value.shape, dims)
    check_dtype(name, value.dtype, dtypes)


def check_ndim(name: str, shape: torch.Size, dims: str) -> None:
    if len(shape) != (dims.count(",") + 1 if dims else 0):
        raise UsageError(f"{name} has shape {list(shape)}, but must have shape [{dims}].")


def check_dtype(name: str, dtype: torch.dtype, dtypes: tuple[torch.dtype, ...]) -> None:
    if dtype not in dtypes:
        raise UsageError(f"{name} is {dtype}: use one of {', '.join(map(str, dtypes))}.")


def check_shape(name: str, tensor: Any, shape: tuple[int, ...], rule: str) -> None:
    if tuple(tensor.shape) != shape:
        raise UsageError(
            f"{name} has shape {list(tensor.shape)}, but must have shape {list(shape)}: {rule}."
        )


def check_same(attribute: str, **tensors: object) -> None:
    """All the tensors that are given agree in `attribute`, "dtype" or "device"."""
    found = [(name, getattr(t, attribute)) for name, t in tensors.items() if t is not None]
    for name, value in found[1:]:
        if value != found[0][1]:
            raise UsageError(
                f"{found[0][0]} has {attribute} {found[0][1]} and {name} has {value}: "
                "they must agree. Convert one with .to()."
            )


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to `linear`."""
    if tensor.dtype == torch.float64 or not _is_autocast(tensor):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Inside the block, autocast is off on the tensor's device."""
    is_on = _is_autocast(tensor)
    return torch.autocast(tensor.device.type, enabled=False) if is_on else nullcontext()


def _is_autocast(tensor: Tensor) -> bool:
    return tensor.device.type != "meta" and torch.is_autocast_enabled(tensor.device.type)


def widen(tensor: Tensor) -> Tensor:
    """The tensor in the dtype that its sums are kept in."""
    return tensor if tensor.dtype == torch.float64 else tensor.to(torch.float32)


def adjacent(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if the elements along its last dimension are not adjacent."""
    is_adjacent = tensor.stride(-1) == 1
    return tensor if is_adjacent else tensor.clone(memory_format=torch.contiguous_format)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on the device, with no wait for the work that is queued there."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
