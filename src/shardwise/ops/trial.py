"""Before a back end is trusted on a device and dtype, its kernels must match the reference there.

An interpreter cannot show a race or a miscompile, and chips and compilers change.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.ops.quantized import Encoding, QuantizedWeight, Weight
from shardwise.ops.quantized.encodings import encode, scales_for


class Quantization(NamedTuple):
    """How a trial's weights are held. The names are `QuantizedWeight`'s."""

    encoding: Encoding
    dtype: torch.dtype
    is_transposed: bool


@dataclasses.dataclass
class Inputs:
    """Makes the same small inputs on any device, and leaves torch's own generators alone."""

    device: torch.device
    dtype: torch.dtype
    height: int
    """The rows in a tile."""
    depth: int
    width: int
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.group_sizes = (1, 0, max(self.height, self.depth) + 3, 21)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        return self._draw(shape, std).to(self.device, self.dtype)

    def weight(self, *shape: int, std: float = 1.0) -> Weight:
        if self.quantization is None:
            return self.normal(*shape, std=std)
        encoding, dtype, is_transposed = self.quantization
        values = self._draw(shape, std).mT if is_transposed else self._draw(shape, std)
        scales = scales_for(encoding, values)
        codes = encode(encoding, values, scales)
        weight = QuantizedWeight(codes, scales, encoding, values.shape[-1], dtype, is_transposed)
        return weight.to(self.device)

    def _draw(self, shape: tuple[int, ...], std: float) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values * std


Trial = Callable[[Any, Inputs], Mapping[str, Tensor | None]]
"""Runs each of a back end's kernels, and names the results."""


def fault(
    trial: Trial,
    kernels: object,
    reference: object,
    inputs: Inputs,
    compiler: str,
    is_coarse: bool = False,
) -> str | None:
    """How `kernels` fail the trial, or None. `is_coarse`: the user lets them round fp32."""
    if inputs.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UsageError(
            "Shardwise checks its GPU kernels at first use, which a CUDA graph cannot capture. "
            "Run the same work once before capturing it."
        )
    expected = trial(reference, dataclasses.replace(inputs, device=torch.device("cpu")))
    try:
        with _host_reads_allowed(inputs.device):
            results = trial(kernels, inputs)
            found = {name: value.cpu() for name, value in results.items() if value is not None}
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, and an answer is kept for good
    except Exception as error:
        return f"{compiler} cannot run the kernels here ({error!r})"
    # On some CPUs, torch's matmul precision coarsens the reference too.
    on_cpu = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    rounding = torch.bfloat16 if is_coarse or on_cpu in ("tf32", "bf16") else inputs.dtype
    for name, want in expected.items():
        if want is not None and not _agree(found[name], want, rounding):
            return (
                f"THE KERNELS GAVE A WRONG RESULT for {name} in {inputs.dtype} when tried against "
                f"the reference ({compiler}, torch {torch.__version__}). Please report this, with "
                "the name of your GPU or TPU"
            )
    return None


def _agree(found: Tensor, want: Tensor, rounding: torch.dtype) -> bool:
    """Element by element, to a few roundings of the largest. NaN agrees with nothing."""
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
