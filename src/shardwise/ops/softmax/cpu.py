"""The native back end: calls csrc/softmax.cpp. `reference` says what the arguments mean."""

import ctypes

import torch
from torch import Tensor

from shardwise.ops import memory, native
from shardwise.ops.native import obstacle

__all__ = ["backward", "forward", "obstacle"]

# In step with MaskKind in csrc/softmax.cpp.
_NO_MASK = -1
_MASK_KINDS = {torch.uint8: -2, **native.DTYPES}


class _Problem(ctypes.Structure):
    _fields_ = (
        *native.integers("batch heads queries keys first last dtype bypass_cache"),
        ("scale", ctypes.c_double),
    )


class _Strided(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *native.integers("batch head query key"))


def forward(
    x: Tensor, mask: Tensor | None, sink: Tensor | None, scale: float, first: int, last: int
) -> tuple[Tensor, Tensor | None]:
    out = memory.empty(x.shape, x.dtype)
    sink_weight = None if sink is None else memory.empty(x.shape[:-1], torch.float32)
    native.call(
        "softmax_forward",
        _problem(out, scale, first, last),
        _strided(x),
        _Strided() if mask is None else _strided(mask),
        _NO_MASK if mask is None else _MASK_KINDS[mask.dtype],
        sink,
        out,
        sink_weight,
    )
    return out, sink_weight


def backward(
    grad: Tensor, out: Tensor, scale: float, first: int, last: int
) -> tuple[Tensor, Tensor]:
    grad_x = memory.empty(out.shape, out.dtype)
    row_dot = memory.empty(out.shape[:-1], torch.float32)
    problem = _problem(grad_x, scale, first, last)
    native.call("softmax_backward", problem, _strided(grad), _strided(out), grad_x, row_dot)
    return grad_x, row_dot


def _problem(result: Tensor, scale: float, first: int, last: int) -> _Problem:
    # The smallest recycled results may still be in the cache when they are next read.
    bypass_cache = result.nbytes >= 2 * memory.SMALLEST and result.data_ptr() % 64 == 0
    return _Problem(*result.shape, first, last, native.DTYPES[result.dtype], bypass_cache, scale)


def _strided(tensor: Tensor) -> _Strided:
    return _Strided(tensor.data_ptr(), *tensor.stride())
