"""From a blueprint to this rank's stage: cut on the meta device first, then given memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.families import lookup
from shardwise.integrations.experts import experts_forward
from shardwise.layout import Placement
from shardwise.parallel.parallelize import distribute
from shardwise.parallel.state import LocalShard, local_shards
from shardwise.train.lora import add_lora, factor_placements
from shardwise.train.spec import TrainSpec
from shardwise.train.stage import Stage


def build_stage(spec: TrainSpec, rank: int, device: torch.device) -> Stage:
    """The stage with its parameters sharded and allocated, but not yet filled.

    On the meta device, which FSDP2 refuses, they stay as FSDP2 would find them.
    """
    stage = Stage(spec, rank, device)
    family, dims = spec.family, spec.dims
    if spec.lora:
        add_lora(stage, spec.lora, family)
    widths = family.experts.width_table(spec.sizes) if family.experts else {}
    for name, placement in list(widths.items()):
        widths |= factor_placements(name, 3, placement)
    distribute(
        stage,
        stage.mesh,
        {name: [placement] for name, placement in _placements(stage, spec).items()},
        experts=_experts(stage, spec),
        widths=widths,
        ep=dims.ep,
        etp=dims.etp,
        sequence_parallel=family if spec.options.sequence_parallel else None,
        strict=True,
        compute_dtype=None if spec.compute_dtype == torch.float32 else spec.compute_dtype,
        average=False,
        fsdp=device.type != "meta",
    )
    _allocate(stage, spec, device)
    return stage


def stage_shards(stage: Stage) -> list[LocalShard]:
    """A tied head on a stage of its own is one more copy of the embedding."""
    head, embedding = (f"{name}.weight" for name in (stage.family.head, stage.family.embedding))
    return [
        dataclasses.replace(held, name=embedding, is_first_copy=False)
        if stage.is_tied and held.name == head
        else held
        for held in local_shards(stage)
    ]


def _placements(stage: Stage, spec: TrainSpec) -> dict[str, Placement]:
    table = spec.family.table(spec.config.to_dict())
    names = (name for name, _ in stage.named_parameters(remove_duplicate=False))
    placements = {name: entry for name in names if (entry := lookup(table, name)) is not None}
    for name in spec.lora.targets if spec.lora else ():
        if name in placements:
            placements |= factor_placements(name, 2, placements[name])
    return placements


def _experts(stage: Stage, spec: TrainSpec) -> dict[str, Callable[..., Tensor]]:
    family, forwards = spec.family, {}
    for index in spec.dims.stages[stage.index]:
        if family.experts and index in spec.routed_layers:
            path = f"{family.layers}.{index}.{family.experts.module}"
            module = stage.get_submodule(path)
            # LoRA has given the modules that it reaches a forward of their own.
            forwards[path] = vars(module).get("forward", functools.partial(experts_forward, module))
    return forwards


def _allocate(stage: Stage, spec: TrainSpec, device: torch.device) -> None:
    family = spec.family
    stage.to_empty(device=device)
    if stage.is_tied and stage.is_first and stage.is_last:
        embedding = stage.get_parameter(f"{family.embedding}.weight")
        stage.get_submodule(family.head).register_parameter("weight", embedding)
    # The rotary frequencies are computed, not stored.
    empty: Any = stage.get_submodule(family.rotary)
    with device:
        rotary = type(empty)(config=empty.config)
    if rotary.rope_type in ("dynamic", "longrope"):
        _pin_frequencies(rotary, spec.seq_len, device)
    stage.set_submodule(family.rotary, rotary)


def _pin_frequencies(rotary: nn.Module, seq_len: int, device: torch.device) -> None:
    """These kinds follow the longest document in sight, which depends on the micro-batch."""
    forward = rotary.forward

    def for_whole_rows(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        tables = forward(x, torch.arange(seq_len, device=device)[None])
        return tuple(table[0, position_ids] for table in tables)

    rotary.forward = for_whole_rows
