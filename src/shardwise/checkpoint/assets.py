"""The small files beside the weights, and the settings that travel from format to format."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from shardwise.checkpoint.engine.assemble import some_of
from shardwise.checkpoint.engine.files import METADATA_LIMIT, Extent
from shardwise.checkpoint.engine.output import Content
from shardwise.checkpoint.model import Assets, Model
from shardwise.checkpoint.settings import Settings, json_bytes, read_json

CARRIED = "shardwise.json"
"""The settings that a model had in other formats, for when it returns to them."""

_TEMPLATES = "additional_chat_templates"
_SETTING_LIMIT = 1 << 20
# Weights in any form, and the files by which a format is recognized. Without its weights, an
# adapter's configuration would make transformers fail.
_NOT_ASSETS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|nemo|gguf|h5|msgpack|onnx|ot|pkl|index\.json)"
    r"|(adapter_)?config\.json|params\.json|checklist\.chk|model_config\.yaml|latest_checkpointed_iteration\.txt"
)


def is_asset(name: str, file: Extent) -> bool:
    hidden = name.rpartition("/")[2].startswith(".")
    return not hidden and file.size <= METADATA_LIMIT and not _NOT_ASSETS.fullmatch(name)


def collect(folder: Path, used: Collection[str]) -> tuple[dict[str, Extent], tuple[str, ...]]:
    """A folder's assets, and a line on what else it has that is not in `used`."""
    assets, others = {}, []
    for path in sorted([*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*")]):
        name = path.relative_to(folder).as_posix()
        if name in used or name in (CARRIED, _TEMPLATES) or path.name.startswith("."):
            continue
        if path.is_file() and is_asset(name, file := Extent.of(path)):
            assets[name] = file
        else:
            others.append(name)
    return assets, (f"other contents of {folder}: {some_of(others)}",) if others else ()


def read_carried(file: Extent | Path | None) -> dict[str, Any]:
    if isinstance(file, Path):
        file = Extent.of(file) if file.exists() else None
    if file is None:
        return {}
    carried = Settings(read_json(file), file.label)
    return {key: dict(carried.section(key).values) for key in carried.values}


def carry(model: Model, own: str, **more: Mapping[str, Any]) -> tuple[Assets, tuple[str, ...]]:
    """The assets for a target whose settings are `own`, and a line on settings that JSON loses."""
    sections, lost = {}, []
    for name, settings in {**model.settings, **more}.items():
        if name != own:
            sections[name] = {key: value for key, value in settings.items() if _is_json(value)}
            lost += [key for key in settings if key not in sections[name]]
    assets = {**model.assets, CARRIED: json_bytes(sections)} if sections else model.assets
    return assets, (f"settings that are Python objects: {some_of(lost)}",) if lost else ()


def _is_json(value: Any) -> bool:
    size = 0
    try:
        # In pieces, since shared references can make a small value spell out to any size.
        for piece in json.JSONEncoder().iterencode(value):
            if (size := size + len(piece)) > _SETTING_LIMIT:
                return False
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def contents(assets: Assets) -> dict[str, Content]:
    return {name: Content.of(data) for name, data in assets.items()}


def read_asset(data: Extent | bytes) -> bytes:
    return data.read() if isinstance(data, Extent) else data
