"""What a finished run leaves beside its checkpoints. It is written in bounded memory."""

import importlib.util
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint import open_model
from shardwise.checkpoint.hf.folder import CONFIG, recognizes
from shardwise.console import say, warn
from shardwise.data import load_tokenizer
from shardwise.errors import UsageError
from shardwise.model.configs import quietly
from shardwise.train.faults import writing
from shardwise.train.job.export.own_files import WEIGHTS, OwnFiles
from shardwise.train.job.export.peft_adapter import ADAPTER_FILES, write_adapter
from shardwise.train.job.export.picture import draw
from shardwise.train.job.export.weights import write_weights
from shardwise.train.job.folder import RunFolder
from shardwise.train.job.inputs.assets import (
    GENERATION,
    is_of_tokenizer,
    pin_tokenizer,
    write_files,
)
from shardwise.train.job.metrics import read_metrics
from shardwise.train.job.processes.long_work import Share
from shardwise.train.job.run import Run
from shardwise.train.options import DTYPES

_MOST_ROUNDING = 0.1


def adopt_earlier_results(folder: RunFolder) -> None:
    """A folder of format 1 may have no record of what its run wrote, but shows it."""
    if (own := OwnFiles(folder.root)).is_recorded:
        return
    exported = [
        path
        for path in (*folder.model.glob("*"), *folder.adapter.glob("*"))
        if WEIGHTS.fullmatch(path.name) or _is_own_config(path, folder)
    ]
    with writing("its record", folder.root):
        own.adopt(exported * folder.finished.exists() + [folder.picture] * folder.metrics.exists())


def _is_own_config(path: Path, folder: RunFolder) -> bool:
    """An export changes only the dtype of its checkpoint's configuration."""
    if path != folder.model / CONFIG or not (steps := folder.saved_steps()):
        return False
    files = (path, folder.checkpoint(steps[0]) / "assets" / CONFIG)
    ours, saved = (
        re.sub(rb'dtype": "\w+', b"", x.read_bytes()) if x.exists() else None for x in files
    )
    return ours == saved


def is_exported(run: Run, step: int) -> bool:
    """Whether the export is there and whole. Small files may have been edited on purpose."""
    folder, own = run.folder, OwnFiles(run.folder.root)
    parts = [*[folder.model] * run.options.merges, folder.adapter, folder.base]
    files = [path for part in parts for path in own.under(part)]
    needed = [folder.adapter / name for name in ADAPTER_FILES] if run.spec.lora else []
    if not folder.has_finished(_record(run, step)) or not all(map(Path.exists, [*files, *needed])):
        return False
    changed = [path for path in files if not own.is_unchanged(path)]
    if any(WEIGHTS.fullmatch(path.name) or not path.read_bytes().strip(b"\0") for path in changed):
        return False
    # The adapter names its base by a path, which no longer holds if the folder has moved.
    if needs_own_base(run) and json.dumps(str(folder.base)) not in needed[1].read_text():
        return False
    try:
        if run.options.merges:
            open_model(folder.model)
    except UsageError:
        return False
    for path in changed:
        warn(f"{path} has changed since it was exported. Delete it to have it written again.")
    return True


def draw_picture(folder: RunFolder) -> None:
    if not importlib.util.find_spec("matplotlib"):
        warn("matplotlib is not installed, so the run draws no picture.")
    elif records := read_metrics(folder.metrics):
        try:
            with OwnFiles(folder.root).replacing(folder.picture) as staged:
                draw(records, staged)
        except OSError as error:
            warn(f"Could not draw {folder.picture}: {error.strerror or error}.")


def export(run: Run, step: int, steps_done: int, share: Share) -> None:
    folder, dtype, own = run.folder, run.options.export_dtype, OwnFiles(run.folder.root)
    assert dtype is not None
    checkpoint, places = folder.checkpoint(step), []
    with writing("the model", folder.root):
        folder.mark_finished(None)
        if run.options.merges:
            rounding = _export_weights(own, checkpoint, folder.model, DTYPES[dtype], share)
            _warn_of_rounding(rounding, dtype)
            places.append(f"model is in {folder.model}")
        elif folder.model.exists():
            warn(f"{folder.model} is of an earlier export, and without --merge stays as it is.")
        if run.spec.lora:
            _export_adapter(run, own, checkpoint, share)
            places.append(f"adapter {'in' if places else 'is in'} {folder.adapter}")
        folder.mark_finished(_record(run, step))
    say(f"Finished {steps_done} steps. The {', and the '.join(places)}.")
    if run.spec.lora and not needs_own_base(run) and _has_new_stops(run):
        say(
            "PEFT takes the base model's stop tokens, which lack the one that was trained. Pass "
            f"generation_config=GenerationConfig.from_pretrained({str(folder.adapter)!r})."
        )


def _has_new_stops(run: Run) -> bool:
    assert run.source.weights
    before = run.source.weights / GENERATION
    return run.source.assets.get(GENERATION) != (before.read_bytes() if before.exists() else None)


def needs_own_base(run: Run) -> bool:
    """PEFT opens a base model only through transformers."""
    weights = run.source.weights
    return run.spec.lora is not None and not (weights and recognizes(weights))


def _export_weights(
    own: OwnFiles, checkpoint: Path, target: Path, dtype: torch.dtype | None, share: Share
) -> float:
    checksums: dict[str, int] = {}
    with own.replacing(target, checksums) as staged:
        written = write_weights(checkpoint, staged, dtype, share)
        checksums |= written.checksums
    return written.rounding


def _export_adapter(run: Run, own: OwnFiles, last: Path, share: Share) -> None:
    folder = run.folder
    if needs_own_base(run):
        _export_weights(own, last, folder.base, None, share)
    base_name = str(folder.base) if needs_own_base(run) else run.source.name
    with own.replacing(folder.adapter) as staged:
        staged.mkdir()
        write_adapter(staged, last, run.spec, base_name, run.source.changes)
        files = run.source.assets.items()
        write_files(staged, {k: v for k, v in files if is_of_tokenizer(k) or k == GENERATION})
        with tempfile.TemporaryDirectory(dir=staged.parent) as beside_config, quietly():
            write_files(Path(beside_config), run.source.assets)
            tokenizer = load_tokenizer(beside_config)
        pin_tokenizer(staged, tokenizer, run.spec.sizes.vocabulary)


def _record(run: Run, step: int) -> dict[str, Any]:
    record = {"step": step, "export_dtype": run.options.export_dtype}
    return record if run.options.merges else record | {"merged": False}


def _warn_of_rounding(rounding: float, dtype: str) -> None:
    if rounding > _MOST_ROUNDING:
        warn(
            f"Rounding the merged weights to {dtype} changed LoRA's update by "
            f"{rounding:.0%} of its size. Use the adapter, or run the same "
            "command with --export-dtype fp32."
        )
