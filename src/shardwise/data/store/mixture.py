"""Several datasets read in fixed proportions."""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from shardwise.data.samples import Document
from shardwise.data.store.dataset import Dataset
from shardwise.data.store.order import row_at


class Mixture(Dataset):
    """The parts' rows, numbered end to end. Each part goes through epochs of its own."""

    def __init__(self, parts: Sequence[Dataset], weights: Sequence[Fraction]) -> None:
        self._parts, self.shares = parts, [weight / sum(weights) for weight in weights]
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))
        self.seq_len, self.pairs, self.packs = parts[0].seq_len, parts[0].pairs, parts[0].packs
        self.max_token_id = max(part.max_token_id for part in parts)
        known_by = [*(part.fingerprint for part in parts), *map(str, self.shares)]
        self.fingerprint = hashlib.sha256(json.dumps(known_by).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self._parts, self.shares)

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def parts(self) -> Sequence[Dataset]:
        return self._parts

    def rows_for_step(self, *, seed: int, step: int, batch: int) -> list[int]:
        """Resumed runs rely on this order: it must never change."""
        places = map(self._place_in_part, range((step - 1) * batch, step * batch))
        return [
            self._starts[part] + row_at(place, len(self._parts[part]), f"{seed} {part}")
            for part, place in places
        ]

    def samples(self, row: int) -> list[list[Document]]:
        part, own_row = self._locate(row)
        return part.samples(own_row)

    def _documents_of(self, row: int) -> Iterator[Any]:
        part, own_row = self._locate(row)
        return part._documents_of(own_row)

    def _locate(self, row: int) -> tuple[Dataset, int]:
        index = max(bisect.bisect_right(self._starts, row) - 1, 0)
        return self._parts[index], row - self._starts[index]

    def _place_in_part(self, place: int) -> tuple[int, int]:
        """Each part takes its share of the places, evenly spaced, and passes on the rest."""
        left = Fraction(1)
        for part, share in enumerate(self.shares):
            before, after = ((2 * n * share / left + 1) // 2 for n in (place, place + 1))
            if after > before:
                return part, before
            place, left = place - before, left - share
        raise AssertionError("the last part takes every place")
