"""One optimizer step, and the held-out loss. Every rank calls these together."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from shardwise.data import NO_LOSS, Batch, Dataset, rows_for_step
from shardwise.layout import Mesh
from shardwise.ops import memory
from shardwise.parallel.fsdp_schedule import FsdpSchedule
from shardwise.parallel.pipeline_parallel import stage_of
from shardwise.parallel.state import LocalShard, gradient_norm
from shardwise.tensor.comm.transport import Communicator
from shardwise.train.faults import RunFailed
from shardwise.train.optimizer import AdamW, learning_rate
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.assembly import build_stage, compute_copies, outside_fsdp, stage_shards
from shardwise.train.stages.micro_batch import MicroBatch, trimmed
from shardwise.train.stages.pipeline import Pipeline
from shardwise.train.throughput import Work, peak_memory
from shardwise.train.unsharded import kept_unsharded

Record = dict[str, Any]
"""A step's metrics."""


class Trainer:
    """This rank's stage, with what it takes to train it. The weights start unfilled."""

    def __init__(self, spec: TrainSpec, rank: int, device: torch.device) -> None:
        self.spec, self.rank, self.device = spec, rank, device
        if device.type == "cpu":
            memory.keep_freed_heap()
        self.mesh = spec.dims.mesh_on(device.type)
        self.stage = build_stage(spec, rank, device)
        self.local_shards = stage_shards(self.stage, rank)
        self.optimizer = AdamW(self.local_shards, spec)
        self._compute_copies = compute_copies(self.stage)
        self._stages = self.mesh.submesh(rank, "pp")
        self._everyone = Communicator.along(self.mesh, self.mesh.names, "metrics")
        layers = [self.stage.get_submodule(path) for path in self.stage.layer_paths]
        self._fsdp = FsdpSchedule(self.stage, layers, kept_unsharded(spec, self._gpu_bytes()))
        self._pipeline = Pipeline(self.stage, spec.dims, self._stages, self._fsdp)
        self._copies = self._find_copies()
        self._work = Work.of(spec)

    def train_step(self, dataset: Dataset, step: int) -> Record:
        options, started = self.spec.options, time.perf_counter()
        rows = rows_for_step(len(dataset), seed=options.seed, step=step, batch=options.batch)
        batch = dataset.batch(rows)
        micro_batches = self._add_gradients(dataset, rows, batch)
        # Launched before the host first waits for the device.
        norm = gradient_norm(self.local_shards, self.mesh, self.device)
        record = {"step": step, **self._losses(batch, micro_batches), "grad_norm": norm.item()}
        for name in ("loss", "aux_loss", "grad_norm"):
            if not math.isfinite(record[name]):
                raise RunFailed(
                    f"Step {step} gave a {name} of {record[name]}, so the run stopped before the "
                    "update and saved nothing. A lower --lr may help; pass it with "
                    "--allow-changes to go on from the last checkpoint."
                )
        clips = options.clip and record["grad_norm"] > options.clip
        record["lr"] = learning_rate(options, step)
        self.optimizer.update(step, record["lr"], norm if clips else None)
        for shard in self.local_shards:
            shard.parameter.grad = None
        return record | self._speed(batch, time.perf_counter() - started)

    def accumulate_gradients(self, dataset: Dataset, rows: list[int]) -> Record:
        """Leaves the gradient of the global batch in `.grad`, and returns its losses."""
        batch = dataset.batch(rows)
        return self._losses(batch, self._add_gradients(dataset, rows, batch))

    @torch.no_grad()
    def held_out_loss(self, dataset: Dataset) -> float:
        total, size = 0.0, self.spec.options.batch
        with self._compute_copies.in_use():
            for start in range(0, len(dataset), size):
                rows = list(range(start, min(start + size, len(dataset))))
                total += self._totals(self._run(dataset, rows, 1.0))[0]
        self._fsdp.reshard()
        return total / dataset.report.trained_tokens

    def highest(self, value: int) -> int:
        """Of all the ranks' values."""
        return int(self._everyone.all_reduce(torch.tensor(value), "max"))

    def _gpu_bytes(self) -> int | None:
        """Of the smallest, so that every rank gets the same answer."""
        if self.device.type != "cuda":
            return None
        own = torch.cuda.get_device_properties(self.device).total_memory
        return int(self._everyone.all_reduce(torch.tensor(own, device=self.device), "min"))

    def _add_gradients(self, dataset: Dataset, rows: list[int], batch: Batch) -> list[MicroBatch]:
        with self._compute_copies.in_use():
            micro_batches = self._run(dataset, rows, 1 / max(_predicted_tokens(batch), 1))
        self._sum_gradients_of_copies()
        return micro_batches

    def _losses(self, batch: Batch, micro_batches: Sequence[MicroBatch]) -> Record:
        loss, balance, loads = self._totals(micro_batches)
        layers, tokens = self.spec.routed_layers, _predicted_tokens(batch)
        record: Record = {
            "loss": loss / max(tokens, 1),
            "aux_loss": balance / (len(layers) * len(batch.real)) if layers else 0.0,
            "tokens": tokens,
        }
        if layers:
            record["expert_load"] = dict(zip(map(str, layers), loads, strict=True))
        return record

    def _run(self, dataset: Dataset, rows: list[int], loss_scale: float) -> list[MicroBatch]:
        shares = self.spec.dims.split_rows(rows, self.rank)
        batches = map(dataset.batch, shares)
        # Rows of one document are mostly padding. Only a pipeline needs them at full length.
        if self.spec.paths.packing == "off" and self.spec.dims.pp == 1:
            batches = map(trimmed, batches)
        micro_batches = [MicroBatch(batch, self.device) for batch in batches]
        self._pipeline.run(micro_batches, loss_scale)
        return micro_batches

    def _find_copies(self) -> list[tuple[LocalShard, Communicator]]:
        """Parameters that other ranks hold too, and that neither the rules nor FSDP2 sum."""
        spec, stage, copies = self.spec, self.stage, []
        shards = sorted(self.local_shards, key=lambda shard: shard.name)
        trained = [shard for shard in shards if shard.parameter.requires_grad]
        whole, replicas = outside_fsdp(spec), self.mesh.submesh(self.rank, "dp")
        for shard in (shard for shard in trained if shard.name in whole):
            copies.append((shard, Communicator.along(replicas, "dp", "unsharded parameter")))
        if stage.is_first != stage.is_last:
            home = functools.partial(
                stage_of, structure=spec.structure, survey=spec.survey, stages=spec.dims.stages
            )
            tied = {name for alias, name in spec.aliases.items() if home(alias) != home(name)}
            first, *_, last = self._stages.ranks
            ends = Communicator.along(Mesh(ranks=[first, last], pp=2), "pp", "tied embedding")
            copies += [(shard, ends) for shard in trained if shard.name in tied]
        return copies

    def _sum_gradients_of_copies(self) -> None:
        for shard, comm in self._copies:
            if shard.parameter.grad is None:
                shard.parameter.grad = torch.zeros_like(shard.parameter)
            grad = shard.local_grad
            assert grad is not None
            grad.copy_(comm.all_reduce(grad))

    def _totals(self, micro_batches: Sequence[MicroBatch]) -> tuple[float, float, list[list[int]]]:
        """Over the whole run: the summed loss, the summed balance loss, and each layer's load."""
        layers, experts = self.spec.routed_layers, self.spec.sizes.experts
        totals = torch.zeros(2 + len(layers) * experts, dtype=torch.float64, device=self.device)
        loads = totals[2:].view(len(layers), experts)
        # Ranks along tp hold the same numbers.
        for batch in micro_batches if self.spec.dims.index(self.rank, "tp") == 0 else ():
            totals[0] += 0.0 if batch.loss is None else batch.loss
            if batch.expert_loads:
                totals[1] += torch.stack([*batch.balance_losses.values()]).sum(dtype=totals.dtype)
                none = torch.zeros(experts, dtype=torch.int64, device=self.device)
                loads += torch.stack([batch.expert_loads.get(layer, none) for layer in layers])
        totals = self._everyone.all_reduce(totals).cpu()
        return totals[0].item(), totals[1].item(), totals[2:].view_as(loads).long().tolist()

    def _speed(self, batch: Batch, seconds: float) -> Record:
        return {
            "seconds": seconds,
            "tokens_per_s": int(batch.real.sum()) / seconds,
            "flops_per_s": self._work.flops(batch, _predicted_tokens(batch)) / seconds,
            "peak_memory_bytes": self.highest(peak_memory(self.device)),
        }


def _predicted_tokens(batch: Batch) -> int:
    return int((batch.labels[:, 1:] != NO_LOSS).sum())
