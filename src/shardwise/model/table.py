"""A model's tensor-parallel placements, completed from its own plan.

Any table gives the right result, since the rules move what does not fit. A good one moves little.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from shardwise.layout import Mesh, Partial, Placement, Replicate, Shard
from shardwise.model.completion import Call, Graph, Value
from shardwise.model.configs import brief
from shardwise.model.meta import stand_ins, watch_layers
from shardwise.model.patterns import lookup
from shardwise.model.survey import hidden_argument, is_transposed_linear
from shardwise.rules import operands_of

# Its other styles gather what they split, which says that the plan found no good split there.
_DIMS = {"colwise": 0, "rowwise": 1}


def sharding_table(model: Any, degree: int) -> dict[str, Placement]:
    """The split parameters of a meta model, which is spoiled. Experts modules are left out."""
    mesh, found = Mesh(tp=degree), dict[str, dict[str, Placement]]()
    plan = dict(model.tp_plan or {})

    def complete(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        layer = model.get_submodule(path)
        with Graph(layer) as graph:
            output = forward(*args, **kwargs)
        entering, leaving = hidden_argument(args, kwargs), operands_of([output], {})[0]
        for hidden in filter(lambda x: isinstance(x, Tensor), (entering, leaving)):
            graph.value(hidden).fix([Replicate()], mesh)
        for name, module in layer.named_modules():
            style = lookup(plan, f"{path}.{name}")
            if style in _DIMS and getattr(module, "weight", None) is not None:
                dim = _DIMS[style] ^ is_transposed_linear(module)
                graph.value(module.weight).fix([Shard(dim)], mesh)
        graph.propagate(mesh)
        weights = _weights(graph)
        for call in _last_products(graph, graph.value(leaving), weights):
            _split_contraction(call, mesh, weights)
        graph.propagate(mesh)
        _unsplit(graph, graph.in_custom_functions)
        placements = {name: value.placements(mesh)[0] for name, value in graph.parameters.items()}
        found[path] = {name: each for name, each in placements.items() if each != Replicate()}
        return output

    table, firsts = _vocabulary_placements(model), stand_ins(model)
    try:
        watch_layers(model, complete)
    except Exception as error:  # It is the model's own, of any class.
        warnings.warn(
            f"{type(model).__name__} does not run on shapes alone ({brief(error)}), so some of "
            "its layers are not split. Pass a table to split them.",
            stacklevel=2,
        )
    for path, stand_in in firsts.items():
        table |= {f"{path}.{name}": each for name, each in found.get(stand_in, {}).items()}
    return table


def _vocabulary_placements(model: Any) -> dict[str, Placement]:
    split = set()
    with contextlib.suppress(NotImplementedError):
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            if isinstance(module, nn.Embedding) or type(module) is nn.Linear:
                split |= {module.weight, getattr(module, "bias", None)}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: Shard(0) for name, parameter in parameters if parameter in split}


def _weights(graph: Graph) -> set[Value]:
    """The parameters, and what is made of them alone, such as a transpose."""
    weights = set(graph.parameters.values())
    for call in graph.calls:
        if call.operands and weights.issuperset(call.operands):
            weights.update(call.results)
    return weights


def _last_products(graph: Graph, output: Value, weights: set[Value]) -> list[Call]:
    """The products with a weight that write to the residual stream: each block's last."""
    wanted, products = {output}, []
    for call in reversed(graph.calls):
        if wanted.isdisjoint(call.results):
            continue
        if not any(value in weights and len(value.shape) > 1 for value in call.operands):
            wanted.update(call.operands)
        elif call.results[0].shape[-1] == output.shape[-1]:
            products.append(call)
    return products


def _split_contraction(call: Call, mesh: Mesh, weights: set[Value]) -> None:
    """Megatron's row-parallel layer. Propagation then finds the column-parallel ones before it."""
    for index, value in enumerate(call.operands):
        for dim in range(len(value.shape)) if value in weights and not value.known else ():
            given: list[list[Placement]] = [[Replicate()] for _ in call.operands]
            given[index] = [Shard(dim)]
            if call.rule.forward(mesh, given, first=[index]).outputs[0] == [Partial()]:
                value.fix([Shard(dim)], mesh)
                return


def _unsplit(graph: Graph, values: set[Value]) -> None:
    """Replicates all that would split these: a custom autograd.Function has no sharding rule."""

    def split(some: Iterable[Value]) -> set[Value]:
        return {value for value in some if isinstance(value.known.get(0), Shard)}

    reached = split(values)
    while reached:
        for value in reached:
            value.known.clear()
        touching = (c for c in graph.calls if not reached.isdisjoint([*c.operands, *c.results]))
        reached = split(value for call in touching for value in (*call.operands, *call.results))
