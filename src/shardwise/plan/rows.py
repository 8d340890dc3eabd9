"""Rows of random tokens, for steps that are taken only to be watched."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardwise.data import NO_LOSS, Dataset


class RandomRows(Dataset):
    """A full row is the most that a row can cost, with loss on every token.

    One document all but fills it, for the most attention. It is still packed, since joining the
    documents' attention outputs keeps a second copy of them for backward.

    A ragged one is like real data: two documents, prompts without loss, and padding.
    """

    def __init__(self, rows: int, seq_len: int, vocabulary: int, *, ragged: bool, seed: int = 0):
        self._rows, self.seq_len, self._vocabulary = rows, seq_len, vocabulary
        self._ragged, self._seed = ragged, seed

    def __len__(self) -> int:
        return self._rows

    def _documents_of(self, row: int) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        if row < 0:
            return
        random, half = np.random.default_rng([self._seed, row]), self.seq_len // 2
        full = self.seq_len - 1, 1
        lengths = random.integers(half // 2 + 1, half + 1, 2) if self._ragged else full
        for length in lengths:
            ids = random.integers(self._vocabulary, size=length)
            prompt = random.integers(1, length // 2 + 1) if self._ragged else 0
            yield ids, np.where(np.arange(length) < prompt, NO_LOSS, ids)
