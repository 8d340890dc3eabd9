"""The parallel degrees of a run, and its meshes by role. Arithmetic alone: no process is needed."""

from collections.abc import Callable
from dataclasses import dataclass

from shardwise.layout import Mesh, even_share

PADDING_ROW = -1


@dataclass(frozen=True)
class ParallelDims:
    """Ranks are numbered by pp, dp, cp and then tp, so those that talk most are neighbours."""

    dp: int
    tp: int
    ep: int
    etp: int
    stages: tuple[range, ...]
    """The layers of each stage, in the model's order. Stages go to the pipeline's ranks in turn."""
    micro_batch: int
    micro_batches: int
    """How many each data-parallel rank runs in a step."""
    cp: int = 1
    replicas: int = 1
    """The groups into which dp is divided, each of which holds all the weights."""
    vp: int = 1
    """The stages that a rank holds."""

    @property
    def pp(self) -> int:
        return len(self.stages) // self.vp

    @property
    def shards(self) -> int:
        """The ranks over which FSDP2 shards a weight."""
        return self.dp // self.replicas * self.cp

    @property
    def expert_shards(self) -> int:
        """The same for an expert's weight."""
        return self.shards * self.tp // (self.ep * self.etp)

    @property
    def mesh(self) -> Mesh:
        return self.mesh_on(None)

    def mesh_on(self, device_type: str | None) -> Mesh:
        return Mesh(device=device_type, pp=self.pp, dp=self.dp, cp=self.cp, tp=self.tp)

    def index(self, rank: int, axis: str) -> int:
        """A rank's place among those that split layers (pp), rows (dp), tokens (cp) or weights."""
        return self.mesh.coordinate(rank)[self.mesh.axis(axis)]

    def weight_mesh(self, rank: int, device_type: str | None = None) -> Mesh:
        """The ranks that hold this one's layers. To a weight, other tokens are just other data."""
        ranks = self.mesh.submesh(rank, "dp", "cp", "tp").ranks
        return Mesh(
            device=device_type, ranks=ranks, replica=self.replicas, dp=self.shards, tp=self.tp
        )

    def stages_of(self, rank: int) -> range:
        return range(self.index(rank, "pp"), len(self.stages), self.pp)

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
        names = ("dp", "replicas", "cp", "tp", "pp", "vp", "ep")
        degrees = {name: getattr(self, name) for name in names}
        return " ".join(f"{name}={n}" for name, n in degrees.items() if n > 1) or "one process"
