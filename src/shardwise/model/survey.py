"""What one forward and backward pass of transformers' own model shows of its modules."""

import collections
import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import compat
from shardwise.model.structure import Structure, within
from shardwise.rules.registry import name_of, operands_of


class Router(NamedTuple):
    path: str
    """From the layer."""
    output: int | None
    """Which of its results are the logits. None if it returns nothing else."""
    is_softmax: bool
    """Otherwise its scores are sigmoids."""


@dataclass(frozen=True)
class Survey:
    """Modules and parameters are named by `Structure.key`, so this holds at any depth and width."""

    attention: list[str] = field(default_factory=list)
    """The layers' modules that mix tokens through a softmax."""
    mixers: list[str] = field(default_factory=list)
    """Those that mix them otherwise: convolutions, state spaces and linear attention."""
    routers: Mapping[str, Router] = field(default_factory=dict)
    """By their experts module."""
    not_linear: list[str] = field(default_factory=list)
    """Layers that look linear but compute something else, or whose weight others read."""
    unused: list[str] = field(default_factory=list)
    """Parameters that the language-model loss gives no gradient."""
    after_layers: list[str] = field(default_factory=list)
    """Modules that run only after the last layer."""
    tuple_lengths: Mapping[str, int] = field(default_factory=dict)
    """By kind, for layers that return a tuple."""
    crossing: str | None = None
    """What passes between layers besides the hidden states."""
    has_custom_function: bool = False
    """Whether it runs an autograd.Function of its own, for which there is no sharding rule."""


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, Conv1D)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed_linear(module)


def hidden_argument(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))


@dataclass
class _Call:
    path: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    has_softmax: bool = False

    @property
    def results(self) -> list[Any]:
        return list(self.output) if isinstance(self.output, tuple | list) else [self.output]


class _Watcher(TorchFunctionMode):
    """Lists the calls of modules in the order in which they begin."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.borrowed: set[nn.Module] = set()
        self.saw_custom_function = False
        self._running: list[_Call] = []
        self._owners = {m.weight: m for m in model.modules() if is_linear(m)}
        self.hooks = []
        for path, module in model.named_modules():
            enter = functools.partial(self._enter, path)
            self.hooks.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            self.hooks.append(module.register_forward_hook(self._leave))

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.calls.append(_Call(path, module, args, dict(kwargs)))
        self._running.append(self.calls[-1])

    def _leave(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self._running.pop().output = output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw_custom_function |= compat.in_custom_forward()
        if isinstance(result, Tensor) and self._running:
            for call in self._running if name_of(func) == "softmax" and result.ndim > 2 else ():
                call.has_softmax = True
            owners = {self._owners.get(x) for x in operands_of(args, kwargs or {})}
            self.borrowed |= {m for m in owners if m and m is not self._running[-1].module}
        return result


def take_survey(model: Any, structure: Structure, ids: Tensor) -> Survey:
    """`ids` is one document, [1, tokens]."""
    watcher = _Watcher(model)
    try:
        with watcher:
            logits = model(input_ids=ids, use_cache=False).logits
    finally:
        for hook in watcher.hooks:
            hook.remove()
    calls, key = watcher.calls, structure.key
    mixing = [call for call in calls if call.path in _blocks(model, structure) and _mixes(call)]
    layers = [call for call in calls if call.path in structure.layers]
    last = max(at for at, call in enumerate(calls) if structure.layer_of(call.path) is not None)
    routers = {
        key(call.path): router
        for at, call in enumerate(calls)
        if call.path in structure.experts and (router := _router(calls[:at], call, structure))
    }
    not_linear = {key(c.path) for c in calls if is_linear(c.module) and not _is_product(c)}
    not_linear |= {key(path) for path, m in model.named_modules() if m in watcher.borrowed}
    crossing = _crossing(model, layers, structure)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    logits.square().mean().backward()
    used = {key(name) for name, p in trained.items() if p.grad is not None}
    model.zero_grad()
    return Survey(
        attention=sorted({key(call.path) for call in mixing if call.has_softmax}),
        mixers=sorted({key(call.path) for call in mixing if not call.has_softmax}),
        routers=routers,
        not_linear=sorted(not_linear),
        unused=sorted({key(n) for n in trained if not within(n, structure.towers)} - used),
        after_layers=sorted({c.path for c in calls[last + 1 :]} - {c.path for c in calls[:last]}),
        tuple_lengths={
            structure.kinds[structure.layers.index(call.path)]: len(call.output)
            for call in layers
            if isinstance(call.output, tuple | list)
        },
        crossing=crossing,
        has_custom_function=watcher.saw_custom_function,
    )


@functools.lru_cache(maxsize=1)
def _blocks(model: nn.Module, structure: Structure) -> set[str]:
    """The layers' outermost modules that hold no experts, whose ranks must call them in step."""

    def inside(path: str) -> Iterator[str]:
        for name, child in model.get_submodule(path).named_children():
            inner = f"{path}.{name}"
            if isinstance(child, nn.ModuleList) or any(
                within(e, [inner]) for e in structure.experts
            ):
                yield from inside(inner)
            else:
                yield inner

    return {block for layer in structure.layers for block in inside(layer)}


