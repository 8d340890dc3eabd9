"""The attention that a back end must get right before it is used on a device."""

from typing import Any

from torch import Tensor

from shardwise.ops.attention.packing import Options, Packing
from shardwise.ops.trial import Inputs


def trial(kernels: Any, inputs: Inputs) -> dict[str, Tensor | None]:
    packing, results = Packing((1, 2 * inputs.height + 3, 21)), {}
    q, k, v, grad = (inputs.normal(sum(packing.lengths), heads, 64) for heads in (4, 2, 2, 4))
    cases = {"attention": (None, None), "attention in a window": (9, inputs.normal(4).float())}
    for name, (window, sink) in cases.items():
        settings = packing, Options(0.2, window, None)
        results[name], lse = kernels.forward(q, k, v, sink, *settings)
        gradients = kernels.backward(grad, q, k, v, results[name], lse, *settings)
        results |= {f"d{x} of {name}": value for x, value in zip("qkv", gradients, strict=True)}
    return results
