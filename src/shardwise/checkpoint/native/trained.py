"""A training checkpoint as a model: its weights, with a LoRA update merged in."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwise.checkpoint import assets
from shardwise.checkpoint.containers import safetensors
from shardwise.checkpoint.engine.assemble import some_of
from shardwise.checkpoint.engine.computed import Bitcast, Checked, Merged
from shardwise.checkpoint.engine.files import Extent, Once, crc32
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.quantized import Decoded, as_stored, quantized
from shardwise.checkpoint.errors import parsing
from shardwise.checkpoint.hf import folder as hf
from shardwise.checkpoint.model import Model, Style, Tensors
from shardwise.checkpoint.native import training
from shardwise.checkpoint.settings import Settings, read_json
from shardwise.errors import UsageError
from shardwise.model.configs import quantization_of
from shardwise.model.quantized import Quantized, part_names
from shardwise.ops.quantized import ENCODINGS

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
    quantized: Mapping[str, Quantized] = field(default_factory=dict)
    """The weights that the run itself encoded. With no `base`, their codes are what is stored."""
    base_crc32: dict[str, int] = field(default_factory=dict, init=False, compare=False, repr=False)


def adapter_entry(adapter: Adapter, read: Reader) -> dict[str, Any]:
    """The manifest's record of an adapter."""
    entry: dict[str, Any] = {"base": None, "scale": adapter.scale, "factors": dict(adapter.factors)}
    entry |= {"transposed": adapter.transposed} if adapter.transposed else {}
    if adapter.quantized:
        entry["quantized"] = {name: _record(its) for name, its in adapter.quantized.items()}
    if adapter.base is None:
        return entry
    base = str(Path(adapter.base).resolve()) if Path(adapter.base).exists() else adapter.base
    if not adapter.base_crc32:
        adapter.base_crc32.update(checksums(read(base)))
    return entry | {"base": base, "base_crc32": adapter.base_crc32}


def checksums(model: Model, rank: int = 0, world_size: int = 1) -> dict[str, int]:
    parameters = _parameters(model)
    names = sorted(parameters)[rank::world_size]
    return {name: _checksum(model, parameters[name]) for name in names}


def _checksum(model: Model, tensor: LazyTensor) -> int:
    """Of a quantized weight's codes and scales, which are far quicker to read than to decode."""
    may_have_codes = quantization_of(model.settings.get("hf", {})) and len(tensor.shape) > 1
    if may_have_codes and (stored := as_stored(tensor) or as_stored(tensor.mT)):
        return crc32(itertools.chain(stored.codes.stream(), stored.scales.stream()))
    return crc32(tensor.stream())


def _parameters(model: Model) -> Tensors:
    return hf.in_memory(hf.exportable(hf.decoded(model)))


def _record(held: Quantized) -> dict[str, Any]:
    encoding = held.encoding
    return {
        "encoding": encoding.name,
        "block": encoding.block,
        "scales": safetensors.DTYPE_NAMES[encoding.scale_dtype],
        "inputs": held.inputs,
        "transposed": held.is_transposed,
    }


def _quantize(records: Mapping[str, Any], tensors: dict[str, LazyTensor]) -> None:
    """Puts in `tensors` the weights that the factors were trained beside."""
    for name, record in records.items():
        dtype, (codes, scales) = safetensors.DTYPES[record["scales"]], part_names(name)
        encoding = replace(ENCODINGS[record["encoding"]], block=record["block"], scale_dtype=dtype)
        if codes in tensors:
            parts = tensors.pop(codes), Bitcast(tensors.pop(scales), dtype)
            weight = Decoded(encoding, *parts, record["inputs"])
        else:
            source = tensors[name].mT if record["transposed"] else tensors[name]
            weight = quantized(name, source, encoding)
        tensors[name] = weight.mT if record["transposed"] else weight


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
        if _checksum(base, parameters[name]) != expected[name]:
            raise changed(name)

    parameters = _parameters(base)
    if unshared := sorted(parameters.keys() ^ expected.keys()):
        raise changed(some_of(unshared))
    return hf.decoded(base), {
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
            _quantize(stored.adapter.get("quantized", {}), tensors)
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
