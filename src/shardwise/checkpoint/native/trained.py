"""A training checkpoint as a model: its weights, with a LoRA update merged in."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwise.checkpoint import assets
from shardwise.checkpoint.engine.assemble import some_of
from shardwise.checkpoint.engine.computed import Checked, Merged
from shardwise.checkpoint.engine.files import Extent, Once, crc32
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.errors import parsing
from shardwise.checkpoint.hf import folder as hf
from shardwise.checkpoint.model import Model, Style, Tensors
from shardwise.checkpoint.native import training
from shardwise.checkpoint.settings import Settings, read_json
from shardwise.errors import UsageError

Reader = Callable[[str | os.PathLike[str]], Model]


@dataclass(frozen=True)
class Adapter:
    """The model is `base + scale * B @ A`, for each weight in `factors`, which names (A, B).

    `base` is the frozen model's path or Hub name, or None if its weights are stored too. If
    `base_crc32` has not been filled, the first save reads the whole base to fill it.
    """

    base: str | None
    scale: float
    factors: Mapping[str, tuple[str, str]]
    transposed: tuple[str, ...] = ()
    """The weights that are [in, out], whose update is the transpose."""
    base_crc32: dict[str, int] = field(default_factory=dict, init=False, compare=False, repr=False)


def adapter_entry(adapter: Adapter, read: Reader) -> dict[str, Any]:
    """The manifest's record of an adapter."""
    entry: dict[str, Any] = {"base": None, "scale": adapter.scale, "factors": dict(adapter.factors)}
    entry |= {"transposed": adapter.transposed} if adapter.transposed else {}
    if adapter.base is None:
        return entry
    base = str(Path(adapter.base).resolve()) if Path(adapter.base).exists() else adapter.base
    if not adapter.base_crc32:
        adapter.base_crc32.update(checksums(read(base)))
    return entry | {"base": base, "base_crc32": adapter.base_crc32}


def checksums(model: Model, rank: int = 0, world_size: int = 1) -> dict[str, int]:
    parameters = _parameters(model)
    return {name: crc32(parameters[name].stream()) for name in sorted(parameters)[rank::world_size]}


def _parameters(model: Model) -> Tensors:
    return hf.in_memory(hf.exportable(model))


def checked_base(
    adapter: Mapping[str, Any], folder: Path, read: Reader, moved_to: str | os.PathLike[str] | None
) -> tuple[Model, dict[str, Checked]]:
    """The frozen model and its parameters, each compared with the run's when it is first read."""
    place, expected = moved_to or adapter["base"], adapter["base_crc32"]
    fix = "Give the model that the run started from with --base."
    try:
        base = read(place)
    except UsageError as error:
        raise UsageError(f"{folder} holds a LoRA update of {place}. {error} {fix}") from error

    def changed(name: str) -> UsageError:
        return UsageError(f"{name} in {place} is not what {folder} was trained on. {fix}")

    def check(name: str) -> None:
        if crc32(parameters[name].stream()) != expected[name]:
            raise changed(name)

    parameters = _parameters(base)
    if unshared := sorted(parameters.keys() ^ expected.keys()):
        raise changed(some_of(unshared))
    return base, {
        name: Checked(tensor, Once(functools.partial(check, name)))
        for name, tensor in parameters.items()
    }


def read(
    folder: Path, read_base: Reader, base: str | os.PathLike[str] | None, merges: bool
) -> Model:
    stored = training.StoredTraining(folder, training.read_manifest(folder))
    stored.verify_all_but_tensors()
    states = sorted({name.rpartition("/")[0] for name in stored.shapes if "/" in name})
    tensors = {name: stored.tensor(name, checked=True) for name in stored.shapes if "/" not in name}
    frozen, merged = None, {}
    if stored.adapter:
        with parsing(str(folder / training.MANIFEST), "manifest"):
            if stored.adapter["base"] is not None:
                frozen, parameters = checked_base(stored.adapter, folder, read_base, base)
                tensors = {**parameters, **tensors}
            merged = _merge(stored.adapter, tensors)
    merged = merged if merges else {}
    model = _with_assets(folder, {**tensors, **merged}, frozen)
    lost = (f"training state: {some_of(states)}",) if states else ()
    return replace(
        model,
        format="training",
        path=folder,
        left_behind=(*lost, *model.left_behind),
        merged=tuple(merged.values()),
        depends_on=(frozen.path, *frozen.depends_on) if frozen else (),
    )


def _merge(adapter: Mapping[str, Any], tensors: dict[str, LazyTensor]) -> dict[str, Merged]:
    """Takes the factors out of `tensors`."""
    merged = {}
    for name, factor_names in adapter["factors"].items():
        weight, (a, b) = tensors[name], map(tensors.pop, factor_names)
        if name in adapter.get("transposed", ()):
            a, b = b.mT, a.mT
        *experts, rows, columns = weight.shape
        rank = a.shape[-2]
        if (a.shape, b.shape) != ((*experts, rank, columns), (*experts, rows, rank)):
            raise ValueError(f"the factors {a.shape} and {b.shape} do not fit {name}")
        merged[name] = Merged(weight, a, b, float(adapter["scale"]))
    return merged


def _with_assets(folder: Path, tensors: Tensors, frozen: Model | None) -> Model:
    place = folder / training.ASSETS
    if not (place / hf.CONFIG).exists():
        if frozen is None:
            return hf.model_from(folder, {}, tensors)
        frozen = hf.exportable(frozen)
        model = hf.from_memory(folder, frozen.settings["hf"], tensors, hf.own_style(frozen))
        return replace(model, assets=frozen.assets)
    found, others = assets.collect(place, {hf.CONFIG})
    carried = assets.read_carried(place / assets.CARRIED)
    remembered = Settings(carried.pop(hf.STYLE, {}), assets.CARRIED)
    style = Style(
        experts=remembered.get("experts"),
        stores_tied_head=remembered.flag("stores_tied_head"),
        stored_names=tuple(remembered.get("stored_names", ())),
    )
    model = hf.from_memory(place, read_json(Extent.of(place / hf.CONFIG)), tensors, style)
    return replace(model, settings={**carried, **model.settings}, assets=found, left_behind=others)
