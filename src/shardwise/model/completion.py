"""Placements for a whole module from a few marks, by running the rules to a fixed point."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise import compat
from shardwise.errors import UsageError, did_you_mean
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate, Segment, Shard
from shardwise.model.meta import AssumedValues
from shardwise.model.patterns import lookup, matches
from shardwise.rules import Rule, cuts, find_rule, operands_of
from shardwise.rules.registry import map_tensors
from shardwise.tensor.attachment import mesh_of

Mark = Placement | Sequence[Placement]
_DATA_AXIS = "dp"


def complete_table(
    module: nn.Module,
    mesh: Mesh,
    args: Tensor | Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    parameters: Mapping[str, Mark] | None = None,
    inputs: Mapping[int | str, Mark] | None = None,
    outputs: Mapping[int, Mark] | None = None,
) -> dict[str, list[Placement]]:
    """A `table` for `parallelize`, with the placements of every parameter that the marks imply.

    `module(*args, **kwargs)` is run once, and left as it was. `parameters` are marked by name or
    pattern, `inputs` by position or keyword, and `outputs` by their place among the result's
    tensors. A bare `Shard(dim)` fixes the dimension; its cuts move to where the ops need them,
    such as between groups of heads. What no mark reaches is replicated.
    """
    if mesh_of(module) is not None:
        raise UsageError("This model is already parallel. Complete its table before parallelize.")
    args = (args,) if isinstance(args, Tensor) else tuple(args)
    buffers = dict(module.named_buffers())
    args, kwargs, buffers = map_tensors(
        lambda x: x.detach().clone(), (args, dict(kwargs or {}), buffers)
    )
    gpus = {p.device for p in module.parameters() if p.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus), AssumedValues(), Graph(module) as graph:
        result = torch.func.functional_call(module, buffers, args, kwargs)
    named = (*enumerate(args), *(kwargs or {}).items())
    operands = {key: graph.value(x) for key, x in named if isinstance(x, Tensor)}
    results = dict(enumerate(map(graph.value, operands_of([result], {}))))
    # Weights go first, as at run time: a mark on an activation fills only what they leave open.
    for marks in (
        _parameter_marks(graph, parameters or {}, mesh),
        [*_marks("input", operands, inputs), *_marks("output", results, outputs)],
    ):
        for label, value, mark in marks:
            value.fix(_checked(label, value, mark, mesh), mesh)
        graph.propagate(mesh)
    return {name: value.placements(mesh) for name, value in graph.parameters.items()}


@dataclass(eq=False)
class Value:
    """What is known of one tensor. Knowledge only grows, so propagation ends."""

    shape: tuple[int, ...]
    is_parameter: bool = False
    known: dict[int, Placement] = field(default_factory=dict)
    """By mesh axis."""
    has_fixed_cuts: bool = False

    def placements(self, mesh: Mesh, *, pending: bool = False) -> list[Placement]:
        listed = (self.known.get(axis, Replicate()) for axis in range(mesh.ndim))
        return [Replicate() if isinstance(p, Partial) and not pending else p for p in listed]

    def fix(self, placements: Sequence[Placement], mesh: Mesh) -> None:
        self.known = {a: p for a, p in enumerate(placements) if mesh.names[a] != _DATA_AXIS}
        self.has_fixed_cuts = any(isinstance(p, Shard) and p.segments for p in placements)

    def learn(self, placements: Sequence[Placement], mesh: Mesh, pending: Placement | None) -> bool:
        """Takes what does not contradict it, with `pending` for a sum. True if that was news."""
        before = dict(self.known)
        for axis, placement in enumerate(placements):
            if isinstance(placement, Partial) and pending and not self.is_parameter:
                self.known.setdefault(axis, placement if pending == Partial() else pending)
            elif isinstance(placement, Shard):
                self.known.setdefault(axis, Shard(placement.dim))
        return self.align(placements, mesh) or self.known != before

    def align(self, placements: Sequence[Placement], mesh: Mesh) -> bool:
        """Where both split a dimension, keeps only the cuts that both allow. True if any moved."""
        before = dict(self.known)
        for axis, mine in () if self.has_fixed_cuts else before.items():
            theirs = placements[axis]
            if isinstance(mine, Shard) and isinstance(theirs, Shard) and mine.dim == theirs.dim:
                self._respect(theirs, mesh)
        return self.known != before

    def _respect(self, wanted: Shard, mesh: Mesh) -> None:
        layout, dim = Layout(self.shape, mesh, self.placements(mesh)), wanted.dim
        mine, axes = layout.segments_of(dim), layout.axes_of(dim)
        both = _joined(mine, wanted.segments or (Segment(self.shape[dim]),))
        if not cuts.same_cuts(mine, both, cuts.degrees_of(axes, mesh)):
            self.known |= dict.fromkeys(axes, Shard(dim, segments=both))


@dataclass(frozen=True)
class Call:
    rule: Rule
    operands: list[Value]
    results: list[Value]

    def propagate(self, mesh: Mesh) -> bool:
        """Forward and between the operands, then in reverse. True if anything was learnt."""
        news = []
        if any(value.known for value in self.operands):
            weights = [i for i, value in enumerate(self.operands) if value.is_parameter]
            given = [value.placements(mesh) for value in self.operands]
            inferred = self.rule.forward(mesh, given, first=weights)
            news += _teach(self.operands, inferred.inputs, mesh, None)
            # A sum that arises here is reduced after the op, so it asks nothing of later ones.
            news += _teach(self.results, inferred.outputs, mesh, Replicate())
            # Operands that split one factor must agree on its cuts, whichever of them won.
            for index in (index for index, value in enumerate(self.operands) if value.known):
                inferred = self.rule.forward(mesh, given, first=[index])
                pairs = zip(self.operands, inferred.inputs, strict=True)
                news += [value.align(placements, mesh) for value, placements in pairs]
        if any(value.known for value in self.results):
            inferred = self.rule.reverse(
                mesh, [value.placements(mesh, pending=True) for value in self.results]
            )
            news += _teach(self.operands, inferred.inputs, mesh, Partial())
            news += _teach(self.results, inferred.outputs, mesh, None)
        return any(news)


def _teach(
    values: list[Value], inferred: list[list[Placement]], mesh: Mesh, pending: Placement | None
) -> list[bool]:
    return [v.learn(each, mesh, pending) for v, each in zip(values, inferred, strict=True)]


def _joined(first: cuts.Segments, second: cuts.Segments) -> cuts.Segments:
    """Segments with the borders of both, and units that are whole units of both."""
    borders = {b for each in (first, second) for b in itertools.accumulate(s.size for s in each)}
    sizes = [stop - start for start, stop in itertools.pairwise(sorted({0, *borders}))]
    pieces = zip(cuts.by_piece(first, sizes), cuts.by_piece(second, sizes), strict=True)
    return tuple(Segment(a.size, math.lcm(a.unit, b.unit)) for (a,), (b,) in pieces)


class Graph(TorchFunctionMode):
    """The calls that have a rule, in one run of a module. Any other call stops propagation."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.in_custom_functions: set[Value] = set()
        self._values = WeakTensorKeyDictionary()
        self.parameters = {
            name: self.value(parameter)
            for name, parameter in module.named_parameters(remove_duplicate=False)
        }
        for value in self.parameters.values():
            value.is_parameter = True

    def propagate(self, mesh: Mesh) -> None:
        """To a fixed point. A call is tried again only once one of its tensors has changed."""
        settled: dict[int, list[dict[int, Placement]]] = {}

        def visit(call: Call) -> bool:
            known = [dict(value.known) for value in (*call.operands, *call.results)]
            if settled.get(id(call)) == known:
                return False
            settled[id(call)] = known
            return call.propagate(mesh)

        while sum(map(visit, (*self.calls, *reversed(self.calls)))):
            pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operands, results = operands_of(args, kwargs), operands_of([result], {})
        if compat.in_custom_forward():
            self.in_custom_functions.update(map(self.value, operands))
        rule = _rule_of(func, args, kwargs) if results else None
        if rule and rule.output_shapes == [x.shape for x in results]:
            values = ([self.value(x) for x in tensors] for tensors in (operands, results))
            self.calls.append(Call(rule, *values))
        return result

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = Value(tuple(tensor.shape))
        return self._values[tensor]


