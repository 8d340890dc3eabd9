"""Attention on the flash kernels behind torch's `varlen_attn`. `reference` gives the meanings.

They are called by name, because before torch 2.13 `varlen_attn` takes no grouped heads, and because
their backward pass serves a sink too if it is given the output and the sums that include it.
"""

import sys

import torch
from torch import Tensor
from torch.nn import functional as F

from shardwise import compat
from shardwise.ops.attention import reference
from shardwise.ops.attention.packing import Options, Packing
from shardwise.ops.attention.trial import trial
from shardwise.ops.trial import Inputs, fault

_LARGEST_HEAD = 256


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "torch's flash attention takes tensors on an NVIDIA GPU"
    if dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return "torch's flash attention needs 16 bits, and compute capability 8.0 or later"
    inputs = Inputs(device, dtype, height=128, depth=0, width=0)
    return fault(trial, sys.modules[__name__], reference, inputs, "torch's flash attention")


def forward(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, packing: Packing, options: Options
) -> tuple[Tensor, Tensor]:
    if not applies(q, v, options):
        return reference.forward(q, k, v, sink, packing, options)
    out, lse = compat.varlen_flash_forward(*_padded(q, k, v), *_arguments(q, packing, options))
    if sink is not None:
        keys_only, lse = lse, lse.logaddexp(sink[:, None])
        out *= (keys_only - lse).exp().T[..., None]
    return _cut(out, v), lse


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
    if not applies(q, v, options):
        return reference.backward(grad, q, k, v, out, lse, packing, options)
    grad_q, grad_k, grad_v = compat.varlen_flash_backward(
        _padded(grad, q, k, v, out), lse, *_arguments(q, packing, options)
    )
    return _cut(grad_q, q), _cut(grad_k, k), _cut(grad_v, v)


def applies(q: Tensor, v: Tensor, options: Options) -> bool:
    fits = max(q.shape[2], v.shape[2]) <= _LARGEST_HEAD
    return fits and options.softcap is None and options.scale > 0


def _arguments(
    q: Tensor, packing: Packing, options: Options
) -> tuple[Tensor, int, float, int | None]:
    return packing.bounds(q.device), max(packing.lengths), options.scale, options.window


def _padded(*operands: Tensor) -> list[Tensor]:
    """The kernels take one head size, and read rows as 16-byte vectors."""
    size = (max(x.shape[2] for x in operands) + 7) // 8 * 8
    padded = (x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2])) for x in operands)
    return [x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in padded]


def _is_aligned(x: Tensor) -> bool:
    return not (x.data_ptr() % 16 or x.stride(0) % 8 or x.stride(1) % 8)


def _cut(result: Tensor, like: Tensor) -> Tensor:
    size = like.shape[2]
    return (result if result.shape[2] == size else result[..., :size]).contiguous()
