"""The tensors of step 0, described and not held: each rank reads or draws only its own part."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from shardwise.checkpoint import open_model
from shardwise.checkpoint.engine.computed import InMemory, Zeros
from shardwise.checkpoint.engine.lazy import LazyTensor, read_part
from shardwise.checkpoint.engine.output import Progress
from shardwise.layout import Part
from shardwise.model import initialization
from shardwise.model.experts import factor_names
from shardwise.parallel.state import LocalShard
from shardwise.train.spec import TrainSpec
from shardwise.train.start.fresh import Drawn
from shardwise.train.token_rows import picker


def initial_tensors(spec: TrainSpec, weights: Path | None) -> dict[str, LazyTensor]:
    """All that the model stores, its towers too, and LoRA's factors."""
    tensors = _fresh(spec) if weights is None else dict(open_model(weights).tensors)
    for name in spec.lora.targets if spec.lora else ():
        assert spec.lora
        (a, a_shape), (b, b_shape) = spec.lora.factor_shapes(name, spec.shapes[name]).items()
        draw = functools.partial(_uniform, a_shape[-1] ** -0.5)  # as in PEFT
        tensors |= {a: Drawn(a, a_shape, spec.options.seed, draw), b: Zeros(b_shape, torch.float32)}
    for name in spec.trained_token_weights:
        assert spec.lora
        (a, b), (rows, width) = factor_names(name), spec.shapes[name]
        tensors[a] = Zeros((len(spec.lora.tokens), width), torch.float32)
        tensors[b] = InMemory(picker(spec.lora, rows))
    return tensors


def fill_parameters(
    shards: Sequence[LocalShard], tensors: dict[str, LazyTensor], progress: Progress | None = None
) -> None:
    read_parts(
        [(held.name, tensors[held.name], held.part, held.local) for held in shards], progress
    )


def read_parts(
    wanted: Sequence[tuple[str, LazyTensor, Part, Tensor]], progress: Progress | None
) -> None:
    done, total = 0, sum(out.nbytes for *_, out in wanted)
    for name, tensor, part, out in wanted:
        read_part(name, tensor, part, out)
        done += out.nbytes
        if progress:
            progress(done, total)


def load_buffers(stages: Sequence[nn.Module], tensors: dict[str, LazyTensor]) -> None:
    """Those that are stored, such as a router's bias. Training never changes them."""
    for stage in stages:
        for name, buffer in stage.named_buffers(remove_duplicate=False):
            if name in tensors:
                read_part(name, tensors[name], Part.whole(buffer.shape), buffer)


def _uniform(bound: float, out: Tensor, generator: torch.Generator) -> None:
    out.uniform_(-bound, bound, generator=generator)


def _fresh(spec: TrainSpec) -> dict[str, LazyTensor]:
    config, seed = spec.config, spec.options.seed
    state = spec.meta_model(torch.float32).state_dict(keep_vars=True)
    recipes = {
        name: its for name, its in initialization.recipes(config).items() if state[name].ndim
    }
    whole = initialization.whole_tensors(
        config, state.keys() - recipes.keys() - spec.aliases.keys(), seed
    )
    return {
        name: Drawn(name, tensor.shape, seed, recipes[name].draw, recipes[name].zero_rows)
        if name in recipes
        else InMemory(whole[name])
        for name, tensor in state.items()
        if name not in spec.aliases
    }
