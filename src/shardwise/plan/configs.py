"""A model's configuration with none of its weights, and copies of it with fewer layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint import open_model, sources
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.settings import read_json
from shardwise.errors import UsageError
from shardwise.train.job.source import make_config
from shardwise.train.spec import TrainSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_CONFIG = "config.json"


def load_config(model: str | None) -> "PreTrainedConfig":
    """Of a hub name, only config.json is fetched."""
    if not model:
        raise UsageError("--model is missing. Give a hub name, a checkpoint or a config.json.")
    path = sources.locate(model, only=[_CONFIG])
    file = path / _CONFIG if path.is_dir() else path
    if file.is_file() and file.suffix.lower() == ".json":
        return make_config(read_json(Extent.of(file)), model)
    return make_config(open_model(path).config, model)


def layer_kinds(spec: TrainSpec) -> list[tuple[bool, str | None]]:
    """For each layer, all that can set it apart: whether it has experts, and how it attends."""
    types = getattr(spec.config, "layer_types", None) or [None] * spec.sizes.layers
    return [(index in spec.routed_layers, kind) for index, kind in enumerate(types)]


def with_layers(spec: TrainSpec, layers: Sequence[int]) -> dict[str, Any]:
    """The values of a configuration whose layers are like the given ones of the model."""
    values: dict[str, Any] = spec.config.to_dict() | {"num_hidden_layers": len(layers)}
    if values.get("layer_types"):
        values["layer_types"] = [values["layer_types"][index] for index in layers]
    if "mlp_only_layers" in values:
        dense = [at for at, index in enumerate(layers) if index not in spec.routed_layers]
        values |= {"mlp_only_layers": dense, "decoder_sparse_step": 1}
    return values
