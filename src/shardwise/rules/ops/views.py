"""Ops that rearrange dimensions: reshapes, permutations, broadcasts and repeats."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise.rules.declaration import Declaration, Site
from shardwise.rules.factors import (
    Dim,
    Dims,
    Factor,
    broadcast_to,
    factors_of,
    free,
    position,
    whole,
    whole_along,
)
from shardwise.rules.ops.elementwise import elementwise, identity
from shardwise.rules.registry import Op, declares, name_of, operands_of


def rearranges(input: Tensor, dims: Dims, *outputs: Dims, **more: Any) -> Declaration:
    """For an op that only moves the elements of `input` about."""
    return Declaration({input: dims}, outputs, linear=[[input]], copies=True, **more)


def common_factors(source: Sequence[int], target: Sequence[int]) -> tuple[Dims, Dims]:
    """Two shapes of equal size as products of shared factors: [6, 4] and [3, 8] share 3, 2, 4."""
    if 0 in source:
        return whole(source), whole(target)
    sides = _Factorizer(source), _Factorizer(target)
    while not (sides[0].done and sides[1].done):
        waiting = [side for side in sides if not side.done]
        common = math.gcd(*(side.rest for side in waiting))
        if common > 1 or any(side.rest == 1 for side in waiting):
            # A dimension of size 1 becomes an outer factor of the next one on the other side,
            # so that a lone attention head stays on its rank.
            factor = Factor(common)
            for side in waiting:
                side.take(factor)
            continue
        # Nothing in common, as in [3, 2] and [2, 3]: whole until the two sides meet again.
        taken = [1, 1]
        while taken[0] != taken[1] or taken[0] == 1:
            behind = int(taken[1] < taken[0])
            taken[behind] *= sides[behind].rest
            sides[behind].take(Factor(sides[behind].rest, whole=True))
    return sides[0].dims, sides[1].dims


class _Factorizer:
    """Walks along a shape, giving each dimension factors until they make up its size."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = shape
        self.dims: list[tuple[Factor, ...]] = []
        self.factors: list[Factor] = []

    @property
    def done(self) -> bool:
        return len(self.dims) == len(self.shape)

    @property
    def rest(self) -> int:
        return self.shape[len(self.dims)] // math.prod(factor.size for factor in self.factors)

    def take(self, factor: Factor) -> None:
        self.factors.append(factor)
        if self.rest == 1:
            self.dims.append(tuple(self.factors))
            self.factors = []


