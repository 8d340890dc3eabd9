"""From a spec to this rank's stage: cut on the meta device first, then given memory."""

import collections
import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from shardwise.layout import Placement
from shardwise.model import initialization
from shardwise.model.quantized import named_weights, part_placements
from shardwise.model.structure import kept_in_fp32, within
from shardwise.parallel.mixed_precision import ComputeCopies
from shardwise.parallel.parallelize import distribute
from shardwise.parallel.pipeline_parallel import stage_of
from shardwise.parallel.state import LocalShard, local_shards
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.stage import Stage


def build_stage(
    spec: TrainSpec, rank: int, device: torch.device, index: int | None = None
) -> Stage:
    """The rank's first stage, or that of `index`: sharded and allocated, but not yet filled.

    On the meta device, which FSDP2 refuses, they stay as FSDP2 would find them.
    """
    stage = Stage(spec, rank, device, spec.dims.stages_of(rank)[0] if index is None else index)
    casts, mesh = spec.compute_dtype != torch.float32, spec.dims.weight_mesh(rank, device.type)
    if (replica := mesh.submesh(rank, "dp", "tp")).size > 1:
        embedding = [spec.structure.embedding] if stage.is_first else []
        distribute(
            stage,
            replica,
            {name: [placement] for name, placement in _placements(stage).items()},
            experts=stage.experts,
            layers=stage.layer_paths,
            ep=spec.dims.ep,
            etp=spec.dims.etp,
            sequence_parallel=[*embedding, *stage.layer_paths] * spec.options.sequence_parallel,
            strict=False,
            compute_dtype=spec.compute_dtype if casts else None,
            average=False,
            fsdp=device.type != "meta",
            outside_fsdp=outside_fsdp(spec),
            replicas=mesh.submesh(rank, "replica"),
        )
    allocate(stage)
    return stage


def outside_fsdp(spec: TrainSpec) -> set[str]:
    """Parameters that every data-parallel rank holds whole: FSDP2 would refuse or round them."""
    names = {name for name, shape in spec.shapes.items() if not shape}
    if spec.compute_dtype != torch.float32:
        names |= kept_in_fp32(spec.meta_model()) & spec.shapes.keys()
    return {name for name in names if not within(name, spec.experts)}


def compute_copies(stages: Sequence[Stage]) -> ComputeCopies:
    """Of the parameters that compute in another dtype, and that FSDP2 does not cast."""
    dtype, uncast = stages[0].spec.compute_dtype, outside_fsdp(stages[0].spec)
    masters = [
        shard.parameter
        for stage in stages
        for shard in local_shards(stage)
        if shard.parameter.is_floating_point() and shard.parameter.dtype != dtype
        if not (shard.is_cut_by_fsdp or shard.name in uncast)
    ]
    return ComputeCopies(nn.ModuleList(stages), masters, dtype)


def stage_shards(stage: Stage, rank: int) -> list[LocalShard]:
    """Under their first names. A tied head on a stage of its own is a copy of the embedding."""
    spec, shards = stage.spec, []
    replica, place, _ = spec.dims.weight_mesh(rank).coordinate(rank)
    copied = outside_fsdp(spec) if place else ()
    for shard in local_shards(stage):
        name = spec.aliases.get(shard.name, shard.name)
        is_home = stage_of(name, spec.structure, spec.survey, spec.dims.stages) == stage.index
        is_first = shard.is_first_copy and is_home and name not in copied and not replica
        shards.append(dataclasses.replace(shard, name=name, is_first_copy=is_first))
    return shards


def _placements(stage: Stage) -> dict[str, Placement]:
    spec, placements = stage.spec, dict[str, Placement]()
    for name, weight in named_weights(stage):
        if name in spec.table:
            split, held = spec.table[name], spec.quantized.get(name)
            placements |= part_placements(name, weight.ndim, held, split) if held else {name: split}
            if spec.lora and name in spec.lora.targets:
                placements |= spec.lora.factor_placements(name, weight.ndim, split)
    return placements


def allocate(stage: Stage) -> None:
    spec, names = stage.spec, collections.defaultdict(list)
    for name, parameter in stage.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    stage.to_empty(device=stage.device)
    for first, *others in names.values():
        for name in others:
            _set(stage, name, stage.get_parameter(first))
    if stage.device.type == "meta":
        return
    values = initialization.computed_buffers(spec.config, spec.compute_dtype)
    wide = kept_in_fp32(spec.meta_model()) if spec.compute_dtype != torch.float32 else ()
    for name, buffer in list(stage.named_buffers(remove_duplicate=False)):
        _set(stage, name, values[name].to(stage.device, buffer.dtype if name in wide else None))


def _set(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)
