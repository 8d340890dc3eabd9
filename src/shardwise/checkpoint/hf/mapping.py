"""Between a model's stored tensors and those in memory, by transformers' own weight mappings.

Its conversions run on meta tensors, and each op that they make is repeated on the lazy ones.
"""

import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise import compat
from shardwise.checkpoint.engine.computed import Permuted, Viewed
from shardwise.checkpoint.engine.lazy import LazyTensor, cat, stack
from shardwise.checkpoint.model import Tensors
from shardwise.errors import UsageError
from shardwise.layout import Box
from shardwise.model.configs import build_model, make_config, quietly
from shardwise.model.structure import Structure, aliases, kept_in_fp32, within
from shardwise.rules import operands_of
from shardwise.rules.registry import map_tensors

# Buffers that old versions of transformers saved, and that every version computes again.
DERIVED = re.compile(r".*(rotary_emb\.inv_freq|\.(attn|attention)\.(masked_)?bias|\.position_ids)")
_COMPARED_ELEMENTS = 4096


def model_of(config: Mapping[str, Any]) -> Any:
    """On the meta device. None if transformers has no such language model."""
    try:
        return build_model(make_config(config, "the model"))
    except UsageError:
        return None


def to_memory(model: Any, stored: Tensors, label: str) -> dict[str, LazyTensor]:
    """A tied tensor has its first name only. What the model has no place for keeps its name."""
    tensors, others = _converted(model, stored)
    for alias, name in aliases(model).items():
        if alias in tensors and not _look_alike(
            tensors[alias], tensors.setdefault(name, tensors[alias])
        ):
            raise UsageError(
                f"{label} stores other values for {alias} than for {name}, but its config.json "
                "ties them. If the head was trained on its own, set tie_word_embeddings to false."
            )
        tensors.pop(alias, None)
    return tensors | {name: stored[name] for name in others if not DERIVED.fullmatch(name)}


def to_stored(
    model: Any, tensors: Tensors, spelling: Collection[str]
) -> tuple[dict[str, LazyTensor], set[str]]:
    """In the source's `spelling`, or else as transformers saves. Also, which keep their dtype."""
    known, towers = model.state_dict(), Structure.of(model).towers
    own = {name: tensor for name, tensor in tensors.items() if name in known}
    others = {name: tensor for name, tensor in tensors.items() if name not in known}
    trained = {name for name, _ in model.named_parameters() if not within(name, towers)}
    kept = {name: own[name] for name in own.keys() - (trained - kept_in_fp32(model))}

    def reverted(some: Tensors) -> dict[str, LazyTensor]:
        with _Repeater() as repeater, quietly():
            return repeater.lazy(compat.revert_weights(model, repeater.meta(some), spelling))

    stored = reverted(own)
    # Not every mapping has a true inverse, and transformers loads its own names too.
    if _shapes(_converted(model, stored)[0]) != _shapes(own):
        return own | others, {*kept, *others}
    return stored | others, {*reverted(kept), *others}


def spelling_of(stored: Collection[str]) -> tuple[str, ...]:
    """One name of each form, which is enough to tell the mappings that a checkpoint needs."""
    return tuple({re.sub(r"\b\d+\b", "#", name): name for name in sorted(stored)}.values())


def _converted(model: Any, stored: Tensors) -> tuple[dict[str, LazyTensor], list[str]]:
    with _Repeater() as repeater, quietly():
        tensors, others = compat.convert_weights(model, repeater.meta(stored))
    return repeater.lazy(tensors), others


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _look_alike(first: LazyTensor, second: LazyTensor) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    rows = min(first.shape[0], max(_COMPARED_ELEMENTS // math.prod(first.shape[1:]), 1))
    box = Box(
        (first.shape[0] // 2 - rows // 2, *[0] * len(first.shape[1:])), (rows, *first.shape[1:])
    )
    return torch.equal(first.load(box, torch.float32), second.load(box, torch.float32))


class _Repeater(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._lazy = WeakTensorKeyDictionary()

    def meta(self, tensors: Tensors) -> dict[str, Tensor]:
        stand_ins = {}
        for name, tensor in tensors.items():
            stand_ins[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            self._lazy[stand_ins[name]] = tensor
        return stand_ins

    def lazy(self, tensors: Mapping[str, Tensor]) -> dict[str, LazyTensor]:
        return {name: self._lazy[tensor] for name, tensor in tensors.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(x in self._lazy for x in operands_of(args, {})):
            return result
        name, outputs = func.overloadpacket.__name__, operands_of([result], {})
        if name not in _OPS:
            raise UsageError(
                f"transformers converts this model's stored weights with `{name}`, which cannot be "
                "streamed. Load the model there, and save it with save_original_format=False."
            )
        shapes = [tuple(out.shape) for out in outputs]
        made = _OPS[name](shapes, *map_tensors(self._lazy.__getitem__, tuple(args)))
        for out, lazy in zip(outputs, made, strict=True):
            self._lazy[out] = lazy
        return result


Shapes = Sequence[tuple[int, ...]]


def _viewed(shapes: Shapes, x: LazyTensor, *_: Any) -> list[LazyTensor]:
    return [Viewed.of(x, shapes[0])]


def _split(shapes: Shapes, x: LazyTensor, _sizes: Any, dim: int = 0) -> list[LazyTensor]:
    dim %= len(x.shape)
    edges = itertools.accumulate((shape[dim] for shape in shapes), initial=0)
    return [x.narrow(dim, start, stop - start) for start, stop in itertools.pairwise(edges)]


def _sliced(
    shapes: Shapes, x: LazyTensor, dim: int = 0, start: Any = None, _end: Any = None, step: int = 1
) -> list[LazyTensor]:
    dim %= len(x.shape)
    first, length = slice(start, None).indices(x.shape[dim])[0], shapes[0][dim]
    if step == 1:
        return [x.narrow(dim, first, length)]
    return [cat([x.narrow(dim, first + index * step, 1) for index in range(length)], dim)]


def _selected(shapes: Shapes, x: LazyTensor, dim: int, index: int) -> list[LazyTensor]:
    dim %= len(x.shape)
    return _viewed(shapes, x.narrow(dim, index % x.shape[dim], 1))


def _transposed(
    _shapes: Shapes, x: LazyTensor, first: int = 0, second: int = 1
) -> list[LazyTensor]:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return [Permuted(x, order)]


def _stacked(shapes: Shapes, parts: Sequence[LazyTensor], dim: int = 0) -> list[LazyTensor]:
    dim %= len(shapes[0])
    one = (*shapes[0][:dim], 1, *shapes[0][dim + 1 :])
    return [cat([Viewed.of(part, one) for part in parts], dim) if dim else stack(parts)]


_OPS: dict[str, Callable[..., list[LazyTensor]]] = {
    **dict.fromkeys(("alias", "clone", "detach", "squeeze", "unsqueeze"), _viewed),
    **dict.fromkeys(("view", "_unsafe_view"), _viewed),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("t", "transpose"), _transposed),
    "cat": lambda shapes, parts, dim=0: [cat(parts, dim % len(shapes[0]))],
    "permute": lambda _shapes, x, order: [Permuted(x, [dim % len(order) for dim in order])],
    "select": _selected,
    "slice": _sliced,
    "stack": _stacked,
    "unbind": lambda shapes, x, dim=0: [
        _selected(shapes, x, dim, i)[0] for i in range(len(shapes))
    ],
}
