"""Megatron and NeMo pad the vocabulary, to a size that depends on the tensor degree."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardwise.checkpoint import tokenizer
from shardwise.checkpoint.model import Model, Options
from shardwise.checkpoint.settings import Settings

MULTIPLE = "make_vocab_size_divisible_by"
_CARRIED = "vocabulary"


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def step_of(settings: Settings, tp: int) -> int:
    return settings.size(MULTIPLE, 128) * tp


def with_vocabulary(model: Model, settings: Settings, stated: int, ask_tokenizer: bool) -> Model:
    """With the number of rows that are tokens, if that can be told. `stated` is 0 if it is not."""
    rows, sections = model.stored_rows, dict(model.settings)
    carried = Settings(sections.pop(_CARRIED, {}), "The carried vocabulary").size("size", 0)
    size = next((size for size in (stated, carried) if 0 < size <= rows), None)
    if size is None and ask_tokenizer:
        size = _if_padded(model, settings, tokenizer.size(model.assets) or 0)
    return replace(model, vocabulary=size or None, settings=sections)


def with_tokens(model: Model, tokens: int) -> Model:
    """For a model whose vocabulary is unknown, and that was given a tokenizer of this size."""
    settings = Settings(model.settings[model.format.removesuffix("-dist")], str(model.path))
    if _if_padded(model, settings, tokens):
        return replace(model, vocabulary=tokens)
    note = (
        f"The tokenizer has {tokens:,} tokens, and padding does not explain the "
        f"{model.stored_rows:,} embedding rows, so all are kept. Check that it is the model's own."
    )
    return replace(model, notes=(*model.notes, note))


def _if_padded(model: Model, settings: Settings, tokens: int) -> int | None:
    """A tokenizer that is smaller than padding explains may have had tokens added to it."""
    spare = model.stored_rows - tokens
    return tokens if 0 <= spare < step_of(settings, model.degrees.tp) else None


def for_target(
    model: Model, settings: Mapping[str, Any], options: Options, *, native: bool
) -> tuple[int, int]:
    """The target's multiple and its rows. `native` says that `settings` are the source's own."""
    stored, tp = model.stored_rows, options.degrees.tp
    if options.vocab_multiple is not None:
        settings, native = {MULTIPLE: options.vocab_multiple}, False
    multiple = step_of(Settings(settings, "The target"), 1)
    if native and stored != rounded_up(model.rows, multiple * model.degrees.tp):
        # The rule does not explain these rows, so someone chose their number and may use them.
        return multiple, rounded_up(stored, multiple * tp) if stored % tp else stored
    return multiple, rounded_up(model.rows, multiple * tp)


def to_carry(model: Model, rows: int) -> dict[str, Mapping[str, Any]]:
    """For a target of `rows` that has no setting for the true size: what would be forgotten."""
    known = model.vocabulary or rows != model.rows
    return (
        {_CARRIED: {"size": model.rows}}
        if known and tokenizer.size(model.assets) != model.rows
        else {}
    )
