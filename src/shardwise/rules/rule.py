"""A declaration bound to one call, and the three directions in which it infers layouts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate
from shardwise.layout.placement import REDUCTIONS
from shardwise.rules.declaration import Declaration
from shardwise.rules.factors import Dims, shape_of, whole
from shardwise.rules.inference import Assignment, Signature, gradient_layout, respelled

Placements = Sequence[Placement]


@dataclass(frozen=True)
class Inferred:
    inputs: list[list[Placement]]
    """What each operand must be resharded to."""
    outputs: list[list[Placement]]


@dataclass(frozen=True)
class InferredGradient:
    inputs: list[list[Placement]]
    """What each operand, and then each output's gradient, must be resharded to."""
    grads: list[list[Placement]]
    """Each operand's gradient, as the local backward pass leaves it."""


class Rule:
    """The operands are the call's tensors, in the order in which they appear in its arguments."""

    def __init__(self, name: str, declaration: Declaration, operands: Sequence[Tensor]) -> None:
        self.name, self.declaration, self.operands = name, declaration, tuple(operands)
        self.operand_shapes = [tuple(operand.shape) for operand in operands]
        self.output_shapes = [shape_of(dims) for dims in declaration.outputs or ()]
        self.positions = {id(operand): index for index, operand in enumerate(operands)}
        self.written = self._numbered([declaration.writes])
        self.signature = Signature(
            operands=tuple(map(self._dims_of, operands)),
            outputs=tuple(declaration.outputs or ()),
            passes=tuple(self._passes()),
            addends=self._numbered(declaration.addends),
            unread=self._numbered(declaration.unread),
        )

    def forward(
        self, mesh: Mesh, operand_placements: Sequence[Placements], *, first: Collection[int] = ()
    ) -> Inferred:
        """From the operands' placements. Those numbered in `first` win conflicts, as weights do."""
        given = self._layouts("operand", self.operand_shapes, mesh, operand_placements)
        assignment = self.assign(mesh, given, first)
        return Inferred(_listed(self.inputs(assignment, given)), _listed(self.outputs(assignment)))

    def reverse(self, mesh: Mesh, output_placements: Sequence[Placements]) -> Inferred:
        """From the outputs' placements: the operands' that give them, or the nearest that can."""
        wanted = self._layouts("output", self.output_shapes, mesh, output_placements)
        assignment = Assignment(self.signature, mesh)
        for claim in (assignment.claim_splits, assignment.claim_cause):
            for dims, layout in zip(self.signature.outputs, wanted, strict=True):
                claim(dims, layout)
        replicated = [Layout.replicated(shape, mesh) for shape in self.operand_shapes]
        outputs = list(map(respelled, self.outputs(assignment), wanted))
        return Inferred(_listed(self.inputs(assignment, replicated)), _listed(outputs))

    def gradient(
        self,
        mesh: Mesh,
        operand_placements: Sequence[Placements],
        output_grad_placements: Sequence[Placements],
    ) -> InferredGradient:
        """For the backward op, which reads the operands and the outputs' gradients."""
        given = self._layouts("operand", self.operand_shapes, mesh, operand_placements)
        incoming = self._layouts("output", self.output_shapes, mesh, output_grad_placements)
        assignment = self.assign(mesh, given, output_grads=incoming)
        inputs = self.inputs(assignment, given)
        # A backward op is linear in the gradients, so on an idle axis a pending sum passes.
        passing = {
            axis
            for axis in assignment.idle_axes()
            if {layout.placements[axis] for layout in incoming} == {Partial()}
        }
        needed = [_pending_on(passing, gradient_layout(out)) for out in self.outputs(assignment)]
        grads = [_pending_on(passing, assignment.gradient(layout)) for layout in inputs]
        return InferredGradient(
            _listed([*inputs, *map(respelled, needed, incoming)]), _listed(grads)
        )

    def assign(
        self,
        mesh: Mesh,
        given: Sequence[Layout],
        first: Collection[int] = (),
        output_grads: Sequence[Layout] = (),
    ) -> Assignment:
        assignment = Assignment(self.signature, mesh)
        order = sorted(range(len(given)), key=lambda index: index not in first)
        for index in order:
            assignment.claim_splits(self.signature.operands[index], given[index])
        for dims, layout in zip(self.signature.outputs, output_grads, strict=False):
            assignment.claim_splits(dims, layout)
        assignment.claim_pending(given, order)
        return assignment

    def inputs(self, assignment: Assignment, given: Sequence[Layout]) -> list[Layout]:
        return [assignment.operand(index, layout) for index, layout in enumerate(given)]

    def outputs(self, assignment: Assignment) -> list[Layout]:
        return [assignment.output(dims) for dims in self.signature.outputs]

    def __repr__(self) -> str:
        return f"Rule({self.name}: {self.operand_shapes} -> {self.output_shapes})"

    def _dims_of(self, operand: Tensor) -> Dims | None:
        dims = self.declaration.operands.get(operand)
        if dims is None:
            unread = any(operand is each for each in self.declaration.unread)
            return None if unread else whole(operand.shape)
        if shape_of(dims) != operand.shape:
            raise UsageError(
                f"{self.name} got tensors of shapes {[list(s) for s in self.operand_shapes]}. "
                f"To fit the others, {list(operand.shape)} should be {list(shape_of(dims))}."
            )
        return dims

    def _passes(self) -> list[tuple[frozenset[int], frozenset[str]]]:
        passes = []
        for members in self.declaration.linear:
            # A number among the terms would be added once per rank.
            if not all(isinstance(member, Tensor) for member in members):
                continue
            group, dtypes = self._numbered(members), {member.dtype for member in members}
            if self.declaration.copies and len(dtypes) == 1:
                passes.append((group, frozenset(REDUCTIONS)))
            elif all(map(_adds_exactly, dtypes)):
                passes.append((group, frozenset(["sum"])))
        # A tensor that is written keeps its layout, so it must be pending if the result is.
        follows = self._numbered(self.declaration.addends)
        return [(group, ops) for group, ops in passes if self.written <= group | follows]

    def _numbered(self, operands: Sequence[object]) -> frozenset[int]:
        return frozenset(self.positions[id(each)] for each in operands if isinstance(each, Tensor))

    def _layouts(
        self, kind: str, shapes: Sequence[Sequence[int]], mesh: Mesh, given: Sequence[Placements]
    ) -> list[Layout]:
        if len(given) != len(shapes):
            raise UsageError(
                f"This call of {self.name} has {len(shapes)} tensor {kind}(s), but got "
                f"{list(given)!r}. Give one list of placements for each."
            )
        return [Layout(shape, mesh, each) for shape, each in zip(shapes, given, strict=True)]


def _adds_exactly(dtype: torch.dtype) -> bool:
    """Sums of bools saturate and those of short integers wrap, unlike the ops that widen them."""
    return dtype.is_floating_point or dtype.is_complex or dtype == torch.int64


def _pending_on(axes: Collection[int], layout: Layout) -> Layout:
    placements = [
        Partial() if axis in axes and placement == Replicate() else placement
        for axis, placement in enumerate(layout.placements)
    ]
    return Layout(layout.shape, layout.mesh, placements)


def _listed(layouts: Sequence[Layout]) -> list[list[Placement]]:
    return [list(layout.placements) for layout in layouts]
