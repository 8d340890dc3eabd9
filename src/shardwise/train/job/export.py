"""What a finished run leaves beside its checkpoints. One process does it, in bounded memory."""

from typing import Any

from shardwise.checkpoint import atomic_folder, convert_checkpoint, open_training
from shardwise.console import say, warn
from shardwise.train.faults import writing
from shardwise.train.job.peft_adapter import write_adapter
from shardwise.train.job.run import Run
from shardwise.train.options import DTYPES

_MOST_ROUNDING = 0.1


def export_record(run: Run) -> dict[str, Any]:
    return {"step": run.steps, "export_dtype": run.options.export_dtype}


def export(run: Run) -> None:
    folder, lora, dtype = run.folder, run.spec.lora, run.options.export_dtype
    assert dtype is not None
    last = folder.checkpoint(run.steps)
    with writing("the model", folder.root):
        folder.mark_finished(None)
        if lora:
            with atomic_folder(folder.adapter, force=True) as draft:
                write_adapter(draft, open_training(last), run.spec, run.source.name)
        report = convert_checkpoint(last, folder.model, to="hf", dtype=DTYPES[dtype], force=True)
        folder.mark_finished(export_record(run))
    if (report.update_rounding or 0.0) > _MOST_ROUNDING:
        warn(
            f"Rounding the merged weights to {dtype} changed LoRA's update by "
            f"{report.update_rounding:.0%} of its size. Use the adapter, or run the same "
            "command with --export-dtype fp32."
        )
    adapter = f", and the adapter in {folder.adapter}" if lora else ""
    say(f"Finished {run.steps} steps. The model is in {folder.model}{adapter}.")
