"""Fitting a sample's tokens to a row's length, and the key by which a split knows it."""

import hashlib
from collections.abc import Iterator

import numpy as np

from shardwise.data.report import Report
from shardwise.data.samples import Chat, Document, Pair, Tokens


def pieces_of(whole: Document, seq_len: int) -> Iterator[Document]:
    """Of a text that is all trained. Each has a key of its own."""
    size = len(whole.ids)
    starts = list(range(0, size, seq_len))
    # A last piece of one token would have nothing to learn.
    if len(starts) > 1 and starts[-1] == size - 1 and seq_len > 2:
        starts[-1] -= 1
    for start, stop in zip(starts, [*starts[1:], size], strict=False):
        if stop - start > 1:
            whole.trained[start] = False
            key = key_of(f"{whole.key} {start}")
            yield Document(whole.ids[start:stop], whole.trained[start:stop], key, whole.columns)


def cut_to_a_row(wholes: list[Document], report: Report, place: str) -> list[Document]:
    """One sample's documents, of which all are kept or none."""
    size = report.seq_len
    for whole in wholes:
        whole.trained[:1] = False
    kept = [x._replace(ids=x.ids[:size], trained=x.trained[:size]) for x in wholes]
    if lost := sum(max(len(whole.ids) - size, 0) for whole in wholes):
        report.count("cut", place)
        report.cut_tokens += lost
    if not all(each.trained.any() for each in kept):
        report.count("nothing_to_learn", place)
        return []
    if len(kept) == 2 and np.array_equal(kept[0].ids, kept[1].ids):
        report.count("equal_sides", place)
    return kept


def key_of(sample: str | Chat | Pair | Tokens) -> int:
    """It decides what a run holds out, so it must never change."""
    if isinstance(sample, str):
        content = sample.encode()
    elif isinstance(sample, Tokens):
        content = sample.ids.tobytes()
    else:
        chats = sample if isinstance(sample, Pair) else [sample]
        content = ascii([chat.messages for chat in chats]).encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
