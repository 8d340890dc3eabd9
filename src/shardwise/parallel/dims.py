"""The parallel degrees of a run, and its meshes by role. Arithmetic alone: no process is needed."""

from collections.abc import Callable
from dataclasses import dataclass

from shardwise.layout import Mesh, even_share

PADDING_ROW = -1


@dataclass(frozen=True)
class ParallelDims:
    dp: int
    tp: int
    ep: int
    etp: int
    stages: tuple[range, ...]
    micro_batch: int
    micro_batches: int
    """How many each data-parallel rank runs in a step."""

    @property
    def pp(self) -> int:
        return len(self.stages)

    @property
    def mesh(self) -> Mesh:
        return self.mesh_on(None)

    def mesh_on(self, device_type: str | None) -> Mesh:
        return Mesh(device=device_type, pp=self.pp, dp=self.dp, tp=self.tp)

    def index(self, rank: int, axis: str) -> int:
        """A rank's place among those that split the layers (pp), batch (dp) or weights (tp)."""
        return self.mesh.coordinate(rank)[self.mesh.axis(axis)]

    def split_rows(
        self, rows: list[int], rank: int, length: Callable[[int], int] | None = None
    ) -> list[list[int]]:
        """A rank's micro-batches. Padding rows give every rank the same shapes and collectives.

        Given each row's `length`, those of like length go together.
        """
        share = even_share(len(rows), self.dp, self.index(rank, "dp"))
        mine = rows[share.start : share.stop]
        mine = sorted(mine, key=length, reverse=True) if length else mine
        mine += [PADDING_ROW] * (self.micro_batch * self.micro_batches - len(mine))
        return [mine[at : at + self.micro_batch] for at in range(0, len(mine), self.micro_batch)]

    def __str__(self) -> str:
        degrees = {"dp": self.dp, "tp": self.tp, "pp": self.pp, "ep": self.ep}
        return " ".join(f"{name}={n}" for name, n in degrees.items() if n > 1) or "one process"
