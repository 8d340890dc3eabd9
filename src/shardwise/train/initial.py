"""The weights of step 0: each rank reads or draws only its own part."""

from collections.abc import Iterable
from pathlib import Path

from shardwise.checkpoint import open_model
from shardwise.parallel.state import LocalShard
from shardwise.train.fresh import fill_like_transformers
from shardwise.train.lora import factor_names, fill_a
from shardwise.train.trainer import Trainer


def fill_initial(
    weights: Path | None, trainer: Trainer, local_shards: Iterable[LocalShard]
) -> None:
    spec = trainer.spec
    factors = [factor_names(name) for name in spec.lora.targets] if spec.lora else []
    a_names, b_names = {a for a, _ in factors}, {b for _, b in factors}
    stored = None if weights is None else open_model(weights)
    model, seed = spec.meta_model(), spec.options.seed
    for held in local_shards:
        if held.name in a_names:
            fill_a(held.local, held.part, name=held.name, seed=seed)
        elif held.name in b_names:
            held.local.zero_()
        elif stored is not None:
            stored.read_part(held.name, held.part, held.local)
        else:
            fill_like_transformers(
                held.local,
                held.part,
                name=held.name,
                seed=seed,
                owner=model.get_submodule(held.name.rpartition(".")[0]),
                std=spec.config.initializer_range,
            )
