"""Rows of random tokens, for steps that are taken only to be watched."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from shardwise.data import NO_LOSS, Dataset
from shardwise.model.reference import Document

Tokens = tuple[NDArray[np.int64], NDArray[np.int64]]
# Models give the first few ids a meaning, and a shrunken one the last too.
_FIRST_ID = 3


class RandomRows(Dataset):
    """Like real data: documents of unequal length, prompts without loss, and padding.

    A row has two documents, or one if not `packed`. They are the same ones in either case.
    """

    def __init__(self, rows: int, seq_len: int, vocabulary: int, *, packed: bool, seed: int = 0):
        self._rows, self.seq_len, self._vocabulary = rows, seq_len, vocabulary
        self._per_row, self._seed = 1 + packed, seed

    def __len__(self) -> int:
        return self._rows

    def documents(self) -> list[Document]:
        pairs = (pair for row in range(self._rows) for pair in self._documents_of(row))
        return [(torch.from_numpy(ids), torch.from_numpy(labels)) for ids, labels in pairs]

    def _documents_of(self, row: int) -> Iterator[Tokens]:
        half = self.seq_len // 2
        for number in range(row * self._per_row, (row + 1) * self._per_row) if row >= 0 else ():
            random = np.random.default_rng([self._seed, number])
            length = int(random.integers(half // 2 + 1, half + 1))
            # Equal tokens would have equal scores, between which a top-k may choose either way.
            choices = np.arange(_FIRST_ID, max(self._vocabulary - 2, _FIRST_ID + 1))
            ids = random.choice(choices, length, replace=length > len(choices))
            prompt = random.integers(1, length // 2 + 1)
            yield ids, np.where(np.arange(length) < prompt, NO_LOSS, ids)


class FullRows(RandomRows):
    """The most that a row can cost, with loss on every token.

    One document all but fills it, for the most attention. It is still packed, since joining the
    documents' attention outputs keeps a second copy of them for backward.
    """

    def _documents_of(self, row: int) -> Iterator[Tokens]:
        for length in (self.seq_len - 1, 1) if self._per_row > 1 else (self.seq_len,):
            ids = np.zeros(length, np.int64)
            yield ids, ids