@declares("view view_as reshape reshape_as flatten unflatten ravel squeeze")
def _reshape(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration | None:
    result = op(input, *args, **kwargs)
    if result.dtype != input.dtype:
        same_size = result.shape == input.shape
        return replace(elementwise(op, input), view=True) if same_size else None
    source, target = common_factors(input.shape, result.shape)
    merged = [
        [index for index, dim in enumerate(source) if _overlap(dim, wanted)] for wanted in target
    ]
    may_copy = name_of(op) in ("reshape", "reshape_as", "flatten", "ravel")
    return rearranges(
        input,
        source,
        target,
        view=True,
        must_copy=(lambda x: not all(_adjacent(x, dims) for dims in merged)) if may_copy else None,
        unread=operands_of(args, kwargs),
        local=lambda here: here(input).reshape([here.size(dim) for dim in target]),
    )


@declares("contiguous")
def _contiguous(op: Op, input: Tensor, memory_format: Any = torch.contiguous_format) -> Declaration:
    dims = [index for index, size in enumerate(input.shape) if size > 1]

    def must_copy(x: Tensor) -> bool:
        return memory_format == torch.contiguous_format and not _adjacent(x, dims)

    return replace(identity(op, input), must_copy=must_copy)


def _overlap(first: Dim, second: Dim) -> bool:
    return any(factor.size > 1 and factor in factors_of(second) for factor in factors_of(first))


def _adjacent(x: Tensor, dims: Sequence[int]) -> bool:
    """Whether `dims` lie in memory as one. Unlike torch, this counts those with one local index."""
    return all(
        x.stride(outer) == x.stride(inner) * max(x.size(inner), 1)
        for outer, inner in itertools.pairwise(dims)
    )


@declares("unsqueeze")
def _unsqueeze(op: Op, input: Tensor, dim: int) -> Declaration:
    dims, at = free(input.shape), position(dim, input.ndim + 1)
    return rearranges(input, dims, [*dims[:at], *whole([1]), *dims[at:]])


@declares("permute transpose swapaxes swapdims movedim moveaxis t T mT H mH adjoint")
def _permute(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration:
    # Each size of the probe is its dimension's number, so the result's shape is the permutation.
    order = op(input.new_empty(tuple(range(input.ndim))), *args, **kwargs).shape
    dims = free(input.shape)
    return rearranges(input, dims, [dims[index] for index in order])


@declares("expand expand_as broadcast_to")
def _expand(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration:
    dims = free(op(input, *args, **kwargs).shape)
    return rearranges(
        input,
        broadcast_to(input.shape, dims),
        dims,
        view=True,
        unread=operands_of(args, kwargs),
        local=lambda here: here(input).expand([here.size(dim) for dim in dims]),
    )


@declares(torch.broadcast_tensors)
def _broadcast_together(op: Op, *tensors: Tensor) -> Declaration:
    declaration = elementwise(op, *tensors)
    outputs = list(declaration.outputs or ()) * len(tensors)
    return replace(declaration, outputs=outputs, unchecked=True)  # each is a view of its operand


@declares("repeat tile")
def _repeat(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration | None:
    if not input.numel():
        return None
    shape = op(input, *args, **kwargs).shape
    dims, added = free(input.shape), len(shape) - input.ndim
    if 0 in shape:
        return None
    repeated = [
        (Factor(size // dim.size, whole=True), dim)
        for size, dim in zip(shape[added:], dims, strict=True)
    ]
    return rearranges(input, dims, [*whole(shape[:added]), *repeated])


@declares("repeat_interleave")
def _repeat_each(
    op: Op, input: Tensor, repeats: Any, dim: int | None = None, *, output_size: Any = None
) -> Declaration | None:
    if not isinstance(repeats, int) or repeats < 1 or not input.numel():
        return None
    dims, copies = free(input.shape), Factor(repeats, whole=True)
    output: list[Dim] = [(*dims, copies)]
    if dim is not None and input.ndim:
        output = [(each, copies) if each is dims[dim] else each for each in dims]

    def repeat(here: Site) -> Tensor:
        return here(input).repeat_interleave(repeats, dim)

    return rearranges(input, dims, output, local=repeat)


@declares("flip")
def _flip(op: Op, input: Tensor, *listed: Any, dims: Any = None) -> Declaration:
    return _shuffle(input, listed[0] if len(listed) == 1 else listed or dims)


@declares("roll")
def _roll(op: Op, input: Tensor, shifts: Any, dims: Any = ()) -> Declaration:
    return _shuffle(input, dims if dims == 0 else dims or range(input.ndim))


@declares("tril triu")
def _triangle(op: Op, input: Tensor, diagonal: int = 0) -> Declaration:
    return _shuffle(input, (-2, -1))


def _shuffle(input: Tensor, along: Any) -> Declaration:
    dims = whole_along(input.shape, [along] if isinstance(along, int) else along)
    return rearranges(input, dims, dims)


@declares(torch.nn.functional.pad)
def _pad(
    op: Op, input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Declaration | None:
    if mode != "constant" or len(pad) % 2 or len(pad) > 2 * input.ndim:
        return None
    dims = free(input.shape)
    output = list(dims)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), start=1):
        if before or after:
            output[-back] = Factor(dims[-back].size + before + after, whole=True)
    return Declaration({input: dims}, [output], linear=[] if value else [[input]])
