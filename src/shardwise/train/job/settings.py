"""Comparing what a run is asked to do with what its checkpoint was made with."""

from typing import Any

from shardwise.errors import UsageError
from shardwise.options import flag
from shardwise.train.job.run import Run

_FIXED = ("lora", "lora_targets", "lora_tokens", "optimizer", "add_tokens", "quantize")
# These are compared by a hash, which would tell the user nothing.
_HASHED = {
    "model": "--model has other weights or another configuration",
    "data": "--data gives other tokens (the files, the tokenizer or a data option changed, or this "
    "release reads them more exactly: `shardwise data` shows how)",
    "own_objective": "the objective is another function, or its code or values have changed",
    "reference": "the reference is another model",
}
# What a run meant if it was stored before there were these options.
_IMPLIED: dict[str, Any] = {
    "objective": "sft",
    "optimizer": "adamw",
    "add_tokens": [],
    **dict.fromkeys(("own_objective", "reference", "freeze", "quantize")),
}


def check_unchanged(run: Run, state: dict[str, Any]) -> list[str]:
    """Refuses a resume that would alter the result, or returns the changes that were allowed."""
    before, now = _IMPLIED | state["settings"], run.settings()
    changes = [
        _HASHED.get(name) or f"{flag(name)} was {before[name]} and is now {value}"
        for name, value in now.items()
        if name in before and before[name] != value
    ]
    if fixed := [name for name in _FIXED if name in before and before[name] != now.get(name)]:
        raise UsageError(
            f"{run.folder.root} holds a run with {flag(fixed[0])} {before[fixed[0]]}, not "
            f"{now.get(fixed[0])}. What trains cannot change in a run: choose another --out."
        )
    if before["freeze"] != now["freeze"]:
        raise UsageError(
            f"{run.folder.root} holds a run in which other weights train, by --freeze or "
            "--unfreeze. What trains cannot change in a run: choose another --out."
        )
    if changes and not run.options.allow_changes:
        raise UsageError(
            f"{run.folder.root} holds a run that was started otherwise: {'; '.join(changes)}. "
            "Restore that, choose another --out, or pass --allow-changes to go on from its "
            "weights."
        )
    if state["step"] > run.steps:
        raise UsageError(
            f"--steps {run.steps} is before step {state['step']}, which {run.folder.root} has "
            "reached. Raise it, or choose another --out."
        )
    return changes
