"""The native back end: calls csrc/attention.cpp. `reference` says what the arguments mean."""

import ctypes

import torch
from torch import Tensor

from shardwise.ops import memory, native
from shardwise.ops.attention.packing import Options, Packing
from shardwise.ops.native import obstacle

__all__ = ["backward", "forward", "obstacle"]


class _Problem(ctypes.Structure):
    _fields_ = (
        ("bounds", ctypes.c_void_p),
        *native.integers("documents tokens key_heads group key_size value_size window"),
        ("scale", ctypes.c_double),
        ("cap", ctypes.c_double),
    )
    _alive: Tensor


class _Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *native.integers("dtype token_stride head_stride"))


def forward(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, packing: Packing, options: Options
) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = q.shape
    out = memory.empty((tokens, heads, v.shape[2]), q.dtype)
    lse = memory.empty((heads, tokens), torch.float32)
    problem = _problem(q, v, packing, options)
    native.call("attention_forward", problem, *map(_heads, (q, k, v)), sink, _heads(out), lse)
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    packing: Packing,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = (memory.empty(x.shape, x.dtype) for x in (q, k, v))
    sums_k, sums_v = (
        x if x.dtype == torch.float32 else memory.empty(x.shape, torch.float32)
        for x in (grad_k, grad_v)
    )
    native.call(
        "attention_backward",
        _problem(q, v, packing, options),
        *map(_heads, (grad, q, k, v, out)),
        lse,
        *map(_heads, (grad_q, sums_k, grad_k, sums_v, grad_v)),
    )
    return grad_q, grad_k, grad_v


def _problem(q: Tensor, v: Tensor, packing: Packing, options: Options) -> _Problem:
    (tokens, heads, key_size), (_, key_heads, value_size) = q.shape, v.shape
    bounds = packing.bounds(q.device)
    problem = _Problem(
        bounds.data_ptr(),
        len(packing.lengths),
        tokens,
        key_heads,
        heads // key_heads,
        key_size,
        value_size,
        min(options.window or tokens, tokens),
        options.scale,
        # A cap and its inverse must both be floats. Beyond these it acts no differently.
        0.0 if options.softcap is None else min(max(options.softcap, 1e-30), 1e30),
    )
    problem._alive = bounds
    return problem


def _heads(x: Tensor) -> _Heads:
    size = x.element_size()
    return _Heads(x.data_ptr(), native.DTYPES[x.dtype], x.stride(0) * size, x.stride(1) * size)
