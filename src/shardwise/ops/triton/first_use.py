"""Before a back end is trusted on a device and dtype, its kernels must match the reference there.

The interpreter cannot show a race or a miscompile, and cards and compilers change.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

import torch
import triton
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.ops.triton import cards
from shardwise.ops.triton.arithmetic import INTERPRETED


class Inputs:
    """Makes the same small inputs on any device, and leaves torch's own generators alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tiles: cards.Tiles) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)
        # Sizes that get the kernels of real work, cross a tile's edge, and go round the pipeline.
        self.width = tiles.width + 16
        self.depth = tiles.depth * (tiles.stages + 1) + 16
        self.group_sizes = (1, 0, max(tiles.height, self.depth) + 3, 21)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return (values * std).to(self.device, self.dtype)


Trial = Callable[[ModuleType, Inputs], Mapping[str, Tensor | None]]
"""Runs each of a back end's kernels, and names the results."""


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
    expected = trial(reference, Inputs(torch.device("cpu"), dtype, tiles))
    try:
        with _host_reads_allowed(device), cards.few_programs():
            results = trial(kernels, Inputs(device, dtype, tiles))
            found = {name: value.cpu() for name, value in results.items() if value is not None}
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, and an answer is kept for good
    except Exception as error:
        return f"Triton {triton.__version__} cannot run the kernels here ({error!r})"
    for name, want in expected.items():
        if want is not None and not _agree(found[name], want, dtype):
            return (
                f"THE TRITON KERNELS GAVE A WRONG RESULT for {name} in {dtype} when tried against "
                f"the reference (Triton {triton.__version__}, torch {torch.__version__}). Please "
                "report this, with the name of your GPU"
            )
    return None


def _unsupported(device: torch.device) -> str | None:
    if device.type == "cuda":
        old = torch.cuda.get_device_capability(device) < (8, 0)
        return "the Triton kernels need compute capability 8.0 or later" if old else None
    if device.type == "cpu" and INTERPRETED:
        return None
    return "it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set before Python starts"


def _agree(found: Tensor, want: Tensor, dtype: torch.dtype) -> bool:
    """Element by element, to a few roundings of the largest. NaN agrees with nothing."""
    # torch's matmul precision can coarsen the kernels, and on some CPUs the reference too.
    on_cpu = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    rounding = torch.bfloat16 if {cards.precision(dtype), on_cpu} & {"tf32", "bf16"} else dtype
    bound = max(4 * torch.finfo(rounding).eps, 1e-4) * want.float().abs().max()
    return bool(((found.float() - want.float()).abs() <= bound).all())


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
