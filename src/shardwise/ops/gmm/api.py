"""The public grouped matmuls: everything is checked here, then dispatched."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.errors import UsageError
from shardwise.ops import backends
from shardwise.ops.gmm import library
from shardwise.ops.gmm.bounds import check_local_groups
from shardwise.ops.operands import (
    FLOATS,
    INTEGERS,
    autocast,
    check_dtype,
    check_same,
    check_shape,
    check_tensor,
)
from shardwise.ops.quantized.weight import AnyWeight, Weight, check_weight, for_inputs
from shardwise.ops.tiling import checked_tiling


def gmm(
    lhs: Tensor,
    rhs: Weight,
    group_sizes: Tensor,
    *,
    transpose_rhs: bool = False,
    group_offset: int | Tensor | None = None,
    existing_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    tiling: Sequence[int] | None = None,
) -> Tensor:
    """Multiply each group of consecutive rows by its own matrix: [m, k] x [g, k, n] -> [m, n].

    Args:
        lhs: The rows, sorted by group.
        rhs: One matrix per local group; [g, n, k] with `transpose_rhs`. It may come from
            `quantize`, and is then frozen and decoded as it is read.
        group_sizes: Each group's row count, int32 or int64. Never read back from a GPU.
        group_offset: The group that `rhs[0]` belongs to, when `rhs` holds only some groups.
        existing_out: Supplies the rows that are in no local group, which are otherwise zero.
            It is not written.
        out_dtype: By default, that of `lhs`.
        backend: "cpu", "triton", "pallas", "reference", or None for the fastest.
        tiling: Pallas's tile sizes along m, k and n, in place of those fitted to the chip.
    """
    tensors = (lhs, rhs, group_sizes, group_offset, existing_out)
    if has_torch_function(tensors):
        return handle_torch_function(
            gmm,
            tensors,
            lhs,
            rhs,
            group_sizes,
            transpose_rhs=transpose_rhs,
            group_offset=group_offset,
            existing_out=existing_out,
            out_dtype=out_dtype,
            backend=backend,
            tiling=tiling,
        )
    choice = _choice(backend, tiling)
    lhs, rhs = _gmm_operands(lhs, rhs, transpose_rhs)
    offset = _offset(group_sizes, group_offset, rhs.shape[0], lhs)
    existing, out_dtype = _output(existing_out, out_dtype, lhs, (lhs.shape[0], rhs.shape[2]))
    rest = (group_sizes, offset, existing, out_dtype, *choice)
    if backends.is_torchax(lhs):
        from shardwise.ops import torchax

        assert isinstance(rhs, Tensor)
        return torchax.gmm(lhs, rhs, *rest, transpose_rhs)
    return library.gmm(lhs, rhs, *rest)


def tgmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    *,
    group_offset: int | Tensor | None = None,
    num_actual_groups: int | None = None,
    existing_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    tiling: Sequence[int] | None = None,
) -> Tensor:
    """Sum over each group's rows apart: [k, m] x [m, n] -> [g, k, n], the gradient of `gmm`'s rhs.

    Args:
        group_offset: The first group to compute.
        num_actual_groups: How many groups to compute. By default as many as `group_sizes` has,
            and those that `group_offset` pushes past its end are empty.
        existing_out: Is added to the result. It is not written.

    The other arguments are those of `gmm`.
    """
    tensors = (lhs, rhs, group_sizes, group_offset, existing_out)
    if has_torch_function(tensors):
        return handle_torch_function(
            tgmm,
            tensors,
            lhs,
            rhs,
            group_sizes,
            group_offset=group_offset,
            num_actual_groups=num_actual_groups,
            existing_out=existing_out,
            out_dtype=out_dtype,
            backend=backend,
            tiling=tiling,
        )
    choice = _choice(backend, tiling)
    check_tensor("lhs", lhs, "k, m", FLOATS)
    check_tensor("rhs", rhs, "m, n", FLOATS)
    check_tensor("group_sizes", group_sizes, "groups", INTEGERS)
    check_shape("rhs", rhs, (lhs.shape[1], rhs.shape[1]), "tgmm multiplies [k, m] by [m, n]")
    lhs, rhs = _alike(lhs, rhs)
    groups = group_sizes.shape[0] if num_actual_groups is None else num_actual_groups
    if groups < 0:
        raise UsageError(f"num_actual_groups={groups} is negative: pass a number of groups.")
    if num_actual_groups is not None and group_offset is None:
        group_offset = 0
    elif num_actual_groups is None and group_offset is not None:
        group_sizes = F.pad(group_sizes, (0, groups))
    offset = _offset(group_sizes, group_offset, groups, lhs)
    shape = (groups, lhs.shape[0], rhs.shape[1])
    existing, out_dtype = _output(existing_out, out_dtype, lhs, shape)
    arguments = (lhs, rhs, group_sizes, offset, existing, out_dtype, *choice, groups)
    if backends.is_torchax(lhs):
        from shardwise.ops import torchax

        return torchax.tgmm(*arguments)
    return library.tgmm_op(*arguments)


def gmm_backward(
    grad: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    *,
    transpose_rhs: bool = False,
    group_offset: int | Tensor | None = None,
    backend: str | None = None,
    tiling: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `gmm`'s lhs and rhs, in their shapes and dtypes, given the output's."""
    tensors = (grad, lhs, rhs, group_sizes, group_offset)
    if has_torch_function(tensors):
        return handle_torch_function(
            gmm_backward,
            tensors,
            grad,
            lhs,
            rhs,
            group_sizes,
            transpose_rhs=transpose_rhs,
            group_offset=group_offset,
            backend=backend,
            tiling=tiling,
        )
    choice = _choice(backend, tiling)
    rows, weights = _gmm_operands(lhs, rhs, transpose_rhs)
    if not isinstance(weights, Tensor):
        raise UsageError(
            "A quantized rhs is frozen, so it has no gradient. That of lhs is "
            "gmm(grad, rhs, group_sizes) with the other value of transpose_rhs."
        )
    groups = weights.shape[0]
    offset = _offset(group_sizes, group_offset, groups, rows)
    check_tensor("grad", grad, "m, n", FLOATS)
    check_shape("grad", grad, (rows.shape[0], weights.shape[2]), "that of gmm's output")
    check_same("device", lhs=lhs, grad=grad)
    grad = grad.to(rows.dtype)
    if backends.is_torchax(lhs):
        from shardwise.ops import torchax

        rest = (group_sizes, offset, None, rows.dtype, *choice)
        left, right = (grad, rows) if transpose_rhs else (rows, grad)
        grad_lhs = torchax.gmm(grad, weights.mT, *rest, not transpose_rhs)
        return grad_lhs, torchax.tgmm(left.T, right, *rest, groups)
    grad_lhs = library.lhs_gradient(grad, weights, group_sizes, offset, choice)
    grad_rhs = library.rhs_gradient(
        grad, rows, group_sizes, offset, choice, groups, library.is_transposed(weights)
    )
    return grad_lhs.to(lhs.dtype), (grad_rhs.mT if transpose_rhs else grad_rhs).to(rhs.dtype)


