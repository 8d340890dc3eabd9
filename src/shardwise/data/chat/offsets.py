"""From the characters that carry loss to the tokens that do."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from shardwise.data.samples import Span


def trained_tokens(
    text: str, offsets: list[Span], spans: Sequence[Span], holes: Sequence[Span]
) -> NDArray[np.bool_]:
    trained = np.zeros(len(offsets), dtype=np.bool_)
    for start, end in spans:
        first, last = _overlapping(offsets, start, end)
        # A header's token may swallow the white space after it. It is still the header's.
        if first < last and text[offsets[first][0] : start].strip():
            first += not text[start : offsets[first][1]].strip()
        trained[first:last] = True
    for start, end in holes:
        first, last = _overlapping(offsets, start, end)
        # A token that takes only white space from a hole is not in it.
        if first < last and offsets[first][0] < start:
            first += not text[start : offsets[first][1]].strip()
        if first < last and offsets[last - 1][1] > end:
            last -= not text[offsets[last - 1][0] : end].strip()
        trained[first:last] = False
    return trained


def _overlapping(offsets: list[Span], start: int, end: int) -> Span:
    first = bisect_right(offsets, start, key=itemgetter(1))
    return first, bisect_left(offsets, end, key=itemgetter(0))
