"""Before a back end is trusted on a device and dtype, its kernels must match the reference there.

An interpreter cannot show a race or a miscompile, and chips and compilers change.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass
class Inputs:
    """Makes the same small inputs on any device, and leaves torch's own generators alone."""

    device: torch.device
    dtype: torch.dtype
    height: int
    """The rows in a tile."""
    depth: int
    width: int

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.group_sizes = (1, 0, max(self.height, self.depth) + 3, 21)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return (values * std).to(self.device, self.dtype)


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
    expected = trial(reference, dataclasses.replace(inputs, device=torch.device("cpu")))
    try:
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
