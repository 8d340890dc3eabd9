"""The products that a back end must get right before it is used on a device."""

import itertools
from typing import Any

import torch
from torch import Tensor

from shardwise.ops.trial import Inputs


def trial(kernels: Any, inputs: Inputs) -> dict[str, Tensor | None]:
    ends = list(itertools.accumulate(inputs.group_sizes, initial=2))
    bounds, dtype = torch.tensor(ends, device=inputs.device), inputs.dtype
    lhs, grad = (inputs.normal(ends[-1] + 2, n) for n in (inputs.depth, inputs.width))
    rhs = inputs.weight(len(ends) - 1, inputs.depth, inputs.width)
    return {
        "gmm": kernels.gmm(lhs, rhs, bounds, None, dtype),
        "gmm with rhs transposed": kernels.gmm(grad, rhs.mT, bounds, None, dtype),
        "tgmm": None if inputs.quantization else kernels.tgmm(lhs.T, grad, bounds, None, dtype),
    }
