"""What a rule's hook may know and do on one rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.rules import Rule, cuts
from shardwise.rules.factors import Dim, Factor, size_of
from shardwise.rules.inference import Assignment
from shardwise.tensor.comm import collectives
from shardwise.tensor.comm.transport import Communicator


class Geometry:
    """The part of a site that all calls with one plan share."""

    def __init__(self, rule: Rule, assignment: Assignment, rank: int) -> None:
        self.rule, self.assignment, self.mesh = rule, assignment, assignment.mesh
        self._coordinate = self.mesh.coordinate(rank)
        self._known: dict[Dim, tuple[tuple[int, ...], tuple[range, ...], int]] = {}

    def of(self, dim: Dim) -> tuple[tuple[int, ...], tuple[range, ...], int]:
        """The axes that split a dimension, this rank's indices, and how many they are."""
        if dim not in self._known:
            spans: tuple[range, ...] = (range(size_of(dim)),) if size_of(dim) else ()
            if axes := self.assignment.axes_of(dim):
                spans = cuts.share(
                    self.assignment.segments_of(dim), axes, self.mesh, self._coordinate
                )
            self._known[dim] = axes, spans, sum(map(len, spans))
        return self._known[dim]


class LocalSite:
    """The runtime's side of `shardwise.rules.declaration.Site`."""

    def __init__(
        self, geometry: Geometry, operands: Sequence[Tensor], call: Callable[[], Any]
    ) -> None:
        self._geometry, self._operands, self._call = geometry, operands, call

    def __call__(self, operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return self._operands[self._geometry.rule.positions[id(operand)]]
        return operand

    def call(self) -> Any:
        return self._call()

    def spans(self, dim: Dim) -> tuple[range, ...]:
        return self._geometry.of(dim)[1]

    def size(self, dim: Dim) -> int:
        return self._geometry.of(dim)[2]

    def is_split(self, *dims: Dim) -> bool:
        return self._communicator(dims).size > 1

    def reduce(self, x: Tensor, factors: Sequence[Factor], op: str = "sum") -> Tensor:
        comm = self._communicator(factors)
        if op != "sum":
            return comm.all_reduce(x, op)
        if x.dtype == torch.bool:
            x = x.long()
        return collectives.all_reduce(x, comm.mesh, comm.axes, cause=comm.cause)

    def pending_extreme(
        self, x: Tensor, ties: Tensor, factors: Sequence[Factor], op: str
    ) -> Tensor:
        return collectives.pending_extreme(x, ties, self._communicator(factors), op)

    def _communicator(self, dims: Sequence[Dim]) -> Communicator:
        axes = sorted(axis for dim in dims for axis in self._geometry.of(dim)[0])
        return Communicator(self._geometry.mesh, tuple(axes), self._geometry.rule.name)
