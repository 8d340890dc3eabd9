"""The gate functions that the kernels know."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """(gradient of the output, input) -> gradient of the input."""


ACTIVATIONS = {
    "silu": Activation(F.silu, torch.ops.aten.silu_backward),
    "gelu": Activation(F.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": Activation(
        partial(F.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
    "relu": Activation(F.relu, partial(torch.ops.aten.threshold_backward, threshold=0)),
}

_CONFIG_NAMES = {
    **{name: name for name in ACTIVATIONS},
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_TRANSFORMERS_CLASSES = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "AccurateGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def activation_name(activation: object) -> str | None:
    """Our name for a transformers activation (a name or a module), or None if we lack it.

    Classes must match exactly: a subclass may compute anything.
    """
    if isinstance(activation, str):
        return _CONFIG_NAMES.get(activation)
    kind = type(activation)
    if kind is nn.SiLU or activation is F.silu:
        return "silu"
    if kind is nn.ReLU or activation is F.relu:
        return "relu"
    if type(activation) is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_CLASSES.get(kind.__name__)
    return None
