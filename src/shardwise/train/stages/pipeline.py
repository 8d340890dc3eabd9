"""Runs a step's micro-batches through the stages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from shardwise.layout import Mesh
from shardwise.parallel.dims import ParallelDims
from shardwise.parallel.fsdp_schedule import FsdpSchedule, Unsharded
from shardwise.tensor.comm.groups import process_group
from shardwise.train.stages.micro_batch import MicroBatch
from shardwise.train.stages.stage import Stage


class Pipeline:
    """Adds to the gradients when they are enabled, and only evaluates when they are not."""

    def __init__(
        self, stages: Sequence[Stage], dims: ParallelDims, ranks: Mesh, kept: Unsharded
    ) -> None:
        self._stages, self._dims, self._ranks = stages, dims, ranks
        self._fsdp = [
            FsdpSchedule(stage, list(map(stage.get_submodule, stage.layer_paths)), kept)
            for stage in stages
        ]
        # The schedule wants inputs and targets to split, but the stages have the micro-batches.
        device = stages[0].device
        self._placeholder = torch.zeros(dims.micro_batches, dtype=torch.int64, device=device)
        self._schedule: Any = None
        self._has_trained = False

    def run(self, micro_batches: Sequence[MicroBatch], loss_scale: float) -> None:
        for stage in self._stages:
            stage.begin_step(micro_batches, loss_scale)
        if self._dims.pp == 1:
            for batch in micro_batches:
                loss = self._stages[0](self._placeholder)
                if torch.is_grad_enabled():
                    self._fsdp[0].before_backward(is_last=batch is micro_batches[-1])
                    loss.backward()
            return
        # In torch 2.11, a schedule that first evaluated has buffers that take no gradient.
        if self._schedule is None or (torch.is_grad_enabled() and not self._has_trained):
            self._schedule, self._has_trained = self._new_schedule(), torch.is_grad_enabled()
        run = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        inputs = [self._placeholder] if self._stages[0].is_first else []
        run(*inputs, target=self._placeholder, return_outputs=False)

    def reshard(self) -> None:
        """After forward passes that have no backward pass."""
        for fsdp in self._fsdp:
            fsdp.reshard()

    def _new_schedule(self) -> Schedule1F1B | ScheduleInterleaved1F1B:
        dims = self._dims
        stages: Any = [
            _pipeline_stage(each, len(dims.stages), self._ranks) for each in self._stages
        ]
        options: dict[str, Any] = {"loss_fn": lambda loss, _target: loss, "scale_grads": False}
        if dims.vp > 1:
            return ScheduleInterleaved1F1B(stages, dims.micro_batches, **options)
        return Schedule1F1B(stages[0], dims.micro_batches, **options)


def _pipeline_stage(stage: Stage, count: int, ranks: Mesh) -> PipelineStage:
    """With shapes given, torch runs no trial step to find them."""
    hidden = torch.empty(
        stage.boundary_shape, dtype=stage.spec.hidden_state.dtype, device="meta", requires_grad=True
    )
    placeholder = torch.empty(1, dtype=torch.int64, device="meta")
    loss = torch.empty((), device="meta", requires_grad=True)
    return PipelineStage(
        stage,
        stage.index,
        count,
        stage.device,
        input_args=placeholder if stage.is_first else hidden,
        output_args=loss if stage.is_last else hidden,
        group=process_group(ranks, device_type=stage.device.type),
    )
