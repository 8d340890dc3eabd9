"""Whether the Triton kernels can be used on a device and dtype, which a trial decides."""

import functools
import warnings
from contextvars import ContextVar
from types import ModuleType

import torch
import triton

from shardwise.ops.quantized import QuantizedWeight, Weight, decoded
from shardwise.ops.trial import Inputs, Quantization, Trial, fault
from shardwise.ops.triton import cards
from shardwise.ops.triton.arithmetic import INTERPRETED

_ON_TRIAL = ContextVar("on_trial", default=False)


def obstacle(
    trial: Trial,
    kernels: ModuleType,
    reference: ModuleType,
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """Why `kernels` must not be used, or None."""
    if reason := _unsupported(device):
        return reason
    tiles = cards.tiles_for("gmm", dtype, device, aligned=True)
    # Sizes that get the kernels of real work, cross a tile's edge, and go round the pipeline.
    inputs = Inputs(
        device, dtype, tiles.height, tiles.depth * (tiles.stages + 1) + 16, tiles.width + 16
    )
    return _fault(trial, kernels, reference, inputs)


def readable(
    trial: Trial,
    kernels: ModuleType,
    reference: ModuleType,
    weight: Weight,
    dtype: torch.dtype,
    is_oriented: bool = False,
) -> Weight:
    """The weight, decoded by torch if `kernels` fail the trial on weights of its kind.

    `dtype` is the other operand's. `is_oriented`: the trial does not transpose its weights itself.
    """
    if not isinstance(weight, QuantizedWeight) or weight.codes.is_meta or _ON_TRIAL.get():
        return weight
    kind = Quantization(weight.encoding, weight.dtype, is_oriented and weight.is_transposed)
    is_padded = bool(weight.columns % weight.encoding.block)
    passed = _decodes(trial, kernels, reference, weight.device, dtype, kind, is_padded)
    return weight if passed else decoded(weight, dtype)


@functools.cache
def _decodes(
    trial: Trial,
    kernels: ModuleType,
    reference: ModuleType,
    device: torch.device,
    dtype: torch.dtype,
    kind: Quantization,
    is_padded: bool,
) -> bool:
    tiles = cards.tiles_for("gmm", dtype, device, aligned=True, is_quantized=True)
    # As in `obstacle`. Rows that end inside a block get other kernels than rows of whole blocks.
    unit = min(kind.encoding.block, max(tiles.width, tiles.depth))
    depth, width = (
        size + 16 if is_padded else cards.ceil_div(size + 16, unit) * unit
        for size in (tiles.depth * (tiles.stages + 1), tiles.width)
    )
    inputs = Inputs(device, dtype, tiles.height, depth, width, kind)
    if reason := _fault(trial, kernels, reference, inputs):
        warnings.warn(
            f"Shardwise is decoding {kind.encoding.name} weights before each product on {device}, "
            f"which is slower and takes more memory: {reason}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return reason is None


def _fault(trial: Trial, kernels: ModuleType, reference: ModuleType, inputs: Inputs) -> str | None:
    compiler, is_tf32 = f"Triton {triton.__version__}", cards.precision(inputs.dtype) == "tf32"
    token = _ON_TRIAL.set(True)
    try:
        with cards.few_programs():
            return fault(trial, kernels, reference, inputs, compiler, is_coarse=is_tf32)
    finally:
        _ON_TRIAL.reset(token)


def _unsupported(device: torch.device) -> str | None:
    if device.type == "cuda":
        old = torch.cuda.get_device_capability(device) < (8, 0)
        return "the Triton kernels need compute capability 8.0 or later" if old else None
    if device.type == "cpu" and INTERPRETED:
        return None
    return "it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set before Python starts"