def _mixes(call: _Call) -> bool:
    """Whether its result for the last token depends on earlier tokens."""
    x = hidden_argument(call.args, call.kwargs)
    if not (isinstance(x, Tensor) and x.requires_grad and x.ndim > 2 and len(x) == 1):
        return False
    outputs = [y for y in call.results if isinstance(y, Tensor) and y.shape[:2] == x.shape[:2]]
    if not (ends := [y[:, -1].square().sum() for y in outputs if y.requires_grad]):
        return False
    (grad,) = torch.autograd.grad(ends, x, retain_graph=True, allow_unused=True)
    return grad is not None and bool(grad[:, :-1].any())


def _is_product(call: _Call) -> bool:
    module: Any = call.module
    if len(call.args) != 1 or call.kwargs or not isinstance(call.output, Tensor):
        return False
    weight = module.weight.T if is_transposed_linear(module) else module.weight
    if call.args[0].shape[-1] != weight.shape[1]:
        return False
    expected = nn.functional.linear(call.args[0], weight, module.bias)
    return expected.shape == call.output.shape and torch.allclose(expected, call.output, atol=1e-4)


def _router(earlier: list[_Call], experts: _Call, structure: Structure) -> Router | None:
    """The first module of the layer that gives a score for each expert, which the weights read."""
    layer, (*_, weights) = (
        structure.layer_of(experts.path),
        operands_of(experts.args, experts.kwargs),
    )
    count = len(experts.module.get_parameter("down_proj"))
    for call in (call for call in earlier if structure.layer_of(call.path) == layer):
        for index, logits in enumerate(call.results):
            if not isinstance(logits, Tensor) or logits.shape[-1:] != (count,) or logits is weights:
                continue
            between = _ops_between(logits, weights, structure.sizes.hidden)
            if between is not None and any(
                "Softmax" in op or "Sigmoid" in op or "Softplus" in op for op in between
            ):
                output = None if call.output is logits else index
                is_softmax = any("Softmax" in op for op in between)
                return Router(structure.in_layer(call.path), output, is_softmax)
    return None


def _ops_between(source: Tensor, result: Tensor, most: int) -> list[str] | None:
    """The names of autograd's nodes on the shortest way, if it is at most `most` long."""
    ways, seen = collections.deque([(result.grad_fn, list[str]())]), set()
    while ways:
        node, names = ways.popleft()
        if node is None or node in seen or len(names) > most:
            continue
        if node is source.grad_fn:
            return names
        seen.add(node)
        if not node.name().startswith(("Mm", "Addmm", "Bmm")):
            ways += [(earlier, [*names, node.name()]) for earlier, _ in node.next_functions]
    return None


def _crossing(model: nn.Module, layers: list[_Call], structure: Structure) -> str | None:
    if [call.path for call in layers] != list(structure.layers):
        return "its layers do not run once each, in order"
    homes = collections.defaultdict(set)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        homes[parameter].add(structure.layer_of(name))
    if any(len(its) > 1 for its in homes.values()):
        return "its layers share weights"
    produced: set[int] = set()
    for call in layers:
        hidden = hidden_argument(call.args, call.kwargs)
        names = inspect.signature(call.module.forward).parameters
        arguments = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
        for name, value in arguments.items():
            tensors = operands_of([dict(value) if isinstance(value, Mapping) else value], {})
            if any(x is not hidden and (x.requires_grad or id(x) in produced) for x in tensors):
                return f"`{name}` also passes to its layers"
        produced |= set(map(id, operands_of(call.results, {})))
    return None