def _rule_of(func: Any, args: Any, kwargs: Any) -> Rule | None:
    """A call that ran, but whose rule cannot be worked out from shapes alone, has none."""
    try:
        return find_rule(func, args, kwargs)
    except (ValueError, IndexError, RuntimeError, TypeError):
        return None


def _parameter_marks(
    graph: Graph, marks: Mapping[str, Mark], mesh: Mesh
) -> list[tuple[str, Value, Mark]]:
    """The name of a module stands for its weight."""
    names, table = list(graph.parameters), {}
    for pattern, mark in marks.items():
        spellings = (pattern, f"{pattern}.weight")
        found = next((s for s in spellings if any(n == s or matches(n, s) for n in names)), None)
        if found is None:
            raise UsageError(
                f"The mark {pattern!r} matches no parameter.{did_you_mean(pattern, names)}"
            )
        table[found] = mark
    marked = ((name, value, lookup(table, name)) for name, value in graph.parameters.items())
    found_marks = [(name, value, mark) for name, value, mark in marked if mark is not None]
    first: dict[Value, tuple[str, tuple[Placement, ...]]] = {}
    for name, value, mark in found_marks:
        placements = _checked(name, value, mark, mesh)
        twin, twin_placements = first.setdefault(value, (name, placements))
        if twin_placements != placements:
            raise UsageError(
                f"{twin} and {name} are one tied parameter, but are marked "
                f"{list(twin_placements)} and {list(placements)}. Mark only one of them."
            )
    return found_marks


def _marks(
    kind: str, values: Mapping[Any, Value], marks: Mapping[Any, Mark] | None
) -> list[tuple[str, Value, Mark]]:
    if not isinstance(marks, Mapping | None):
        raise UsageError(f"{kind}s={marks!r} must be a dict, such as {{0: Shard(1)}}.")
    for key in (marks or {}).keys() - values.keys():
        raise UsageError(f"The {kind} {key!r} is marked, but the tensors are {list(values)}.")
    return [(f"{kind} {key!r}", values[key], mark) for key, mark in (marks or {}).items()]


def _checked(label: str, value: Value, mark: Mark, mesh: Mesh) -> tuple[Placement, ...]:
    """As in a table, a mark may leave out the axis dp, and may then be a bare placement."""
    listed = list(mark) if isinstance(mark, Sequence) else [mark]
    if _DATA_AXIS in mesh.names and len(listed) == mesh.ndim - 1:
        listed.insert(mesh.axis(_DATA_AXIS), Replicate())
    try:
        placements = Layout(value.shape, mesh, listed).placements
    except UsageError as error:
        raise UsageError(f"The mark of {label}: {error}") from None
    for axis, placement in zip(mesh.names, placements, strict=True):
        allowed = Replicate if axis == _DATA_AXIS else Shard | Replicate
        if value.is_parameter and not isinstance(placement, allowed):
            raise UsageError(
                f"{label} is marked {placement} on the axis {axis}. A parameter is Shard or "
                "Replicate, and on dp, which FSDP2 shards by itself, only Replicate."
            )
    return placements
