"""A run made small enough for a laptop, with all that decides how it is split left as it is."""

import dataclasses
import math
from typing import Any

from shardwise.errors import UsageError
from shardwise.plan.configs import layer_kinds, with_layers
from shardwise.train.job.source import make_config
from shardwise.train.options import TrainOptions
from shardwise.train.spec import TrainSpec

_HEAD_SIZE = 8
_WINDOW = 5
_LORA_RANK = 4
_ENOUGH_PROCESSES = 8
_MOST_PROCESSES = 64


def shrink(spec: TrainSpec) -> TrainSpec:
    """Keeps the counts of heads and experts, and what each size leaves over when it is split."""
    dims, sizes = spec.dims, spec.sizes
    stages = [_few_layers(spec, layers) for layers in dims.stages]
    values = with_layers(spec, [index for layers in stages for index in layers])
    hidden = sizes.heads * _HEAD_SIZE
    values |= {
        "hidden_size": hidden,
        "intermediate_size": _smaller(sizes.mlp_width, 20, dims.tp),
        "vocab_size": _smaller(sizes.vocabulary, 100, dims.tp),
        "rope_parameters": _rope(values["rope_parameters"]),
    }
    if spec.family.experts:
        values[spec.family.experts.width_key] = _smaller(sizes.expert_width, 12, dims.etp)
    replaced = {"head_dim": _HEAD_SIZE, "sliding_window": _WINDOW}
    replaced |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    values |= {key: value for key, value in replaced.items() if values.get(key) is not None}
    options = _options(spec, [len(layers) for layers in stages])
    seq_len = _smaller(max(spec.seq_len, 8), 24, dims.tp)
    return TrainSpec.of(make_config(values, "the shrunken model"), options, seq_len)


def _smaller(size: int, about: int, parts: int) -> int:
    return min(size, math.ceil(about / parts) * parts + size % parts)


def _few_layers(spec: TrainSpec, layers: range) -> list[int]:
    """The stage's first two, and the first of every other kind."""
    kinds = layer_kinds(spec)
    firsts = {kinds[index]: index for index in reversed(layers)}
    return sorted({*layers[:2], *firsts.values()})


def _rope(parameters: dict[str, Any]) -> dict[str, Any]:
    """Some kinds have a factor for each frequency."""
    count = int(_HEAD_SIZE * parameters.get("partial_rotary_factor", 1)) // 2
    return {
        key: value[:count] if key.endswith("_factor") and isinstance(value, list) else value
        for key, value in parameters.items()
    }


def _options(spec: TrainSpec, stage_layers: list[int]) -> TrainOptions:
    dims, options = spec.dims, spec.options
    dp, group = dims.dp, dims.ep * dims.etp
    if dp * dims.tp * dims.pp > _ENOUGH_PROCESSES:
        # Two copies of the expert group are enough to show what FSDP2 does between them.
        dp = min(dp, 2 * group // math.gcd(group, dims.tp))
    if (processes := dp * dims.tp * dims.pp) > _MOST_PROCESSES:
        raise UsageError(
            f"Rehearsing {dims} takes {processes} processes, and the most is "
            f"{_MOST_PROCESSES}. Check it with a smaller --pp: further stages are like the others."
        )
    micro_batch = min(dims.micro_batch, 2)
    batch = _smaller(options.batch, dp * micro_batch * (dims.pp + 1), dp)
    return dataclasses.replace(
        options,
        dp=dp,
        batch=batch,
        micro_batch=micro_batch,
        stage_layers=tuple(map(str, stage_layers)),
        lora=min(options.lora, _LORA_RANK),
        lora_alpha=None,
        # Rounding to 16 bits differs between layouts by more than many a fault does.
        dtype="fp32",
    )
