"""Running a model on meta tensors, which have shapes and no values."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise import compat
from shardwise.model.configs import quietly
from shardwise.model.experts import is_experts
from shardwise.model.structure import find_layers, layer_kinds

aten = torch.ops.aten

_ROWS, _TOKENS = 2, 12
Watch = Callable[..., Any]
"""Takes a layer's path, its forward and the arguments, and returns the layer's result."""


class AssumedValues(compat.TorchDispatchMode):
    """Answers a model that reads a meta tensor: tests hold, numbers are 1, and all is selected."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with compat.as_local_tensors():
            x = args[0] if args else None
            if isinstance(x, Tensor) and x.is_meta:
                if func is aten._local_scalar_dense.default:
                    return True if x.dtype == torch.bool else 1.0 if x.is_floating_point() else 1
                if func is aten.split_with_sizes.default:
                    # Sizes that were assumed need not add up.
                    (_, sizes, *dim), length = args, x.shape[args[2] if args[2:] else 0]
                    return func(x, [length - sum(sizes[1:]), *sizes[1:]], *dim)
                if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                    return torch.ones(x.shape, dtype=kwargs.get("dtype") or x.dtype, device="cpu")
            try:
                return func(*args, **kwargs)
            except NotImplementedError:  # The result's shape depends on a mask's values.
                with compat.selecting_everything():
                    return func(*args, **kwargs)


class _LayersDone(Exception):
    pass


def stand_ins(model: Any) -> dict[str, str]:
    """For each layer, the first that is like it."""
    layers = find_layers(model)
    kinds = layer_kinds(model, layers, with_sizes=True)
    return {path: layers[kinds.index(kind)] for path, kind in zip(layers, kinds, strict=True)}


def watch_layers(model: Any, watch: Watch) -> None:
    """Runs a meta model, and hands the first layer of each kind to `watch`. It spoils the model."""
    firsts = stand_ins(model)
    results: dict[str, Any] = {}

    def run(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if path not in results:
            results[path] = watch(path, forward, *args, **kwargs)
        if len(results) == len(set(firsts.values())):
            raise _LayersDone
        return results[path]

    for path, stand_in in firsts.items():
        layer = model.get_submodule(path)
        layer.forward = functools.partial(run, stand_in, layer.forward)
    for module in filter(is_experts, model.modules()):
        module.forward = lambda hidden, *_, **__: hidden.new_empty(tuple(hidden.shape))
    ids = torch.zeros(_ROWS, _TOKENS, dtype=torch.int64, device="meta")
    with contextlib.suppress(_LayersDone), torch.no_grad(), quietly(), AssumedValues():
        model(input_ids=ids, use_cache=False)
