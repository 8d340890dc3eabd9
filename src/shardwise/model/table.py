"""A model's tensor-parallel placements, completed from its own plan.

Any table gives the right result, since the rules move what does not fit. A good one moves little.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise.layout import Mesh, Partial, Placement, Replicate, Shard
from shardwise.model.completion import Call, Graph, Value
from shardwise.model.meta import watch_layers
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
        for call in _last_products(graph, graph.value(leaving)):
            _split_contraction(call, mesh)
        graph.propagate(mesh)
        placements = {name: value.placements(mesh)[0] for name, value in graph.parameters.items()}
        found[path] = {name: each for name, each in placements.items() if each != Replicate()}
        return output

    table = _vocabulary_placements(model)
    for path, stand_in in watch_layers(model, complete).items():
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


def _last_products(graph: Graph, output: Value) -> list[Call]:
    """The products with a weight that write to the residual stream: each block's last."""
    wanted, products = {output}, []
    for call in reversed(graph.calls):
        if wanted.isdisjoint(call.results):
            continue
        if not any(value.is_parameter and len(value.shape) > 1 for value in call.operands):
            wanted.update(call.operands)
        elif call.results[0].shape[-1] == output.shape[-1]:
            products.append(call)
    return products


def _split_contraction(call: Call, mesh: Mesh) -> None:
    """Megatron's row-parallel layer. Propagation then finds the column-parallel ones before it."""
    for index, value in enumerate(call.operands):
        for dim in range(len(value.shape)) if value.is_parameter and not value.known else ():
            given: list[list[Placement]] = [[Replicate()] for _ in call.operands]
            given[index] = [Shard(dim)]
            if call.rule.forward(mesh, given, first=[index]).outputs[0] == [Partial()]:
                value.fix([Shard(dim)], mesh)
                return
