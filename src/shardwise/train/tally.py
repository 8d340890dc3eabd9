"""Means whose terms arrive from several ranks and batches."""

import collections
from collections.abc import Mapping
from typing import Self


class Tally:
    def __init__(self) -> None:
        self.sums = collections.defaultdict[str, tuple[float, int]](lambda: (0.0, 0))
        """Of each name, with the count that its mean is over."""

    def add(self, *parts: Mapping[str, tuple[float, int]]) -> Self:
        for part in parts:
            for name, (total, count) in part.items():
                self.sums[name] = self.sums[name][0] + total, self.sums[name][1] + count
        return self

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items()}
