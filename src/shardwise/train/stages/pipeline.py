"""Runs a step's micro-batches through the stages."""

from collections.abc import Sequence

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from shardwise.layout import Mesh
from shardwise.parallel.dims import ParallelDims
from shardwise.parallel.fsdp_schedule import FsdpSchedule
from shardwise.tensor.comm.groups import process_group
from shardwise.train.stages.micro_batch import MicroBatch
from shardwise.train.stages.stage import Stage


class Pipeline:
    """Adds to the gradients when they are enabled, and only evaluates when they are not."""

    def __init__(self, stage: Stage, dims: ParallelDims, stages: Mesh, fsdp: FsdpSchedule) -> None:
        self._stage, self._fsdp = stage, fsdp
        # The schedule wants inputs and targets to split, but the stage has the micro-batches.
        self._placeholder = torch.zeros(dims.micro_batches, dtype=torch.int64, device=stage.device)
        self._schedule = None
        if dims.pp > 1:
            self._schedule = Schedule1F1B(
                _pipeline_stage(stage, stages),
                dims.micro_batches,
                loss_fn=lambda loss, _target: loss,
                scale_grads=False,
            )

    def run(self, micro_batches: Sequence[MicroBatch], loss_scale: float) -> None:
        self._stage.begin_step(micro_batches, loss_scale)
        if self._schedule is None:
            for batch in micro_batches:
                loss = self._stage(self._placeholder)
                if torch.is_grad_enabled():
                    self._fsdp.before_backward(is_last=batch is micro_batches[-1])
                    loss.backward()
            return
        run = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        inputs = [self._placeholder] if self._stage.is_first else []
        run(*inputs, target=self._placeholder, return_outputs=False)


def _pipeline_stage(stage: Stage, stages: Mesh) -> PipelineStage:
    """With shapes given, torch runs no trial step to find them."""
    hidden = torch.empty(
        stage.boundary_shape, dtype=stage.spec.hidden_state.dtype, device="meta", requires_grad=True
    )
    placeholder = torch.empty(1, dtype=torch.int64, device="meta")
    loss = torch.empty((), device="meta", requires_grad=True)
    return PipelineStage(
        stage,
        stage.index,
        stages.size,
        stage.device,
        input_args=placeholder if stage.is_first else hidden,
        output_args=loss if stage.is_last else hidden,
        group=process_group(stages),
    )
