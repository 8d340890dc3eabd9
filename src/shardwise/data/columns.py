"""Telling from the names of a row's columns what shape of sample it holds."""

from functools import lru_cache
from typing import NamedTuple

from shardwise.data.options import SIDES, DataOptions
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
_NAMES_IN_PAIRS = _USUAL_NAMES | {
    "prompt": ("instruction", "prompt", "question", "query"),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
}
PAIRS, TOKEN_IDS = "preference pairs", "token ids"

# Columns that change what a row means, so that it must not be trained on as if they were absent.
VERDICTS = ("label", "kto_tag", "train", "training", "loss", "masked")
WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale", "step_loss_mask")
PREFERENCES = (*_NAMES_IN_PAIRS["chosen"], *_NAMES_IN_PAIRS["rejected"])
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_OF_TOKENS = ("input_ids", *MASKS, "attention_mask", "position_ids", "seq_lengths")
_TELLING = {*VERDICTS, *WEIGHTS, *PREFERENCES, *MEDIA, *MASKS, *COMPLETIONS, "tools", "functions"}


class Columns(NamedTuple):
    shape: str
    used: dict[str, str]  # from the part of a sample to its column
    unused: tuple[str, ...] = ()
    telling: tuple[str, ...] = ()  # those of the unused that must still be looked at


def is_needed(name: str, options: DataOptions) -> bool:
    """Whether a column's values may be needed, so that a reader cannot pass it over."""
    if fold(name) in map(fold, options.ignore_column):
        return False
    return options.objective == "own" or fold(name) in _known_names(options)


@lru_cache(maxsize=64)
def _known_names(options: DataOptions) -> set[str]:
    usual = (name for names in _NAMES_IN_PAIRS.values() for name in names)
    named, ignored = options.named_columns.values(), options.ignore_column
    return {*usual, *_TELLING, *_OF_TOKENS, *map(fold, named)} - set(map(fold, ignored))


@lru_cache(maxsize=64)
def find_columns(names: tuple[str, ...], options: DataOptions) -> Columns:
    given = _given_columns(names, options)
    free = _known_names(options).intersection(names) - set(given.values())

    def parts_among(usual_names: dict[str, tuple[str, ...]]) -> dict[str, str]:
        return {
            part: next(name for name in usual if name in free)
            for part, usual in usual_names.items()
            if free.intersection(usual)
        } | given

    in_pair = parts_among(_NAMES_IN_PAIRS)
    names_one_answer = given.keys() & {"text", "completion"} or given.get("messages") in PREFERENCES
    if options.objective == "dpo" or (
        options.objective == "own" and in_pair.keys() & {*SIDES} and not names_one_answer
    ):
        shape, used = PAIRS, _of_pair(in_pair, given, names)
    else:
        shape, used = _of_example(parts_among(_USUAL_NAMES), given, free, names)
    unused = tuple(name for name in names if name not in used.values())
    return Columns(shape, used, unused, tuple(sorted(free & _TELLING - set(used.values()))))


def _of_example(
    found: dict[str, str], given: dict[str, str], free: set[str], names: tuple[str, ...]
) -> tuple[str, dict[str, str]]:
    if given.keys() & {*SIDES}:
        raise BadRow("--chosen-column and --rejected-column name a pair. Add --objective dpo.")
    decisive = (given.keys() - {"system"}) or found.keys()
    tokens = {name: name for name in _OF_TOKENS if name in free}
    has_tokens = "input_ids" in tokens and not given
    parts: tuple[str, ...]
    # Ids with no mask say less than the text or the chat beside them.
    if has_tokens and tokens.keys() & {*MASKS}:
        return TOKEN_IDS, tokens
    if "messages" in decisive:
        shape = "ShareGPT" if found["messages"] == "conversations" else "messages"
        parts = ("messages", *_CHAT_EXTRAS)
    elif "text" not in given and {"prompt", "completion"} <= found.keys():
        shape = "Alpaca" if found["prompt"] == "instruction" else "prompt and completion"
        parts = ("prompt", "input", "completion", "history", *_CHAT_EXTRAS)
    elif "text" in decisive and not decisive & {"prompt", "completion"}:
        # Beside half of a pair, "text" may be the other half, so that is left to the user.
        shape, parts = "text", ("text",)
    elif has_tokens:
        return TOKEN_IDS, tokens
    else:
        raise _no_shape(names)
    return shape, {part: found[part] for part in parts if part in found}


def _of_pair(
    found: dict[str, str], given: dict[str, str], names: tuple[str, ...]
) -> dict[str, str]:
    found = dict(found)
    # ms-swift adds the rejected answer to a row for plain fine-tuning.
    is_added = found.get("rejected") in ("rejected_response", "rejected_messages")
    if "chosen" not in found and is_added and found.keys() & {"completion", "messages"}:
        found["chosen"] = found.pop("completion" if "completion" in found else "messages")
    if not found.keys() >= {*SIDES}:
        raise BadRow(
            f"the columns are {_listed(names)}, which hold no preference pair. Expected 'chosen' "
            "and 'rejected', or 'preferred_output' and 'non_preferred_output'. Name others with "
            "--chosen-column and --rejected-column."
        )
    if "prompt" not in found and "messages" not in found and found.get("input") == "input":
        found["prompt"] = found.pop("input")
    # Beside a prompt, 'messages' repeats the chosen side.
    is_chat = "messages" in given or "prompt" not in found
    context = ("messages",) if is_chat else ("prompt", "input", "history")
    if not (is_chat or "prompt" in given) and "messages" in found:
        found["repeated"] = found["messages"]
    parts = (*context, "repeated", *SIDES, *_CHAT_EXTRAS)
    return {part: found[part] for part in parts if part in found}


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
        "'prompt' and 'completion', 'instruction' and 'output', or 'input_ids'. Name others with "
        "--text-column, --messages-column, or --prompt-column and --completion-column."
        + " For preference pairs, give --objective dpo."
        * bool({*names} & {*PREFERENCES})
    )
