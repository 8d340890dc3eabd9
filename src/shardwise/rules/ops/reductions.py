"""Ops that reduce, scan or sort along some dimensions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.rules.declaration import REPLICATED, Declaration, Site
from shardwise.rules.factors import Factor, Reduction, free, position, whole, whole_along
from shardwise.rules.ops.elementwise import elementwise
from shardwise.rules.registry import Op, declares, name_of

Axes = int | Sequence[int] | None


def extreme_of(dtype: torch.dtype, op: str) -> float:
    """The value that never wins a max, or a min."""
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        largest = math.inf if dtype.itemsize > 1 else torch.finfo(dtype).max
        return largest if op == "min" else -largest
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def _positions(input: Tensor, dim: Axes) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(input.ndim)
    return [position(each, input.ndim) for each in listed if input.ndim]


def _reduction(
    input: Tensor, dim: Axes, keepdim: bool, reduce: Reduction | None, outputs: int = 1
) -> Declaration:
    """With no `reduce`, the reduced dimensions stay whole."""
    reduced = _positions(input, dim)
    dims = [
        Factor(size, reduce=reduce if index in reduced else None)
        for index, size in enumerate(input.shape)
    ]
    kept = [
        Factor(1, whole=True) if index in reduced else factor
        for index, factor in enumerate(dims)
        if keepdim or index not in reduced
    ]
    return Declaration({input: dims}, [kept] * outputs)


def _reduced_factors(declaration: Declaration, input: Tensor) -> list[Factor]:
    return [dim for dim in declaration.operands[input] if isinstance(dim, Factor) and dim.reduce]


@declares("sum")
def _sum(
    op: Op, input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Declaration:
    declaration = _reduction(input, dim, keepdim, "sum")
    return replace(declaration, linear=[[input]] if dtype in (None, input.dtype) else [])


@declares("nansum count_nonzero")
def _tally(op: Op, input: Tensor, dim: Axes = None, keepdim: bool = False, **_: Any) -> Declaration:
    return _reduction(input, dim, keepdim, "sum")


@declares("mean")
def _mean(
    op: Op, input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Declaration:
    result_dtype = dtype or input.dtype
    if not (result_dtype.is_floating_point or result_dtype.is_complex):
        return REPLICATED
    declaration = _sum(op, input, dim, keepdim, dtype=dtype)
    reduced = _reduced_factors(declaration, input)

    def share_of_mean(here: Site) -> Tensor:
        if not here.is_split(*reduced):
            return here.call()
        wide = torch.promote_types(result_dtype, torch.float32)
        total = here(input).sum(_positions(input, dim), keepdim, dtype=wide)
        return (total / math.prod(factor.size for factor in reduced)).to(result_dtype)

    return replace(declaration, local=share_of_mean)


@declares("any all")
def _truth(op: Op, input: Tensor, dim: Axes = None, keepdim: bool = False) -> Declaration:
    if dim is not None and not isinstance(dim, int) and not dim:
        return elementwise(op, input)
    return _reduction(input, dim, keepdim, "max" if name_of(op) == "any" else "min")


@declares("amax amin")
def _extreme(op: Op, input: Tensor, dim: Axes = None, keepdim: bool = False) -> Declaration:
    if not input.numel():
        return REPLICATED
    kind: Reduction = "max" if "max" in name_of(op) else "min"
    declaration = _reduction(input, dim, keepdim, kind)
    reduced, along = _reduced_factors(declaration, input), _positions(input, dim)

    def local_extreme(here: Site) -> Tensor:
        if not here.is_split(*reduced):
            return here.call()
        x = here(input)
        if all(map(here.size, reduced)):
            result = getattr(x, f"a{kind}")(along, keepdim=True)
        else:
            # Through a sum, so that a rank with nothing still has a backward pass.
            result = x.sum(along, keepdim=True, dtype=x.dtype)
            result = result + torch.full_like(result, extreme_of(x.dtype, kind))
        if result.requires_grad:
            ties = (x == result).sum(along, keepdim=True)
            result = here.pending_extreme(result, ties, reduced, kind)
        return result if keepdim else result.squeeze(along)

    return replace(declaration, local=local_extreme)


@declares("max min")
def _max(
    op: Op, input: Tensor, dim: Any = None, keepdim: bool = False, **other: Any
) -> Declaration:
    if isinstance(dim, Tensor) or other:
        return elementwise(op, input, dim, **other)
    if dim is None:
        return _extreme(op, input)
    return _reduction(input, dim, keepdim, None, outputs=2)


@declares("argmax argmin logsumexp nanmean prod")
def _needs_all(
    op: Op, input: Tensor, dim: Axes = None, keepdim: bool = False, **_: Any
) -> Declaration:
    return _reduction(input, dim, keepdim, None)


@declares("median nanmedian")
def _median(op: Op, input: Tensor, dim: Axes = None, keepdim: bool = False) -> Declaration:
    return _reduction(input, dim, keepdim, None, outputs=1 if dim is None else 2)


@declares("aminmax")
def _both_extremes(
    op: Op, input: Tensor, *, dim: Axes = None, keepdim: bool = False
) -> Declaration:
    return _reduction(input, dim, keepdim, None, outputs=2)


@declares("kthvalue")
def _kth(op: Op, input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Declaration:
    return _reduction(input, dim, keepdim, None, outputs=2)


@declares("std var std_mean var_mean")
def _spread(
    op: Op, input: Tensor, dim: Axes = None, unbiased: Any = None, keepdim: bool = False, **_: Any
) -> Declaration:
    outputs = 2 if name_of(op).endswith("mean") else 1
    return _reduction(input, None if isinstance(dim, bool) else dim, keepdim, None, outputs)


@declares("norm vector_norm")
def _norm(
    op: Op, input: Tensor, p: Any = 2, dim: Axes = None, keepdim: bool = False, **_: Any
) -> Declaration:
    return _reduction(input, dim, keepdim, None)


@declares("topk")
def _topk(op: Op, input: Tensor, k: int, dim: int = -1, *args: Any, **_: Any) -> Declaration:
    dims = free(input.shape)
    along = _positions(input, dim)
    kept = [Factor(k, whole=True) if index in along else f for index, f in enumerate(dims)]
    return Declaration({input: dims}, [kept, kept])


@declares("softmax log_softmax softmin cumprod logcumsumexp cummax cummin")
def _scan(op: Op, input: Tensor, dim: int | None = None, *args: Any, **_: Any) -> Declaration:
    dims = whole_along(input.shape, _positions(input, dim))
    return Declaration({input: dims}, [dims] * (2 if name_of(op) in ("cummax", "cummin") else 1))


@declares("cumsum")
def _cumsum(op: Op, input: Tensor, dim: int, *, dtype: Any = None) -> Declaration:
    return replace(_scan(op, input, dim), linear=[[input]] if dtype is None else [])


@declares("sort argsort")
def _sort(op: Op, input: Tensor, dim: int = -1, *args: Any, **_: Any) -> Declaration:
    dims = whole_along(input.shape, [dim])
    return Declaration({input: dims}, [dims] * (2 if name_of(op) == "sort" else 1))


@declares(functional.normalize)
def _normalize(
    op: Op, input: Tensor, p: float = 2, dim: Any = 1, *args: Any, **_: Any
) -> Declaration:
    return _scan(op, input, dim)


@declares("histc")
def _histogram(
    op: Op, input: Tensor, bins: int = 100, min: float = 0, max: float = 0
) -> Declaration:
    if min == max:  # the range then comes from the data
        return REPLICATED
    return Declaration(
        {input: [Factor(size, reduce="sum") for size in input.shape]}, [whole([bins])]
    )


@declares(
    "allclose equal is_nonzero item numpy tolist _is_all_true _is_any_true",
    "argwhere bincount masked_select nonzero unique unique_consecutive",
    Tensor.__array__,
    Tensor.__bool__,
    Tensor.__complex__,
    Tensor.__contains__,
    Tensor.__dlpack__,
    Tensor.__float__,
    Tensor.__index__,
    Tensor.__int__,
)
def _reads_everything(op: Op, /, *args: Any, **kwargs: Any) -> Declaration:
    """Python values, and results whose shape depends on the data."""
    return REPLICATED
