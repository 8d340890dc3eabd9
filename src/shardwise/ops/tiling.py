"""The `tiling` argument, as megablox and torch_xla have it."""

from numbers import Integral

from shardwise.errors import UsageError


class Unset(tuple[int, int, int]):
    """A default that reads as another library's, and leaves the tiles to be fitted to the chip."""


def checked_tiling(tiling: object) -> tuple[int, int, int] | None:
    if tiling is None or isinstance(tiling, Unset):
        return None
    sizes = tiling if isinstance(tiling, (tuple, list)) else ()
    if len(sizes) != 3 or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise UsageError(
            f"tiling={tiling!r} must be three positive integers, the tile sizes along m, k and n, "
            "or None for sizes that are fitted to the chip."
        )
    return int(sizes[0]), int(sizes[1]), int(sizes[2])
