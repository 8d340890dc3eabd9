"""Whether the Triton kernels can be used on a device and dtype, which a trial decides."""

from types import ModuleType

import torch
import triton

from shardwise.ops.trial import Inputs, Trial, fault
from shardwise.ops.triton import cards
from shardwise.ops.triton.arithmetic import INTERPRETED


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
    with cards.few_programs():
        compiler, is_tf32 = f"Triton {triton.__version__}", cards.precision(dtype) == "tf32"
        return fault(trial, kernels, reference, inputs, compiler, is_coarse=is_tf32)


def _unsupported(device: torch.device) -> str | None:
    if device.type == "cuda":
        old = torch.cuda.get_device_capability(device) < (8, 0)
        return "the Triton kernels need compute capability 8.0 or later" if old else None
    if device.type == "cpu" and INTERPRETED:
        return None
    return "it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set before Python starts"
