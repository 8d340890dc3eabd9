"""The global tensors of a distributed checkpoint, which Megatron and NeMo share."""

import itertools
from collections.abc import Collection

from shardwise.checkpoint.architecture import Architecture
from shardwise.checkpoint.containers.distributed import Distributed
from shardwise.checkpoint.engine.assemble import Search, some_of
from shardwise.checkpoint.engine.lazy import LazyTensor, stack
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.foreign.mcore_names import LOCAL_DISTRIBUTED, TE, Description
from shardwise.checkpoint.foreign.mcore_ranks import extra_states
from shardwise.checkpoint.model import Tensors

Stacked = dict[str, tuple[LazyTensor, int]]
"""Each tensor with the number of its leading axes that count layers and experts."""


def describe(description: Description, *, by_layer: bool, tied_head: bool = False) -> Stacked:
    """`by_layer` gives each layer keys of its own, as unlike layers need."""
    prefix = description.names.layers
    layers = [_layer(description, layer) for layer in range(description.architecture.layers)]
    if by_layer:
        inner = {f"{prefix}{n}.{k}": v for n, layer in enumerate(layers) for k, v in layer.items()}
    else:
        inner = {
            prefix + name: (stack(layer[name][0] for layer in layers), axes + 1)
            for name, (_, axes) in layers[0].items()
        }
    ends = description.first() | description.last(tied_head)
    return {name: (entry.tensor, 0) for name, entry in ends.items()} | inner


def _layer(description: Description, layer: int) -> Stacked:
    entries = {name: (entry.tensor, 0) for name, entry in description.layer(layer).items()}
    if "mlp.router.weight" in entries:
        experts = [description.expert(layer, n) for n in range(description.architecture.experts)]
        for name in experts[0]:
            entries[f"mlp.experts.experts.{name}"] = stack(e[name].tensor for e in experts), 1
    return entries


def is_mixed(architecture: Architecture) -> bool:
    return 0 < len(architecture.sparse_layers) < architecture.layers


def empty_extra_states(stacked: Stacked, stateful: Collection[str]) -> dict[str, None]:
    """An entry for each layer and expert of each module that has one, or Megatron's load fails."""
    entries: dict[str, None] = {}
    for name, (tensor, axes) in stacked.items():
        sizes = tensor.shape[:axes] or (1,)
        for key, index in itertools.product(
            extra_states([name], stateful), itertools.product(*map(range, sizes))
        ):
            entries[f"{key}/shard_{'.'.join(map(str, index))}_{'.'.join(map(str, sizes))}"] = None
    return entries


def find(architecture: Architecture, stored: Tensors, where: str) -> tuple[Tensors, str | None]:
    """The logical tensors, and the layer spec if the names tell it."""
    spec = "te" if any(TE.sparse_norm in key for key in stored) else None
    names = TE if spec else LOCAL_DISTRIBUTED
    if names.embedding not in stored or len(stored[names.embedding].shape) != 2:
        raise DamagedCheckpoint.because(f"{where} lacks the tensor {names.embedding}")
    search = Search(architecture.shapes(stored[names.embedding].shape[0]))
    by_layer = is_mixed(architecture) or any(key.startswith(f"{names.layers}0.") for key in stored)
    description = Description(architecture, search.sought, names)
    described = describe(description, by_layer=by_layer, tied_head=names.tied_head in stored)
    search.match({name: tensor for name, (tensor, _) in described.items()}, stored, where)
    return search.found(), spec


def left_behind(found: Distributed, spec: str | None) -> tuple[str, ...]:
    lost = [f"training state: {some_of(sorted(found.others))}"] if found.others else []
    if spec == "te" and found.extra_states:
        lost.append("Transformer Engine's _extra_state (FP8 scales), if it held any")
    return tuple(lost)
