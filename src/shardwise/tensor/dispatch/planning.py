"""From a call's layouts to what this rank must do. Plans are cached, so none of this is hot."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh
from shardwise.rules import Rule, find_rule, operands_of
from shardwise.rules.declaration import REPLICATED, Declaration
from shardwise.rules.inference import Assignment
from shardwise.rules.registry import Op, is_torch, name_of
from shardwise.tensor.dispatch.site import Geometry
from shardwise.tensor.moves import Move
from shardwise.tensor.sharded import ShardedTensor, Sharding


@dataclass(frozen=True)
class Plan:
    name: str
    mesh: Mesh
    rank: int
    declaration: Declaration
    moves: tuple[Move | None, ...]
    mirrored: frozenset[int]
    """The operands that the op may write or return views of: if moved, they need a Mirror."""
    outputs: tuple[Sharding, ...] | None
    """None: replicated, whatever their shapes."""
    geometry: Geometry | None
    """Set if the rule's hook is to run in place of the op."""
    split_axes: tuple[int, ...]
    lacks_rule: bool
    written: frozenset[int]
    """The operands that the op may write."""
    opaque: bool
    """The op may keep its operands for Python code in its backward pass, so they go untagged."""

    @functools.cached_property
    def direct(self) -> bool:
        """Nothing to do but call the op and tag what it returns."""
        special = self.declaration.random or self.declaration.must_copy or self.geometry
        return not (special or self.opaque or self.written or any(self.moves))


def make_plan(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Plan:
    """Runs with sharded tensors showing their global shapes."""
    name, operands = name_of(op), operands_of(args, kwargs)
    shardings = [each._sharding for each in operands if isinstance(each, ShardedTensor)]
    mesh, rank = _one_mesh(name, shardings), shardings[0].rank
    given = [_layout(operand, mesh) for operand in operands]
    replicated = all(sharding.replicated for sharding in shardings)
    found = _rule(op, args, kwargs, replicated)
    rule = found or Rule(name, REPLICATED, operands)
    declaration = rule.declaration
    weights = [index for index, operand in enumerate(operands) if _is_weight(operand)]
    assignment = rule.assign(mesh, given, weights)
    is_weight = len(weights) == len(operands)
    outputs = tuple(Sharding.of(layout, rank, is_weight) for layout in rule.outputs(assignment))
    trusted = found is not None and not declaration.unchecked
    return Plan(
        name=name,
        mesh=mesh,
        rank=rank,
        declaration=declaration,
        moves=tuple(_moves(rule, assignment, given, rank)),
        mirrored=_mirrored(rule),
        written=rule.written if trusted else frozenset(range(len(operands))),
        outputs=None if declaration.outputs is None else outputs,
        geometry=Geometry(rule, assignment, rank) if declaration.local and not replicated else None,
        split_axes=tuple(sorted(assignment.splits)),
        lacks_rule=found is None and not replicated,
        opaque=not is_torch(op) or declaration.outputs is None,
    )


def _moves(
    rule: Rule, assignment: Assignment, given: Sequence[Layout], rank: int
) -> Iterator[Move | None]:
    for index, target in enumerate(rule.inputs(assignment, given)):
        move = Move.between(given[index], target, rank, rule.name, assignment.gradient(target))
        has_gradient = index not in rule.signature.unread
        yield move if move.copies or (move.needed and has_gradient) else None


def _is_weight(operand: Tensor) -> bool:
    return isinstance(operand, ShardedTensor) and operand._sharding.is_weight


def _rule(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], replicated: bool) -> Rule | None:
    try:
        return find_rule(op, args, kwargs)
    except (ValueError, IndexError, RuntimeError, TypeError):
        if replicated:  # torch will say what is wrong, as on one device
            return None
        raise


def _mirrored(rule: Rule) -> frozenset[int]:
    if rule.declaration.outputs is None or rule.declaration.unchecked:
        return frozenset(range(len(rule.operands)))
    return rule.written | {0} if rule.declaration.view else rule.written


def _layout(operand: Tensor, mesh: Mesh) -> Layout:
    if isinstance(operand, ShardedTensor):
        return operand._sharding.layout
    return Layout.replicated(operand.shape, mesh)


def _one_mesh(name: str, shardings: Sequence[Sharding]) -> Mesh:
    if not shardings:
        raise UsageError(
            f"{name} got a sharded tensor inside an argument that is not a list, tuple or dict. "
            "Pass its `.full()` instead."
        )
    first, *others = dict.fromkeys(sharding.layout.mesh for sharding in shardings)
    if others:
        raise UsageError(
            f"{name} got tensors on {first} and on {others[0]}. The operands of one op must "
            "share a mesh: pass one of them as `.full()`."
        )
    return first
