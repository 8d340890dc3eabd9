"""The marks by which data turns loss off or on: for a row, a message, a part or some characters."""

from typing import Any

from shardwise.data import columns
from shardwise.data.options import DataOptions
from shardwise.data.records import BadRow, brief
from shardwise.data.rows.values import as_list, as_number, fold_keys, is_absent
from shardwise.data.samples import Span

# What each key is when there is loss. OpenAI writes weight; axolotl, train and training; ms-swift,
# loss and loss_scale; LLaMA-Factory, loss_weight; slime, step_loss_mask; torchtune, masked.
_WITH_LOSS = {
    **dict.fromkeys(("weight", "loss", "loss_scale", "step_loss_mask", "loss_mask"), 1),
    **dict.fromkeys(("train", "training", "loss_weight"), 1),
    "masked": 0,
}
# Only these can ask for loss on a prompt. The others' formats define them for replies alone.
_FOR_ANY_ROLE = ("train", "training", "loss_weight", "masked")
DETAILS = {
    "content": ("train_detail", "training_detail"),
    "reasoning": ("reasoning_train_detail", "reasoning_training_detail"),
}
_UNCLEAR_LABELS = ("rejected", "bad", "undesirable")
MARK_KEYS = {*_WITH_LOSS, *DETAILS["content"], *DETAILS["reasoning"]}


def mark_of(fields: dict[str, Any], what: str, *, is_reply: bool = True) -> bool | None:
    """Whether a message or a part carries loss. None if it does not say."""
    found = [fields["label"]] if is_reply and isinstance(fields.get("label"), bool) else []
    for key in sorted(fields.keys() & _WITH_LOSS):
        if is_absent(fields[key]) or not (is_reply or key in _FOR_ANY_ROLE):
            continue
        if (number := as_number(fields[key])) not in (0, 1):
            raise BadRow(f"the {key} of {what} is {brief(fields[key])}, but must be 0 or 1.")
        found.append(number == _WITH_LOSS[key])
    return all(found) if found else None


def detailed_spans(message: dict[str, Any], field: str, size: int, what: str) -> list[Span] | None:
    """The characters that axolotl's ranges train, if there are any. A range includes its end."""
    lists = (as_list(message.get(key), f"the {key} of {what}") for key in DETAILS[field])
    if not (ranges := [fold_keys(each, f"each range of {what}") for its in lists for each in its]):
        return None
    trained = [False] * size
    for is_on in (True, False):  # Where ranges overlap, no loss wins.
        for each in ranges:
            start, last = each.get("begin_offset"), each.get("end_offset")
            mark = mark_of(each, f"a range of {what}")
            if type(start) is not int or type(last) is not int or mark is None:
                raise BadRow(
                    f"expected each range of {what} to have 'begin_offset', 'end_offset' and "
                    f"'train', but found {brief(each)}."
                )
            if not 0 <= start <= min(last, size):
                raise BadRow(f"{what} has {size} characters, but a range from {start} to {last}.")
            if mark == is_on:
                trained[start : last + 1] = [mark] * (min(last + 1, size) - start)
    edges = [at for at, now in enumerate([*trained, False]) if now != (at > 0 and trained[at - 1])]
    return list(zip(edges[::2], edges[1::2], strict=True))


def is_example(row: dict[str, Any], found: columns.Columns, options: DataOptions) -> bool:
    """False if the row says that it is not to be followed. Refuses what it cannot obey."""
    is_chat, is_named_text = found.shape not in ("text", columns.TOKEN_IDS), options.text_column
    # Whoever names one side of a pair as a column has chosen it.
    has_chosen = is_named_text or any(name in columns.PREFERENCES for name in found.used.values())
    for name in found.telling:
        value = row[name]
        if is_absent(value) or value in ([], {}, "[]"):
            continue
        if options.objective == "own" and name in (*columns.VERDICTS, *columns.WEIGHTS):
            continue  # The objective gets it, and decides what it means.
        number = as_number(value)
        if name == "label" and (not is_chat or _is_the_answer(value, row, found)):
            continue  # It is the row's class.
        if name in columns.VERDICTS:
            if number is (name == "masked"):
                return False
            is_unclear = number in (0, -1) or str(value).lower() in _UNCLEAR_LABELS
            if is_unclear and name not in ("loss", "masked"):
                raise _refusal(name, f"is {brief(value)}, which may be a class or a bad example")
        elif name in columns.WEIGHTS and (number == 0 or (is_chat and number not in (None, 1))):
            if number == 0:
                return False
            raise _refusal(name, f"is {brief(value)}, but a row's weight must be 0 or 1")
        elif name in columns.PREFERENCES and not has_chosen and not _is_chosen(row, found):
            raise _refusal(name, "makes this a preference pair, which --objective dpo takes")
        elif name in columns.MEDIA and not is_named_text:
            raise _refusal(name, "holds media, but only text can be trained on")
        elif name in columns.MASKS:
            raise _refusal(name, "may say which tokens carry loss, which cannot be obeyed")
    return True


def _is_the_answer(label: Any, row: dict[str, Any], found: columns.Columns) -> bool:
    answer = row.get(found.used.get("completion", ""))
    return isinstance(answer, str | int) and str(answer).strip().lower() == str(label).lower()


def _is_chosen(row: dict[str, Any], found: columns.Columns) -> bool:
    """Some sets repeat the chosen side in the usual column, for plain fine-tuning."""
    name = found.used.get("messages") or found.used.get("completion")
    return name is not None and row.get("chosen") == row[name]


def _refusal(name: str, reason: str) -> BadRow:
    return BadRow(
        f"the column {name!r} {reason}. To train as if it were absent, give --ignore-column {name}."
    )
