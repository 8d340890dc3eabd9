"""Telling from the names of a row's columns what shape of sample it holds."""

from functools import lru_cache
from typing import NamedTuple

from shardwise.data.options import DataOptions
from shardwise.data.records import BadRow, brief, fold
from shardwise.errors import did_you_mean

# For each part of a sample, the columns that may hold it. The first that is present counts.
_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt"),
    "completion": ("completion", "output", "response"),
    "text": ("text",),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "variables": ("chat_template_kwargs",),
}
_CHAT_EXTRAS = ("system", "tools", "documents", "variables")
COMPLETIONS = _USUAL_NAMES["completion"]

# Columns that change what a row means, so that it must not be trained on as if they were absent.
VERDICTS = ("label", "kto_tag", "train", "training", "loss", "masked")
WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale", "step_loss_mask")
PREFERENCES = (
    *("chosen", "rejected", "chosen_response", "rejected_response", "rejected_messages"),
    *("preferred_output", "non_preferred_output"),
)
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_TELLING = {*VERDICTS, *WEIGHTS, *PREFERENCES, *MEDIA, *MASKS, *COMPLETIONS, "tools", "functions"}


class Columns(NamedTuple):
    shape: str
    used: dict[str, str]  # from the part of a sample to its column
    unused: tuple[str, ...] = ()
    telling: tuple[str, ...] = ()  # those of the unused that must still be looked at


def known_names(options: DataOptions) -> set[str]:
    """The columns whose values may be needed."""
    usual = (name for names in _USUAL_NAMES.values() for name in names)
    named, ignored = options.named_columns.values(), options.ignore_column
    return {*usual, *_TELLING, *map(fold, named)} - set(map(fold, ignored))


@lru_cache(maxsize=64)
def find_columns(names: tuple[str, ...], options: DataOptions) -> Columns:
    given, known = _given_columns(names, options), known_names(options)
    free = known.intersection(names) - set(given.values())
    found = {
        part: next(name for name in usual if name in free)
        for part, usual in _USUAL_NAMES.items()
        if free.intersection(usual)
    } | given
    decisive = (given.keys() - {"system"}) or found.keys()
    parts: tuple[str, ...]
    if "messages" in decisive:
        shape = "ShareGPT" if found["messages"] == "conversations" else "messages"
        parts = ("messages", *_CHAT_EXTRAS)
    elif "text" not in given and {"prompt", "completion"} <= found.keys():
        shape = "Alpaca" if found["prompt"] == "instruction" else "prompt and completion"
        parts = ("prompt", "input", "completion", "history", *_CHAT_EXTRAS)
    elif "text" in decisive and not decisive & {"prompt", "completion"}:
        # Beside half of a pair, "text" may be the other half, so that is left to the user.
        shape, parts = "text", ("text",)
    else:
        raise _no_shape(names)
    used = {part: found[part] for part in parts if part in found}
    unused = tuple(name for name in names if name not in used.values())
    return Columns(shape, used, unused, tuple(sorted(free & _TELLING - set(used.values()))))


def _given_columns(names: tuple[str, ...], options: DataOptions) -> dict[str, str]:
    given = {}
    for part, name in options.named_columns.items():
        if fold(name) in names:
            given[part] = fold(name)
        elif part not in ("input", "system"):
            raise BadRow(
                f"there is no column {name!r} (--{part}-column) among {_listed(names)}."
                + did_you_mean(fold(name), names[:1000])
            )
    return given


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(brief, names[:12])) + (", ..." if len(names) > 12 else "") or "none"


def _no_shape(names: tuple[str, ...]) -> BadRow:
    return BadRow(
        f"the columns are {_listed(names)}. Expected 'text', 'messages', 'conversations', "
        "'prompt' and 'completion', or 'instruction' and 'output'. Name others with "
        "--text-column, --messages-column, or --prompt-column and --completion-column."
    )
