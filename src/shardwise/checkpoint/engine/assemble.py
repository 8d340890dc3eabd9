"""From stored pieces to logical tensors: every element found, and every copy alike."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy
import torch

from shardwise.checkpoint.engine.computed import Checked, Zeros
from shardwise.checkpoint.engine.files import Once
from shardwise.checkpoint.engine.lazy import LazyTensor, Leaf, along, bytes_of, cat, chunks
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.errors import UsageError
from shardwise.layout import Box

_ONE_SAVE = "Copies must be equal bit for bit; check that all files come from one save."


class Block(NamedTuple):
    """`tensor` holds `box` of a logical tensor. `origin` names it in messages."""

    box: Box
    tensor: LazyTensor
    origin: str


def assemble(
    name: str, shape: Sequence[int], blocks: Sequence[Block], *, replicas: str = ""
) -> LazyTensor:
    """The tensor that the blocks cover.

    They may overlap only as replicas, which must agree. `replicas` says what to do if they do not.
    """
    whole = Box.whole(shape)
    if not whole.numel:
        return Zeros(shape, blocks[0].tensor.dtype if blocks else torch.float32)
    blocks = [block for block in blocks if block.box.numel]
    for box, tensor, origin in blocks:
        if len(box.shape) != len(shape) or box.intersect(whole) != box or tensor.shape != box.shape:
            raise DamagedCheckpoint.because(
                f"{origin} has shape {list(tensor.shape)}, which does not fit "
                f"{_ranges(box)} of {name}, of shape {list(shape)}"
            )
        if tensor.dtype != blocks[0].tensor.dtype:
            raise DamagedCheckpoint.because(
                f"{name} is {blocks[0].tensor.dtype} as {blocks[0].origin}, "
                f"but {tensor.dtype} as {origin}"
            )
    return _tiled(name, whole, blocks, 0, replicas)


def _tiled(name: str, cell: Box, blocks: Sequence[Block], dim: int, replicas: str) -> LazyTensor:
    """Cuts `cell` at every block's edge in each dimension from `dim` on."""
    if not blocks:
        raise DamagedCheckpoint.because(f"Nothing stored holds {name}{_ranges(cell)}")
    if dim == len(cell.shape):
        return _agreed(name, cell, blocks, replicas)
    spans = [
        (block.box.start[dim], block.box.start[dim] + block.box.shape[dim]) for block in blocks
    ]
    edges = sorted({0, cell.shape[dim], *itertools.chain.from_iterable(spans)})
    slabs: list[list[Block]] = [[] for _ in edges[1:]]
    for block, (start, stop) in zip(blocks, spans, strict=True):
        for index in range(bisect.bisect_left(edges, start), bisect.bisect_left(edges, stop)):
            slabs[index].append(block)
    parts = (
        _tiled(name, along(cell, dim, start, stop - start), slab, dim + 1, replicas)
        for (start, stop), slab in zip(itertools.pairwise(edges), slabs, strict=True)
    )
    return cat(parts, dim)


def _agreed(name: str, cell: Box, blocks: Sequence[Block], replicas: str) -> LazyTensor:
    first, *copies = (block.tensor.window(cell.relative_to(block.box)) for block in blocks)
    if not copies:
        return first
    if not replicas:
        raise DamagedCheckpoint.because(
            f"{name}{_ranges(cell)} is stored twice, as {blocks[0].origin} and {blocks[1].origin}"
        )

    def check() -> None:
        for chunk in chunks(first.box):
            values = first.load(chunk)
            for copy, block in zip(copies, blocks[1:], strict=True):
                if not same_bits(values, copy.load(chunk)):
                    raise DamagedCheckpoint(
                        f"Replicas of {name} disagree: {blocks[0].origin} differs from "
                        f"{block.origin}. {replicas}"
                    )

    return Checked(first, Once(check))


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.dtype == right.dtype and numpy.array_equal(bytes_of(left), bytes_of(right))


def _ranges(box: Box) -> str:
    return f"[{', '.join(f'{low}:{high}' for low, high in zip(box.start, box.stop, strict=True))}]"


class _Sought(Leaf):
    """Stands for a logical tensor in a format's description, and collects where it was found."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.dtype = shape, torch.float32
        self.blocks: list[Block] = []

    def fill(self, box: Box, out: torch.Tensor) -> None:
        raise AssertionError("A tensor that is still sought has no values.")


class Search:
    """Reads a format by running its description backwards.

    A format says what it would store, given the logical tensors. Give it `sought` for those, and
    `match` what it says with what each file holds. Then `found` has the logical tensors.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._sought = {name: _Sought(shape) for name, shape in shapes.items()}

    @property
    def sought(self) -> Mapping[str, LazyTensor]:
        return self._sought

    def match(
        self, described: Mapping[str, LazyTensor], stored: Mapping[str, LazyTensor], where: str
    ) -> None:
        _require_same_names(described, stored, where)
        for name, description in described.items():
            if stored[name].shape != description.shape:
                raise DamagedCheckpoint(
                    f"{name} in {where} has shape {list(stored[name].shape)}, but the "
                    f"configuration calls for {list(description.shape)}. Check that the "
                    "configuration belongs to these weights."
                )
            for leaf, box, view in description.route(description.box, stored[name]):
                assert isinstance(leaf, _Sought)
                leaf.blocks.append(Block(box, view, f"{name} in {where}"))

    def found(self, if_replicas_disagree: str = _ONE_SAVE) -> dict[str, LazyTensor]:
        return {
            name: assemble(name, sought.shape, sought.blocks, replicas=if_replicas_disagree)
            for name, sought in self._sought.items()
        }


def _require_same_names(
    described: Mapping[str, LazyTensor], stored: Mapping[str, LazyTensor], where: str
) -> None:
    unknown = [name for name in stored if name not in described]
    missing = [name for name in described if name not in stored]
    faults = [f"holds the unknown tensor {some_of(unknown)}"] if unknown else []
    faults += [f"lacks the tensor {some_of(missing)}"] if missing else []
    if faults:
        raise (UsageError if unknown else DamagedCheckpoint)(
            f"{where} {', and '.join(faults)}. The stored tensors must be exactly those that the "
            "configuration calls for; check that it belongs to these weights."
        )


def some_of(names: Iterable[str], shown: int = 4) -> str:
    listed = list(names)
    rest = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(listed[:shown]) + rest
