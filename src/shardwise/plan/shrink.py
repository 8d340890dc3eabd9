"""A run made small enough for a laptop, with all that decides how it is split left as it is."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from shardwise.errors import UsageError
from shardwise.model.configs import brief, build_model, quietly
from shardwise.model.reference import random_model
from shardwise.model.shrink import HEAD_SIZES, Degrees, narrowed, shallow, smaller, with_layers
from shardwise.model.structure import find_layers, layer_kinds
from shardwise.train.options import TrainOptions
from shardwise.train.spec import TrainSpec
from shardwise.train.trials.trial import MOST_PARAMETERS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_LORA_RANK = 4
_ENOUGH_PROCESSES = 8
_MOST_PROCESSES = 64


def shrink(spec: TrainSpec, *, keep_counts: bool = True) -> TrainSpec:
    """Keeps the counts of heads and experts, and what each size leaves over when it is split."""
    dims, cause = spec.dims, "it stays too large"
    seq_len = smaller(max(spec.seq_len, 40), 40, dims.cp * dims.tp)
    degrees = [Degrees(dims.tp, dims.etp)] * keep_counts
    for config, stage_layers in _shallow(spec):
        options = _options(spec, stage_layers)
        for way in [*itertools.product([*degrees, None], HEAD_SIZES), None]:
            try:
                small = spec.standing_in(
                    narrowed(config, *way) if way else config, options, seq_len
                )
                is_small = sum(s.numel() for s in small.shapes.values()) <= 10 * MOST_PARAMETERS
                if is_small and set(small.structure.kinds) == set(spec.structure.kinds):
                    with quietly(), torch.no_grad():
                        random_model(small.config)(torch.arange(3, 12)[None], use_cache=False)
                    return small
            except Exception as error:  # It may be the model's own, of any class.
                cause = brief(error)
    raise UsageError(f"This {spec.config.model_type} cannot be shrunk for a rehearsal: {cause}")


def _shallow(spec: TrainSpec) -> Iterator[tuple["PreTrainedConfig", list[int]]]:
    """Configurations with their stages' layers. Best is each stage's first two and other kinds."""
    whole = build_model(spec.config)
    kinds, stages = layer_kinds(whole, find_layers(whole), with_sizes=True), []
    for layers in spec.dims.stages:
        firsts = {kinds[index]: index for index in reversed(layers)}
        stages.append(sorted({*layers[:2], *firsts.values()}))
    kept, is_faithful = list(itertools.chain(*stages)), False
    with contextlib.suppress(Exception):  # transformers' validators raise classes of their own.
        short = build_model(with_layers(spec.config, len(kinds), kept))
        found = layer_kinds(short, find_layers(short), with_sizes=True)
        is_faithful = found == [kinds[index] for index in kept]
    if is_faithful:
        yield short.config, [len(layers) for layers in stages]
    for config in itertools.islice(shallow(whole), max(spec.findings.depth, 0), None):
        yield config, []


def _options(spec: TrainSpec, stage_layers: list[int]) -> TrainOptions:
    dims, options = spec.dims, spec.options
    dp, replicas, group, others = dims.dp, dims.replicas, dims.ep * dims.etp, dims.cp * dims.tp
    if dp * others * dims.pp > _ENOUGH_PROCESSES:
        # Two replicas, each of two copies of the expert group, show what FSDP2 does between them.
        replicas = min(replicas, 2)
        dp = replicas * min(dp // dims.replicas, 2 * group // math.gcd(group, others))
    if (processes := dp * others * dims.pp) > _MOST_PROCESSES:
        raise UsageError(
            f"Rehearsing {dims} takes {processes} processes, and the most is "
            f"{_MOST_PROCESSES}. Check it with a smaller --pp or --cp: further ranks are like the "
            "others."
        )
    micro_batch = min(dims.micro_batch, 2)
    batch = smaller(options.batch, dp * micro_batch * (dims.pp + 1), dp)
    return dataclasses.replace(
        options,
        dp=dp,
        replicas=replicas,
        batch=batch,
        micro_batch=micro_batch,
        stage_layers=tuple(map(str, stage_layers)),
        lora=min(options.lora, _LORA_RANK),
        lora_alpha=None,
        # transformers, the judge, is given plain weights.
        quantize=None,
        stored_quantization=None,
        objective="sft",
        reference=None,
        # Rounding to 16 bits differs between layouts by more than many a fault does.
        dtype="fp32",
    )
