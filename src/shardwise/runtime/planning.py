"""From a call's layouts to what this rank must do. Plans are cached, so none of this is hot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh
from shardwise.rules import Rule, find_rule, operands_of
from shardwise.rules.declaration import REPLICATED, Declaration
from shardwise.rules.registry import Op, is_torch, name_of
from shardwise.runtime.moves import Move
from shardwise.runtime.site import Geometry
from shardwise.runtime.tensor import ShardedTensor, Sharding


@dataclass(frozen=True, slots=True)
class Plan:
    name: str
    mesh: Mesh
    rank: int
    declaration: Declaration
    moves: tuple[Move | None, ...]
    mirrored: frozenset[int]
    """The operands that the op may write or return views of."""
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
    direct: bool
    """Nothing to do but call the op and tag what it returns."""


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
    weights = [
        i for i, x in enumerate(operands) if isinstance(x, ShardedTensor) and x._sharding.is_weight
    ]
    assignment = rule.assign(mesh, given, weights)
    moves = [
        Move.between(source, target, rank, name, assignment.gradient(target))
        for source, target in zip(given, rule.inputs(assignment, given), strict=True)
    ]
    unread = rule.signature.unread
    needed = tuple(
        move if move.copies or (move.needed and index not in unread) else None
        for index, move in enumerate(moves)
    )
    written = rule.written if found else frozenset(range(len(operands)))
    is_weight = len(weights) == len(operands)
    outputs = tuple(Sharding.of(layout, rank, is_weight) for layout in rule.outputs(assignment))
    hooked = declaration.local is not None and not replicated
    opaque = not is_torch(op) or declaration.outputs is None
    special = (
        hooked
        or opaque
        or declaration.random
        or declaration.must_copy
        or declaration.writes is not None
    )
    return Plan(
        name=name,
        mesh=mesh,
        rank=rank,
        declaration=declaration,
        moves=needed,
        mirrored=_mirrored(rule),
        outputs=None if declaration.outputs is None else outputs,
        geometry=Geometry(rule, assignment, rank) if hooked else None,
        split_axes=tuple(sorted(assignment.splits)),
        lacks_rule=found is None and not replicated,
        written=written,
        opaque=opaque,
        direct=not (special or any(needed)),
    )


def _rule(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], replicated: bool) -> Rule | None:
    try:
        return find_rule(op, args, kwargs)
    except (ValueError, IndexError, RuntimeError, TypeError):
        if replicated:  # torch will say what is wrong, as on one device
            return None
        raise


def _mirrored(rule: Rule) -> frozenset[int]:
    if rule.declaration.outputs is None:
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
