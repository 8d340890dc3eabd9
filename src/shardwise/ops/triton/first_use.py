"""Whether the Triton kernels can be used on a device and dtype, which a trial decides."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import torch
import triton

from shardwise.errors import UsageError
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
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UsageError(
            "Shardwise checks its GPU kernels at first use, which a CUDA graph cannot capture. "
            "Run the same work once before capturing it."
        )
    tiles = cards.tiles_for("gmm", dtype, device, aligned=True)
    # Sizes that get the kernels of real work, cross a tile's edge, and go round the pipeline.
    inputs = Inputs(
        device, dtype, tiles.height, tiles.depth * (tiles.stages + 1) + 16, tiles.width + 16
    )
    with _host_reads_allowed(device), cards.few_programs():
        compiler, is_tf32 = f"Triton {triton.__version__}", cards.precision(dtype) == "tf32"
        return fault(trial, kernels, reference, inputs, compiler, is_coarse=is_tf32)


def _unsupported(device: torch.device) -> str | None:
    if device.type == "cuda":
        old = torch.cuda.get_device_capability(device) < (8, 0)
        return "the Triton kernels need compute capability 8.0 or later" if old else None
    if device.type == "cpu" and INTERPRETED:
        return None
    return "it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set before Python starts"


@contextlib.contextmanager
def _host_reads_allowed(device: torch.device) -> Iterator[None]:
    """A user who is hunting for host reads should not find this one, which happens once."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
