"""Which rows make up each step's batch."""

from hashlib import blake2b

_ROUNDS = 8


def rows_for_step(num_rows: int, *, seed: int, step: int, batch: int) -> list[int]:
    """The rows of step `step`, counted from 1.

    Steps read on through one shuffled epoch after another, so no row is dropped, and a batch may
    span epochs. Resumed runs rely on this order: it must never change.
    """
    if min(num_rows, step, batch) < 1:
        raise ValueError(f"{num_rows=}, {step=} and {batch=} must all be at least 1")
    return [row_at(place, num_rows, seed) for place in range((step - 1) * batch, step * batch)]


def row_at(place: int, num_rows: int, seed: int | str) -> int:
    """Of the endless sequence of shuffled epochs."""
    epoch, index = divmod(place, num_rows)
    return _permute(index, num_rows, f"{seed} {epoch}")


def _permute(index: int, size: int, key: str) -> int:
    """One element of a permutation of `range(size)`, which needs no table of that size.

    A Feistel network permutes a power of four; repeating it until the value is in range restricts
    it to `size`.
    """
    half = max(3, ((size - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << half)
        for round_ in range(_ROUNDS):
            digest = blake2b(f"{key} {round_} {right}".encode(), digest_size=8).digest()
            left, right = right, (left ^ int.from_bytes(digest)) % (1 << half)
        index = left << half | right
        if index < size:
            return index
