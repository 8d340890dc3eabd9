"""One layer's ops as a layout runs them, with their placements and collectives."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import compat
from shardwise.layout import Partial, Placement, Shard
from shardwise.plan.trace import Tracer, record
from shardwise.rules import operands_of
from shardwise.rules.registry import name_of
from shardwise.tensor.comm.transport import Collective, record_collectives
from shardwise.tensor.sharded import layout_of
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.stage import Stage

_CASTS = ("to", "float", "contiguous")


@dataclass(frozen=True)
class Op:
    module: str
    name: str
    operands: list[str]
    results: list[str]
    collectives: list[Collective]


@dataclass
class Explanation:
    layer: int
    forward: list[Op] = field(default_factory=list)
    backward: list[Collective] = field(default_factory=list)


def explain(tracer: Tracer, spec: TrainSpec) -> Explanation:
    """Of the last layer that has experts, or else of the last layer."""
    explanation = Explanation(max(spec.routed_layers, default=spec.sizes.layers - 1))
    index = tracer.stand_ins[explanation.layer]

    def watch(stage: Stage) -> None:
        _Watcher(stage.get_submodule(stage.layer_paths[index]), log, explanation.forward)

    with record_collectives() as log:
        _, (_embedding, *layers, _head) = record(tracer.shortened(spec), 1.0, watch)
    explanation.backward = layers[index].backward.collectives
    return explanation


class _Watcher(TorchFunctionMode):
    """Lists the calls that make a sharded tensor, read a weight or attend, and all collectives."""

    def __init__(self, layer: nn.Module, log: list[Collective], ops: list[Op]) -> None:
        super().__init__()
        self._log, self._ops, self._path = log, ops, [""]
        for name, module in layer.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self._entering(name))
            module.register_forward_hook(lambda *_, name=name: self._leaving(name))

    def _entering(self, module: str) -> None:
        if compat.in_backward():
            return
        if not module:
            self._log.clear()
            self.__enter__()
        self._path.append(module)

    def _leaving(self, module: str) -> None:
        if compat.in_backward():
            return
        self._list_moves()
        self._path.pop()
        if not module:
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._list_moves()
        result = func(*args, **(kwargs or {}))
        operands, results = operands_of(args, kwargs or {}), operands_of([result], {})
        name = "attention" if "attention" in name_of(func) else name_of(func).strip("_")
        if name in _CASTS and any(result is operand for operand in operands):
            return result
        # The runtime gives a weight its layout by indexing it.
        reads_weight = name != "getitem" and any(isinstance(x, nn.Parameter) for x in operands)
        if results and (name == "attention" or reads_weight or any(map(layout_of, results))):
            before, after = (list(map(_describe, each)) for each in (operands, results))
            self._ops.append(Op(self._path[-1], name, before, after, self._take()))
        return result

    def _list_moves(self) -> None:
        """Those that the runtime makes between ops, such as token dispatch."""
        self._ops += [Op(self._path[-1], each.op, [], [], [each]) for each in self._take()]

    def _take(self) -> list[Collective]:
        taken = list(self._log)
        self._log.clear()
        return taken


def _describe(tensor: Tensor) -> str:
    shape, layout = f"[{','.join(map(str, tensor.shape))}]", layout_of(tensor)
    return shape if layout is None else f"{shape}{''.join(map(_letter, layout.placements))}"


def _letter(placement: Placement) -> str:
    if isinstance(placement, Shard):
        return f"S{placement.dim}"
    return "P" if isinstance(placement, Partial) else "R"
