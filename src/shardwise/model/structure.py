"""The parts of a model, as far as its modules show them without running."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardwise import compat
from shardwise.model import facts
from shardwise.model.configs import setting, text_config
from shardwise.model.experts import is_experts, width_placements

_POSITION = re.compile(
    r"idx|index|layer_(id|num)|block_id|res_block|source_layer|seed|depth|n(um)?_.*(layers?|blocks)$"
)
_INDEX = re.compile(r"\b\d+\b")


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    kv_heads: int
    experts: int = 0
    """Of the modules in transformers' experts registry."""
    top_k: int = 0
    splits_expert_width: bool = True


@dataclass(frozen=True)
class Structure:
    """Modules, by their paths from the root."""

    layers: tuple[str, ...]
    kinds: tuple[str, ...]
    """For each layer, a name that it shares with those of the same modules, whatever the sizes."""
    embedding: str
    head: str | None
    experts: tuple[str, ...]
    towers: tuple[str, ...]
    """A wrapper's vision and audio models."""
    sizes: Sizes

    @staticmethod
    def of(model: Any) -> "Structure":
        paths = {module: path for path, module in model.named_modules()}
        layers, towers = find_layers(model), _towers(model)
        experts = [m for m, path in paths.items() if is_experts(m) and not within(path, towers)]
        embedding, config = model.get_input_embeddings(), model.config
        heads = setting(config, facts.HEADS) or 1
        sizes = Sizes(
            layers=len(layers),
            hidden=setting(config, facts.HIDDEN_SIZE),
            vocabulary=setting(config, ["vocab_size"]) or len(embedding.weight),
            heads=heads,
            kv_heads=setting(config, facts.KV_HEADS) or heads,
            experts=max((len(module.down_proj) for module in experts), default=0),
            top_k=setting(config, facts.TOP_K) if experts else 0,
            splits_expert_width=all(map(width_placements, experts)),
        )
        return Structure(
            layers=tuple(layers),
            kinds=tuple(layer_kinds(model, layers, with_sizes=False)),
            embedding=paths[embedding],
            head=paths.get(model.get_output_embeddings()),
            experts=tuple(paths[module] for module in experts),
            towers=tuple(towers),
            sizes=sizes,
        )

    def layer_of(self, name: str) -> int | None:
        """The layer that a module or a tensor lies in."""
        prefixes = (name[: match.end()] for match in re.finditer(r"\.\d+\b", name))
        return next((self._numbers[each] for each in prefixes if each in self._numbers), None)

    def in_layer(self, name: str) -> str:
        index = self.layer_of(name)
        return name if index is None else name[len(self.layers[index]) + 1 :]

    def key(self, name: str) -> str:
        """A name that is the same in every layer of a kind, and so in a shrunken model too."""
        index = self.layer_of(name)
        return (
            name if index is None else f"{self.kinds[index]}.{_INDEX.sub('#', self.in_layer(name))}"
        )

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {path: index for index, path in enumerate(self.layers)}


def within(name: str, paths: Iterable[str]) -> bool:
    return any(name == path or name.startswith(f"{path}.") for path in paths)


def find_layers(model: nn.Module) -> list[str]:
    """The members of the outermost module lists, outside the towers."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    members = dict(_members(model, "", _towers(model)))
    marked = [path for path, m in members.items() if isinstance(m, GradientCheckpointingLayer)]
    stacks = {path.rpartition(".")[0] for path in marked}
    return [
        path
        for path, module in members.items()
        if (within(path, stacks) if stacks else any(module.children()))
    ]


def _members(module: nn.Module, path: str, skipped: list[str]) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        inner = f"{path}.{name}".lstrip(".")
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield inner, child
        elif inner not in skipped:
            yield from _members(child, inner, skipped)


def _towers(model: nn.Module) -> list[str]:
    config: Any = getattr(model, "config", None)
    keys = filter(facts.TOWER.search, getattr(config, "sub_configs", ()))
    kinds = {type(getattr(config, key)) for key in keys} - {type(None)}
    towers: list[str] = []
    for path, module in model.named_modules() if kinds else ():
        if type(vars(module).get("config")) in kinds and not within(path, towers):
            towers.append(path)
    return towers


def layer_kinds(model: Any, layers: list[str], *, with_sizes: bool) -> list[str]:
    """Equal for layers that are built alike, and with `with_sizes` that also cost the same."""
    types = getattr(text_config(model.config), "layer_types", None) or ()
    tied, kinds = aliases(model), []
    for index, path in enumerate(layers):
        traits = {repr([path.rpartition(".")[0], len(types) == len(layers) and types[index]])}
        traits.add(repr(any(within(name, [path]) for name in tied)))
        for name, module in model.get_submodule(path).named_modules():
            own: list[Any] = [
                (n, with_sizes and p.shape) for n, p in module.named_parameters(recurse=False)
            ]
            own += _attributes(module, with_sizes)
            # A list inside a layer may be shorter in a shrunken model.
            traits.add(repr([_INDEX.sub("#", name), type(module).__name__, own]))
        kinds.append(hashlib.sha256(repr(sorted(traits)).encode()).hexdigest()[:8])
    return kinds


def _attributes(module: nn.Module, with_sizes: bool) -> Iterator[tuple[str, Any]]:
    for key, value in vars(module).items():
        if key.startswith("_") or _POSITION.search(key):
            continue
        if isinstance(value, bool | str) or (with_sizes and isinstance(value, int | None)):
            yield key, value


def kept_in_fp32(model: Any) -> set[str]:
    """The parameters and buffers that transformers loads in fp32 when the rest is bf16."""
    patterns = [re.compile(each.replace("*", ".*")) for each in compat.fp32_patterns(model)]
    return {name for name in model.state_dict() if any(p.search(name) for p in patterns)}


def aliases(model: nn.Module) -> dict[str, str]:
    """From each further name of a tied parameter to its first."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in named if name != first[parameter]}
