"""The weights of step 0: each rank reads or draws only its own part."""

from collections.abc import Iterable
from pathlib import Path

from shardwise.checkpoint import open_model
from shardwise.parallel.state import Holding
from shardwise.train.fresh import fill_like_transformers
from shardwise.train.lora import factor_names, fill_a
from shardwise.train.step import Trainer


def fill_initial(weights: Path | None, trainer: Trainer, holdings: Iterable[Holding]) -> None:
    blueprint = trainer.blueprint
    factors = [factor_names(name) for name in blueprint.lora.targets] if blueprint.lora else []
    a_names, b_names = {a for a, _ in factors}, {b for _, b in factors}
    stored = None if weights is None else open_model(weights)
    model, seed = blueprint.meta_model(), blueprint.options.seed
    for held in holdings:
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
                std=blueprint.config.initializer_range,
            )
