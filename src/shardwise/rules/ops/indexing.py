"""Reading and writing by index. A dimension that is indexed by value stays whole."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from shardwise.rules.declaration import REPLICATED, Declaration, Site
from shardwise.rules.factors import (
    Dim,
    Dims,
    Factor,
    Piece,
    broadcast_shape,
    broadcast_to,
    free,
    position,
    whole,
)
from shardwise.rules.ops.views import rearranges
from shardwise.rules.registry import Op, declares, name_of


@dataclass
class _Subscript:
    """`input[index]` taken apart. An entry that is a Piece stands for a slice to be made local."""

    dims: list[Dim] = field(default_factory=list)
    result: list[Dim] = field(default_factory=list)
    entries: list[Any] = field(default_factory=list)
    arrays: dict[Tensor, Dims] = field(default_factory=dict)

    def local_index(self, here: Site) -> tuple[Any, ...]:
        def localized(entry: Any) -> Any:
            if not isinstance(entry, Piece):
                return here(entry)
            start = here.size(Piece(entry.factor, 0))
            return slice(start, start + here.size(entry))

        return tuple(map(localized, self.entries))

    def add_slice(self, entry: slice, size: int) -> None:
        start, stop, step = entry.indices(size)
        count = len(range(start, stop, step))
        if step != 1:
            self._add(*whole([size, count]), entry)
        elif count == size:
            factor = Factor(size)
            self._add(factor, factor, slice(None))
        else:
            factor = Factor(size, pieces=(start, count, size - start - count))
            self._add(factor, Piece(factor, 1), Piece(factor, 1))

    def _add(self, *each: Any) -> None:
        for listed, item in zip((self.dims, self.result, self.entries), each, strict=True):
            listed.append(item)


def _array_shape(entry: Any) -> tuple[int, ...] | None:
    """() for an integer. None for a mask, whose result depends on the data, or anything odd."""
    if isinstance(entry, Tensor):
        return tuple(entry.shape) if entry.dtype in (torch.int32, torch.int64) else None
    if isinstance(entry, list):
        return (len(entry),) if all(type(item) is int for item in entry) else None
    return () if type(entry) is int else None


def _parse(input: Tensor, index: Any, *, split_arrays: bool) -> _Subscript | None:
    entries = list(index) if isinstance(index, tuple) else [index]
    dots = [at for at, entry in enumerate(entries) if entry is ...] or [len(entries)]
    missing = input.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        return None
    entries[dots[0] : dots[0] + 1] = [slice(None)] * missing
    subscript, sizes = _Subscript(), iter(input.shape)
    arrays: list[tuple[Any, tuple[int, ...], int]] = []
    for entry in entries:
        if isinstance(entry, slice):
            subscript.add_slice(entry, next(sizes))
            continue
        subscript.entries.append(entry)
        if entry is None:
            subscript.result += whole([1])
            continue
        if (shape := _array_shape(entry)) is None:
            return None
        subscript.dims += whole([next(sizes)])
        if shape:
            arrays.append((entry, shape, len(subscript.result)))
    split = split_arrays and all(isinstance(entry, Tensor) for entry, _, _ in arrays)
    shared = (free if split else whole)(broadcast_shape(*(shape for _, shape, _ in arrays)))
    # The arrays' dimensions take their place if they are neighbours, and go first if not.
    places = {place for _, _, place in arrays}
    at = places.pop() if len(places) == 1 else 0
    subscript.result[at:at] = shared
    if split:
        subscript.arrays = {entry: broadcast_to(shape, shared) for entry, shape, _ in arrays}
    return subscript


@declares("getitem")
def _getitem(op: Op, input: Tensor, index: Any) -> Declaration:
    subscript = _parse(input, index, split_arrays=True)
    if subscript is None:
        return REPLICATED
    return replace(
        rearranges(input, subscript.dims, subscript.result, view=True),
        operands={input: subscript.dims, **subscript.arrays},
        local=lambda here: here(input)[subscript.local_index(here)],
    )


@declares("setitem")
def _setitem(op: Op, input: Tensor, index: Any, value: Any) -> Declaration:
    subscript = _parse(input, index, split_arrays=False)
    if subscript is None or not isinstance(value, Tensor | int | float | complex):
        return replace(REPLICATED, writes=input)
    operands: dict[Tensor, Dims] = {input: subscript.dims}
    if isinstance(value, Tensor):
        operands[value] = broadcast_to(value.shape, subscript.result)

    def write(here: Site) -> None:
        here(input)[subscript.local_index(here)] = here(value)

    return Declaration(operands, [subscript.dims], writes=input, local=write)


@declares("index_select")
def _index_select(op: Op, input: Tensor, dim: int, index: Tensor) -> Declaration:
    if index.ndim != 1 or not input.ndim:
        return REPLICATED
    dims, picked = free(input.shape), Factor(len(index))
    output = [picked if each is dims[position(dim, input.ndim)] else each for each in dims]
    return replace(rearranges(input, dims, output), operands={input: dims, index: [picked]})


@declares("index_add index_copy index_fill")
def _index_write(
    op: Op, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any
) -> Declaration:
    dims = _paired(input, input, dim)[0]
    source = args[0] if args else kwargs.get("source")
    operands = {input: dims}
    if isinstance(source, Tensor) and name_of(op).rstrip("_") != "index_fill":
        operands[source] = _like(source, dims)
    return Declaration(operands, [dims])


@declares("gather")
def _gather(op: Op, input: Tensor, dim: int, index: Tensor, **options: Any) -> Declaration:
    dims, picked = _paired(input, index, dim)
    return replace(rearranges(input, dims, picked), operands={input: dims, index: picked})


@declares("take_along_dim")
def _take_along(op: Op, input: Tensor, indices: Tensor, dim: int | None = None) -> Declaration:
    if dim is None:
        return REPLICATED
    dims, picked = _paired(input, indices, dim)
    at = position(dim, input.ndim)
    output = [
        theirs if index == at or mine.size == 1 else mine
        for index, (mine, theirs) in enumerate(zip(dims, picked, strict=True))
    ]
    return Declaration({input: dims, indices: picked}, [output])


@declares("scatter scatter_add scatter_reduce")
def _scatter(
    op: Op, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any
) -> Declaration:
    dims, picked = _paired(input, index, dim)
    source = args[0] if args else kwargs.get("src")
    operands = {input: dims, index: picked}
    if isinstance(source, Tensor):
        if source.shape != index.shape:
            return REPLICATED
        operands[source] = picked
    return Declaration(operands, [dims])


@declares(torch.nn.functional.one_hot)
def _one_hot(op: Op, input: Tensor, num_classes: int = -1) -> Declaration:
    if num_classes < 1:
        return REPLICATED
    dims = free(input.shape)
    return Declaration({input: dims}, [[*dims, *whole([num_classes])]])


@declares("isin")
def _isin(op: Op, elements: Any, test_elements: Any, **options: Any) -> Declaration:
    dims = free(getattr(elements, "shape", ()))
    return Declaration({elements: dims}, [dims])


def _paired(input: Tensor, index: Tensor, dim: int) -> tuple[list[Factor], list[Factor]]:
    """The two share their dimensions of equal size, except `dim`. The others are whole."""
    if input.ndim != index.ndim:
        return whole(input.shape), whole(index.shape)
    at = position(dim, input.ndim)
    dims = [
        Factor(size, whole=axis == at or size != index.shape[axis])
        for axis, size in enumerate(input.shape)
    ]
    return dims, _like(index, dims)


def _like(other: Tensor, dims: list[Factor]) -> list[Factor]:
    if other.ndim != len(dims):
        return whole(other.shape)
    return [
        Factor(size, whole=True) if dim.whole else dim
        for size, dim in zip(other.shape, dims, strict=True)
    ]


@declares("searchsorted")
def _searchsorted(op: Op, sorted_sequence: Tensor, input: Any, **named: Any) -> Declaration | None:
    if not isinstance(input, Tensor) or named.get("sorter") is not None:
        return None
    dims, leading = free(input.shape), sorted_sequence.ndim - 1
    searched = [*dims[:leading], *whole(sorted_sequence.shape[-1:])]
    return Declaration({sorted_sequence: searched, input: dims}, [dims])
