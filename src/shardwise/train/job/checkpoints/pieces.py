"""What each rank puts in a checkpoint."""

from collections.abc import Iterator

from shardwise.checkpoint import (
    Piece,
)
from shardwise.layout import Part
from shardwise.model.experts import factor_names
from shardwise.train.job.run import Run
from shardwise.train.trainer import Trainer


def held_pieces(run: Run, trainer: Trainer) -> Iterator[Piece]:
    for held in trainer.local_shards:
        if held.is_first_copy and held.local.numel() and is_stored(run, held.name):
            yield Piece(held.name, held.part, held.local)
            for kind, moments in trainer.moments.items():
                if held.name in moments:
                    yield Piece(moment_name(kind, held.name), held.part, moments[held.name])


def untrained_pieces(run: Run, trainer: Trainer) -> list[Piece]:
    """This rank's share of the frozen weights, buffers, towers and draft heads, as they came.

    With LoRA, they stay in their source if that has them.
    """
    spec, adapter = run.spec, run.adapter
    factors = {name for pair in adapter.factors.values() for name in pair} if adapter else set()
    held = factors | {
        name for name in (*spec.shapes, *spec.quantized_parts) if is_stored(run, name)
    }
    names = sorted((run.changed if adapter and adapter.base else run.initial.keys()) - held)
    names += [factor_names(name)[1] for name in spec.trained_token_weights]
    mine = names[trainer.rank :: trainer.mesh.size]
    return [Piece(name, Part.whole(run.initial[name].shape), run.initial[name]) for name in mine]


def file_size(run: Run, trainer: Trainer) -> int:
    """The bytes of tensors that this rank writes in a save."""
    return sum(
        piece.tensor.nbytes
        for piece in (*held_pieces(run, trainer), *untrained_pieces(run, trainer))
    )


def moment_name(kind: str, parameter: str) -> str:
    return f"optimizer/{kind}/{parameter}"


def is_stored(run: Run, name: str) -> bool:
    """Whether the ranks write the parameter as they hold it, and read it back on a resume."""
    is_frozen = name in run.spec.frozen or name in run.spec.quantized_parts
    return not is_frozen or (run.adapter is not None and run.adapter.base is None)
