"""Ops that cut a dimension into pieces or join pieces. Segments keep each piece split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from shardwise.rules.declaration import Declaration, Site
from shardwise.rules.factors import Dim, Factor, Piece, free, position, whole
from shardwise.rules.ops.views import rearranges
from shardwise.rules.registry import Op, declares


def _with(dims: Sequence[Dim], at: int, *instead: Dim) -> list[Dim]:
    return [*dims[:at], *instead, *dims[at + 1 :]]


def _cut(input: Tensor, dim: int, sizes: Sequence[int]) -> tuple[list[Dim], list[list[Dim]]]:
    """The dimensions of `input`, and of its consecutive pieces along `dim`."""
    joined = Factor(sum(sizes), pieces=tuple(sizes))
    dims = _with(free(input.shape), dim, joined)
    return dims, [_with(dims, dim, Piece(joined, index)) for index in range(len(sizes))]


@declares("split split_with_sizes chunk tensor_split")
def _split(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration | None:
    if any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
        return None
    at = position(args[1] if len(args) > 1 else kwargs.get("dim", 0), input.ndim)
    sizes = [piece.shape[at] for piece in op(input, *args, **kwargs)]
    if sum(sizes) != input.shape[at]:
        return None
    dims, pieces = _cut(input, at, sizes)

    def split(here: Site) -> tuple[Tensor, ...]:
        return here(input).split_with_sizes([here.size(piece[at]) for piece in pieces], at)

    return rearranges(input, dims, *pieces, view=True, local=split)


@declares("narrow")
def _narrow(op: Op, input: Tensor, dim: int, start: Any, length: int) -> Declaration | None:
    if isinstance(start, Tensor):
        return None
    op(input, dim, start, length)  # raises what torch raises
    at, size = position(dim, input.ndim), input.shape[dim]
    start += size if start < 0 else 0
    dims, (before, kept, _) = _cut(input, at, [start, length, size - start - length])

    def narrow(here: Site) -> Tensor:
        return here(input).narrow(at, here.size(before[at]), here.size(kept[at]))

    return rearranges(input, dims, kept, view=True, local=narrow)


@declares("select")
def _select(op: Op, input: Tensor, dim: int, index: Any) -> Declaration:
    dims = free(input.shape)
    return rearranges(input, dims, _with(dims, position(dim, input.ndim)), view=True)


@declares("unbind")
def _unbind(op: Op, input: Tensor, dim: int = 0) -> Declaration:
    declaration = _select(op, input, dim, 0)
    return replace(declaration, outputs=list(declaration.outputs or ()) * input.shape[dim])


@declares("cat concat concatenate")
def _cat(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Declaration:
    # torch skips a tensor of shape [0], whatever the others are. Empty KV caches rely on it.
    joined = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors
    at = position(dim, joined[0].ndim)
    dims, pieces = _cut(joined[0], at, [tensor.size(at) for tensor in joined])
    return Declaration(dict(zip(joined, pieces, strict=True)), [dims], [joined], copies=True)


@declares("stack")
def _stack(op: Op, tensors: Sequence[Tensor], dim: int = 0) -> Declaration:
    dims, at = free(tensors[0].shape), position(dim, tensors[0].ndim + 1)
    output = [*dims[:at], *whole([len(tensors)]), *dims[at:]]
    return Declaration(dict.fromkeys(tensors, dims), [output], [tensors], copies=True)


@declares("glu")
def _gated(op: Op, input: Tensor, dim: int = -1) -> Declaration:
    at, half = position(dim, input.ndim), Factor(input.shape[dim] // 2)
    dims = free(input.shape)
    return Declaration({input: _with(dims, at, (*whole([2]), half))}, [_with(dims, at, half)])