def _choice(backend: str | None, tiling: Sequence[int] | None) -> library.Choice:
    backends.check_name(backend)
    return backend, checked_tiling(tiling)


def _gmm_operands(lhs: Tensor, rhs: Weight, transpose_rhs: bool) -> tuple[Tensor, Weight]:
    """The operands as [m, k] and [g, k, n], in one dtype."""
    check_tensor("lhs", lhs, "m, k", FLOATS)
    check_weight("rhs", rhs, "g, n, k" if transpose_rhs else "g, k, n")
    if rhs.shape[2 if transpose_rhs else 1] != lhs.shape[1]:
        raise UsageError(
            f"lhs {list(lhs.shape)} and rhs {list(rhs.shape)} differ in k. lhs is [m, k], and "
            "rhs is [g, k, n], or [g, n, k] with transpose_rhs=True."
        )
    lhs, rhs = _alike(lhs, rhs)
    return lhs, rhs.mT if transpose_rhs else rhs


def _alike(lhs: Tensor, rhs: AnyWeight) -> tuple[Tensor, AnyWeight]:
    check_same("device", lhs=lhs, rhs=rhs)
    lhs = autocast(lhs)
    return lhs, for_inputs("rhs", rhs, lhs=lhs)


def _offset(sizes: Tensor, offset: int | Tensor | None, groups: int, lhs: Tensor) -> Tensor | None:
    """Check all that can be without reading a tensor, and give the offset as one."""
    check_tensor("group_sizes", sizes, "groups", INTEGERS)
    if not sizes.is_cpu:
        check_same("device", lhs=lhs, group_sizes=sizes)
    if offset is None:
        if sizes.shape[0] != groups:
            raise UsageError(
                f"group_sizes has {sizes.shape[0]} groups and rhs has {groups}. "
                "If rhs holds only some of the groups, pass group_offset."
            )
        return None
    if isinstance(offset, Tensor):
        check_tensor("group_offset", offset, "", INTEGERS)
        if not offset.is_cpu:
            check_same("device", lhs=lhs, group_offset=offset)
        return offset
    if not hasattr(offset, "__index__"):
        raise UsageError(f"group_offset={offset!r} must be an int or a 0-d integer tensor.")
    check_local_groups(offset, groups, sizes.shape[0])
    return sizes.new_full((), offset)


def _output(
    existing: Tensor | None, dtype: torch.dtype | None, lhs: Tensor, shape: tuple[int, ...]
) -> tuple[Tensor | None, torch.dtype]:
    dtype = lhs.dtype if dtype is None else dtype
    check_dtype("out_dtype", dtype, FLOATS)
    if existing is None:
        return None, dtype
    check_tensor("existing_out", existing, "m, n" if len(shape) == 2 else "g, k, n", FLOATS)
    check_shape("existing_out", existing, shape, "that of the output")
    check_same("device", lhs=lhs, existing_out=existing)
    return existing.to(dtype), dtype
