"""Making a sample of a row."""

import json
from typing import Any

from shardwise.data.columns import PAIRS, TOKEN_IDS, Columns, find_columns, is_needed
from shardwise.data.options import DataOptions
from shardwise.data.records import BadRow, fold
from shardwise.data.rows.chats import check_nothing_is_beside, read_chat, spells_messages, text_of
from shardwise.data.rows.marks import is_example
from shardwise.data.rows.pairs import read_pair
from shardwise.data.rows.tokens import read_tokens
from shardwise.data.rows.values import fold_keys
from shardwise.data.samples import Sample, Text


def read_sample(value: Any, options: DataOptions) -> tuple[Sample | None, Columns]:
    """The sample is None if the row is marked as no example to follow."""
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Text):
        if options.objective == "dpo":
            raise BadRow("plain text holds no preference pair, which --objective dpo needs.")
        return value, Columns("text", {})
    row = fold_keys({"messages": value} if isinstance(value, list) else value, "the row")
    present = tuple(name for name, cell in row.items() if cell is not None)
    try:
        columns = find_columns(present, options)
    except BadRow:
        # If it is a null that spoils the row, say that, not that the column is missing.
        columns = find_columns(tuple(row), options)
    if not is_example(row, columns, options):
        return None, columns
    cells = {part: row[name] for part, name in columns.used.items()}
    if columns.shape == TOKEN_IDS:
        return read_tokens(cells), columns
    if columns.shape == PAIRS:
        pair = read_pair(cells, columns)
        if pair.chosen.is_bare and (name := find_columns(tuple(row), options).used.get("prompt")):
            raise BadRow(f"{name!r} is null, so the pair has no prompt.")
        return pair, columns
    if "text" not in cells:
        chat = read_chat(cells, columns)
        check_nothing_is_beside(chat, row, columns)
        return chat, columns
    if not options.text_column and spells_messages(cells["text"]):
        raise BadRow(
            "'text' spells out a chat. Give --messages-column text to read it as one, or "
            "--text-column text to train on it as it stands."
        )
    return Text(text_of(cells, columns, "text")), columns


def other_fields(value: Any, columns: Columns, options: DataOptions) -> bytes:
    """As JSON, under their own spellings: what an objective of one's own gets of a row."""
    if options.objective != "own":
        return b""
    cells, used = value.items() if isinstance(value, dict) else (), set(columns.used.values())
    others = {str(name): cell for name, cell in cells if fold(str(name)) not in used}
    kept = {name: cell for name, cell in others.items() if is_needed(name, options)}
    try:
        return json.dumps(kept, default=str).encode()
    except (TypeError, RecursionError) as error:
        raise BadRow(f"its other columns cannot be kept for the objective: {error}.") from None
