"""The grouped matmul of `torch_xla.experimental.custom_kernel`. Change only the import.

It runs on any device's fastest back end. `docs/coming-from.md` lists what differs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.ops import gmm as ops
from shardwise.ops.operands import without_autocast
from shardwise.ops.tiling import Unset, checked_tiling

__all__ = ["GMM", "gmm", "gmm_backward", "tgmm"]

_UNSET = Unset((512, 512, 512))


def gmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Sequence[int] | None = None,
    group_offset: Tensor | int | None = None,
    transpose_rhs: bool = False,
) -> Tensor:
    """[m, k] x [g, k, n] -> [m, n], in the dtype of `lhs`. See `shardwise.gmm`."""
    with without_autocast(lhs):
        return ops.gmm(
            *_alike(lhs, rhs),
            group_sizes,
            transpose_rhs=transpose_rhs,
            group_offset=0 if group_offset is None else group_offset,
            out_dtype=lhs.dtype,
            tiling=tiling,
        )


def tgmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Sequence[int] | None = _UNSET,
    group_offset: Tensor | int | None = None,
    num_actual_groups: int | None = None,
) -> Tensor:
    """[k, m] x [m, n] -> [g, k, n], in the dtype of `lhs`. See `shardwise.tgmm`."""
    with without_autocast(lhs):
        return ops.tgmm(
            *_alike(lhs, rhs),
            group_sizes,
            group_offset=group_offset,
            num_actual_groups=num_actual_groups,
            out_dtype=lhs.dtype,
            tiling=tiling,
        )


def gmm_backward(
    grad: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Sequence[int] | None = _UNSET,
) -> tuple[Tensor, Tensor]:
    """The gradients of `gmm`'s lhs and rhs, in the dtypes of `grad` and `lhs`."""
    grad_lhs = gmm(grad, rhs, group_sizes, tiling, transpose_rhs=True)
    return grad_lhs, tgmm(lhs.T, grad, group_sizes, tiling, num_actual_groups=len(rhs))


class GMM(torch.autograd.Function):
    """`gmm` with `gmm_backward` as its gradient. Here `gmm` alone has that gradient too."""

    @staticmethod
    def forward(
        ctx: Any,
        lhs: Tensor,
        rhs: Tensor,
        group_sizes: Tensor,
        tiling: Sequence[int] | None = _UNSET,
    ) -> Tensor:
        ctx.save_for_backward(lhs, rhs, group_sizes)
        ctx.tiling = checked_tiling(tiling)
        return gmm(lhs, rhs, group_sizes, tiling)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        lhs, rhs, group_sizes = ctx.saved_tensors
        return *gmm_backward(grad_output, lhs, rhs, group_sizes, ctx.tiling), None, None


def _histogram(input: Tensor, min: int, max: int) -> Tensor:
    """How often each of min..max occurs, as int32. Programs count their group sizes with it."""
    if input.dtype != torch.int32:
        raise _Refusal(f"input must be of torch.int32 dtype. It is {input.dtype}.")
    if min > max:
        raise _Refusal(f"min must be less than or equal to max. They are {min} and {max}.")
    values = torch.arange(min, max + 1, dtype=torch.int32, device=input.device)
    return (values[:, None] == input.flatten()).sum(1, dtype=torch.int32)


class _Refusal(UsageError, AssertionError):
    pass


def _alike(lhs: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    """megablox multiplies bf16 by fp32 in fp32."""
    is_mixed = {lhs.dtype, rhs.dtype} == {torch.bfloat16, torch.float32}
    return (lhs.float(), rhs.float()) if is_mixed else (lhs, rhs)
