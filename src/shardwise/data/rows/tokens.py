"""Rows that are tokenized already: `input_ids`, with `labels` or a mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.data.columns import MASKS
from shardwise.data.records import BadRow, brief
from shardwise.data.rows.values import as_list
from shardwise.data.samples import NO_LOSS, Tokens

_MOST_ID = np.iinfo(np.int32).max


def read_tokens(cells: dict[str, Any]) -> Tokens:
    """The ids are taken as they are, without the padding that `attention_mask` marks."""
    ids = _integers(cells, "input_ids")
    lists = {name: _integers(cells, name) for name in cells}
    if len(lists.pop("seq_lengths", ())) > 1:
        raise _packed("seq_lengths")
    for name, values in lists.items():
        if len(values) != len(ids):
            raise BadRow(f"{name!r} has {len(values):,} values, but 'input_ids' has {len(ids):,}.")
    real, trained = _mask(lists, "attention_mask"), np.ones(len(ids), np.bool_)
    for name in MASKS:
        trained &= lists[name] != NO_LOSS if name == "labels" in lists else _mask(lists, name)
    if len(ids[real]) and not 0 <= ids[real].min() <= ids[real].max() <= _MOST_ID:
        raise BadRow(f"'input_ids' holds {ids[real & ((ids < 0) | (ids > _MOST_ID))][0]}, no id.")
    if len(differing := np.flatnonzero(real & trained & (lists.get("labels", ids) != ids))):
        raise BadRow(
            f"'labels' differs from 'input_ids' at index {differing[0]}. Each label is its own "
            f"token's id or {NO_LOSS}: give them unshifted, as transformers takes them."
        )
    if "position_ids" in lists and (np.diff(lists["position_ids"][real]) != 1).any():
        raise _packed("position_ids")
    return Tokens(ids[real].astype(np.int32), trained[real])


def _integers(cells: dict[str, Any], name: str) -> NDArray[np.int64]:
    values = as_list(cells[name], repr(name))
    if cells[name] is None or not {*map(type, values)} <= {int, bool}:
        # pandas and spreadsheets write 5 as 5.0.
        is_whole = all(isinstance(x, int | float) and x % 1 == 0 for x in values)
        if cells[name] is None or not is_whole:
            raise BadRow(f"expected {name!r} to be a list of integers, not {brief(cells[name])}.")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise BadRow(f"{name!r} holds a number that is too large.") from None


def _mask(lists: dict[str, NDArray[np.int64]], name: str) -> NDArray[np.bool_]:
    values = lists.get(name, np.ones_like(lists["input_ids"]))
    if len(others := values[(values < 0) | (values > 1)]):
        raise BadRow(f"{name!r} holds {others[0]}, but a mask is made of 0 and 1.")
    return values == 1


def _packed(name: str) -> BadRow:
    return BadRow(
        f"{name!r} shows that the row packs several documents, which would see each other. Give "
        "each a row of its own: they are packed here."
    )
