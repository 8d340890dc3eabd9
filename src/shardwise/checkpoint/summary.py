"""What a checkpoint is, as plain data."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from shardwise.checkpoint.engine.lazy import chunks
from shardwise.checkpoint.engine.output import Progress
from shardwise.checkpoint.hf import folder as hf
from shardwise.checkpoint.hf.classes import CLASSES
from shardwise.checkpoint.model import Model
from shardwise.errors import UsageError


def summarize(model: Model) -> dict[str, Any]:
    """Reads no weights."""
    sizes = Counter[str]()
    for tensor in model.tensors.values():
        sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    unpadded = model.with_rows(model.rows) if model.architecture else hf.by_value(model)
    summary = {
        "path": str(model.path),
        "format": model.format,
        "degrees": asdict(model.degrees),
        "names": model.style.names,
        "expert_layout": model.style.experts,
        "model": None,
        "tensors": len(model.tensors),
        "parameters": sum(tensor.box.numel for tensor in unpadded.tensors.values()),
        "bytes": sum(sizes.values()),
        "bytes_by_dtype": dict(sizes),
        **_export(model),
        "assets": sorted(model.assets),
        "left_behind": list(model.left_behind),
        "notes": list(model.notes),
    }
    if model.architecture:
        fields = {k: v for k, v in vars(model.architecture).items() if k != "spelled"}
        rows = model.stored_rows
        summary["model"] = {**fields, "vocabulary": model.vocabulary, "embedding_rows": rows}
    return summary


def _export(model: Model) -> dict[str, str | None]:
    if model.architecture is None:
        classes = model.settings["hf"].get("architectures")
        return {
            "class": str(classes[0]) if isinstance(classes, list) and classes else None,
            "blocked_by": None,
        }
    try:
        model_type, _ = hf.choose_class(model.without_interleaving())
    except UsageError as error:
        return {"class": None, "blocked_by": str(error)}
    return {"class": CLASSES[model_type].name, "blocked_by": None}


def read_through(model: Model, progress: Progress | None = None) -> None:
    """Read every weight, which checks every checksum and compares all replicas."""
    done, total = 0, sum(tensor.nbytes for tensor in model.tensors.values())
    for tensor in model.tensors.values():
        for chunk in chunks(tensor.box):
            done += tensor.load(chunk).nbytes
            if progress:
                progress(done, total)
