"""Dense layers on the grouped matmul, for where torch's own CPU matmul is slow."""

import math

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shardwise import compat
from shardwise.ops import backends, native
from shardwise.ops.gmm import gmm
from shardwise.ops.operands import autocast, check_same, widen

_LARGE_WEIGHT = 1 << 24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, as a grouped matmul with one group."""
    if has_torch_function((x, weight, bias)):
        return handle_torch_function(linear, (x, weight, bias), x, weight, bias)
    x = autocast(x)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    stack = torch.atleast_2d(weight).unsqueeze(0)
    sizes = rows.new_full((1,), rows.shape[0], dtype=torch.int64)
    if bias is None:
        out = gmm(rows, stack, sizes, transpose_rhs=True)
    else:
        bias = autocast(bias)
        check_same("dtype", x=x, bias=bias)
        # The bias joins the sum before that is rounded.
        bias = widen(bias)
        out = gmm(rows, stack, sizes, transpose_rhs=True, out_dtype=bias.dtype)
        out = out.add_(bias).to(x.dtype)
    return out.view((*x.shape[:-1], *weight.shape[:-1]))


def is_faster(device: torch.device | str, dtype: torch.dtype, weight_size: int = 0) -> bool:
    """Whether `linear` beats torch's, forward plus backward, on a weight of that many elements.

    This is a rule, not a measurement, so that every run on a machine gives the same bits.
    """
    device = torch.device(device)
    if device.type != "cpu" or dtype not in native.DTYPES:
        return False
    if backends.obstacle("gmm", "cpu", device, dtype):
        return False
    if dtype == torch.float32:
        # On AMD's CPUs, MKL falls behind once the weight no longer fits in the cache.
        is_untuned = native.cpu_supports("amd") and torch.backends.mkl.is_available()
        return is_untuned and weight_size >= _LARGE_WEIGHT
    # oneDNN takes bf16 on any CPU with AVX-512, and emulates the instructions that it lacks.
    is_emulated = native.cpu_supports("avx512") and not native.cpu_supports("avx512_bf16")
    return is_emulated or not compat.onednn_multiplies(dtype)
