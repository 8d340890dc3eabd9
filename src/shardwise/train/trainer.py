"""One optimizer step, and the validation loss. Every rank calls these together."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.data import NO_LOSS, Batch, Dataset
from shardwise.errors import UsageError
from shardwise.model.documents import WHOLE_ROWS
from shardwise.ops import memory
from shardwise.ops.operands import upload
from shardwise.parallel.context_parallel import ContextShard
from shardwise.parallel.state import gradient_norm
from shardwise.tensor.comm.together import together
from shardwise.tensor.comm.transport import Communicator
from shardwise.train.faults import RunFailed
from shardwise.train.objectives import WITH_GRADIENT, Scorer, objective_of
from shardwise.train.optimizers.adamw import AdamW
from shardwise.train.optimizers.muon import Muon, muon_weights
from shardwise.train.optimizers.schedule import learning_rate
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.assembly import build_stage, compute_copies, stage_shards
from shardwise.train.stages.communicators import connect
from shardwise.train.stages.copies import Copies
from shardwise.train.stages.micro_batch import MicroBatch, trimmed, unpaired
from shardwise.train.stages.pipeline import Pipeline
from shardwise.train.stages.samples import LogProbs, row_tokens, samples_of, trained_tokens
from shardwise.train.tally import Tally
from shardwise.train.throughput import Work, peak_memory
from shardwise.train.unsharded import kept_unsharded

Record = dict[str, Any]
"""A step's metrics."""
_OfShare = Callable[[list[int], Tensor, Tensor], Tensor]
"""A micro-batch's summed loss, of its rows and its trained tokens' log-probabilities and ids."""


class Trainer:
    """This rank's stages, with what it takes to train them. The weights start unfilled."""

    def __init__(self, spec: TrainSpec, rank: int, device: torch.device) -> None:
        self.spec, self.rank, self.device = spec, rank, device
        if device.type == "cpu":
            memory.keep_freed_heap()
        self.mesh = spec.dims.mesh_on(device.type)
        dims = spec.dims
        connect(spec, rank, device)
        self.stages = [build_stage(spec, rank, device, index) for index in dims.stages_of(rank)]
        self.local_shards = [each for stage in self.stages for each in stage_shards(stage, rank)]
        self._optimizers = self._make_optimizers()
        self.moments = {k: its for each in self._optimizers for k, its in each.moments.items()}
        """By kind, and then by the parameter's name."""
        self.references: dict[Dataset, Mapping[int, LogProbs]] = {}
        """The reference model's log-probabilities, by dataset and row."""
        self._objective = objective_of(spec.options)
        self._compute_copies = compute_copies(self.stages)
        self._everyone = Communicator.along(self.mesh, self.mesh.names, "metrics")
        context = self.mesh.submesh(rank, "cp")
        self._shard = (
            ContextShard(dims.index(rank, "cp"), dims.cp, context) if dims.cp > 1 else WHOLE_ROWS
        )
        # Ranks along tp hold the same numbers. Those along cp hold the same of an objective.
        self._reports = dims.index(rank, "tp") == 0
        self._reports_samples = self._reports and self._shard.index == 0
        kept = kept_unsharded(spec, self._gpu_bytes())
        self._pipeline = Pipeline(self.stages, dims, self.mesh.submesh(rank, "pp"), kept)
        self._copies = Copies(spec, self.local_shards, rank)
        self._work = Work.of(spec)

    def train_step(self, dataset: Dataset, step: int) -> Record:
        options, started = self.spec.options, time.perf_counter()
        rows = dataset.rows_for_step(seed=options.seed, step=step, batch=options.batch)
        batch = self._batch(dataset, rows)
        losses = self._add_gradients(dataset, rows, batch, step)
        # Launched before the host first waits for the device.
        norm = gradient_norm(self.local_shards, self.mesh, self.device)
        record = {"step": step, **losses(), "grad_norm": norm.item()}
        for name in ("loss", "aux_loss", "grad_norm"):
            if not math.isfinite(record[name]):
                raise RunFailed(
                    f"Step {step} gave a {name} of {record[name]}, so the run stopped before the "
                    "update and saved nothing. A lower --lr may help; pass it with "
                    "--allow-changes to go on from the last checkpoint."
                )
        clips = options.clip and record["grad_norm"] > options.clip
        record["lr"] = learning_rate(options, step)
        for optimizer in self._optimizers:
            optimizer.update(step, record["lr"], norm if clips else None)
        for shard in self.local_shards:
            shard.parameter.grad = None
        return record | self._speed(batch, started)

    def accumulate_gradients(self, dataset: Dataset, rows: list[int]) -> Record:
        """Leaves the gradient of the global batch in `.grad`, and returns its losses."""
        return self._add_gradients(dataset, rows, self._batch(dataset, rows), 0)()

    def evaluate(
        self, dataset: Dataset, progress: Callable[[int, int], None] | None = None
    ) -> Tally:
        tally, batches = Tally(), dataset.in_batches(self.spec.options.batch)
        with self._evaluating():
            for done, rows in enumerate(batches, 1):
                scorer = self._scorer()
                count = self._count(dataset, rows, self._batch(dataset, rows))
                micro_batches = self._run(dataset, rows, 1.0, self._scoring(scorer, dataset, 0))
                tally.add({"loss": (self._totals(micro_batches)[0], count)}, *self._logged(scorer))
                if progress:
                    progress(done, len(batches))
        tally.sums.pop(WITH_GRADIENT, None)
        return tally

    def logprobs(self, dataset: Dataset, rows: list[int]) -> dict[int, LogProbs]:
        """Of each row's trained tokens. Every rank gets all of them."""
        own = dict[int, Tensor]()

        def keep(share: list[int], logprobs: Tensor, _ids: Tensor) -> Tensor:
            pieces = logprobs.split([trained_tokens(dataset, row) for row in share])
            own.update(zip(share, pieces, strict=True) if self._reports_samples else ())
            return logprobs.sum()

        with self._evaluating():
            self._run(dataset, rows, 1.0, keep)
        ranks = together(self.mesh, lambda: {row: x.cpu().numpy() for row, x in own.items()})
        return {row: values for each in ranks for row, values in each.items() if row >= 0}

    def highest(self, value: int) -> int:
        """Of all the ranks' values. On the device, since gloo's ring is slow over many ranks."""
        if self.mesh.size == 1:
            return value
        return int(self._everyone.all_reduce(upload(torch.tensor(value), self.device), "max"))

    def _gpu_bytes(self) -> int | None:
        """Of the smallest, so that every rank gets the same answer."""
        if self.device.type != "cuda":
            return None
        own = torch.cuda.get_device_properties(self.device).total_memory
        return int(self._everyone.all_reduce(torch.tensor(own, device=self.device), "min"))

    def _make_optimizers(self) -> list[AdamW | Muon]:
        spec, segments = self.spec, muon_weights(self.spec)
        adamw = AdamW([held for held in self.local_shards if held.name not in segments], spec)
        if not segments:
            return [adamw]
        matrices = [held for held in self.local_shards if held.name in segments]
        mesh = spec.dims.weight_mesh(self.rank, self.device.type)
        return [adamw, Muon(matrices, segments, spec, mesh, self.rank, self.device)]

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        with torch.no_grad(), self._compute_copies.in_use():
            yield
        self._pipeline.reshard()

    def _add_gradients(
        self, dataset: Dataset, rows: list[int], batch: Batch, step: int
    ) -> Callable[[], Record]:
        """Returns what reads the losses, which waits for the device."""
        scorer, count = self._scorer(), max(self._count(dataset, rows, batch), 1)
        with self._compute_copies.in_use():
            scoring = self._scoring(scorer, dataset, step)
            micro_batches = self._run(dataset, rows, 1 / count, scoring)
        self._copies.sum_gradients()

        def losses() -> Record:
            (loss, balance, loads), layers = self._totals(micro_batches), self.spec.routed_layers
            record: Record = {
                "loss": loss / count,
                "aux_loss": balance / (len(layers) * len(batch.real)) if layers else 0.0,
                "tokens": _predicted_tokens(batch),
                **Tally().add(*self._logged(scorer)).means(),
            }
            if record.pop(WITH_GRADIENT, None) == 0 and step == 1 and loss:
                raise UsageError(
                    "The objective's loss has no gradient, so nothing would be learned. Compute it "
                    "from logprobs with torch, and without .item(), float() or detach()."
                )
            if layers:
                record["expert_load"] = dict(zip(map(str, layers), loads, strict=True))
            return record

        return losses

    def _count(self, dataset: Dataset, rows: list[int], batch: Batch) -> int:
        """Of what the loss is a mean over."""
        if self._objective is None:
            return _predicted_tokens(batch)
        return sum(len(dataset.samples(row)) for row in rows)

    def _scorer(self) -> Scorer | None:
        return self._objective and Scorer(self._objective)

    def _scoring(self, scorer: Scorer | None, dataset: Dataset, step: int) -> _OfShare | None:
        if scorer is None:
            return None
        reference, seed = self.references.get(dataset), (self.spec.options.seed, step)
        return lambda share, logprobs, ids: scorer.summed_loss(
            logprobs, samples_of(dataset, share, ids, reference, seed)
        )

    def _logged(self, scorer: Scorer | None) -> list[dict[str, tuple[float, int]]]:
        """By the objective, on each rank."""
        if scorer is None:
            return []
        return together(self.mesh, scorer.sums if self._reports_samples else dict)

    def _batch(self, dataset: Dataset, rows: list[int]) -> Batch:
        batch = dataset.batch(rows)
        return unpaired(batch) if self.spec.row_parts > 1 else batch

    def _run(
        self, dataset: Dataset, rows: list[int], loss_scale: float, loss_of: _OfShare | None
    ) -> list[MicroBatch]:
        # Rows that are not packed are mostly padding. Only a pipeline needs them at full length.
        trims = self.spec.dims.pp == 1 and (self.spec.paths.packing == "off" or not dataset.packs)
        length = functools.partial(row_tokens, dataset) if trims and not dataset.packs else None
        micro_batches = []
        for share in self.spec.dims.split_rows(rows, self.rank, length):
            batch = self._batch(dataset, share)
            batch = trimmed(batch) if trims else batch
            objective = loss_of and functools.partial(loss_of, share)
            micro_batches.append(MicroBatch(batch, self.device, objective, self._shard))
        self._pipeline.run(micro_batches, loss_scale)
        return micro_batches

    def _totals(self, micro_batches: Sequence[MicroBatch]) -> tuple[float, float, list[list[int]]]:
        """Over the whole run: the summed loss, the summed balance loss, and each layer's load."""
        layers, experts = self.spec.routed_layers, self.spec.sizes.experts
        totals = torch.zeros(2 + len(layers) * experts, dtype=torch.float64, device=self.device)
        loads = totals[2:].view(len(layers), experts)
        for batch in micro_batches if self._reports else ():
            totals[0] += 0.0 if batch.loss is None else batch.loss
            if batch.expert_loads:
                totals[1] += torch.stack([*batch.balance_losses.values()]).sum(dtype=totals.dtype)
                none = torch.zeros(experts, dtype=torch.int64, device=self.device)
                loads += torch.stack([batch.expert_loads.get(layer, none) for layer in layers])
        totals = self._everyone.all_reduce(totals).cpu()
        return totals[0].item(), totals[1].item(), totals[2:].view_as(loads).long().tolist()

    def _speed(self, batch: Batch, started: float) -> Record:
        peak = self.highest(peak_memory(self.device))  # This may wait for the update.
        seconds = time.perf_counter() - started
        return {
            "seconds": seconds,
            "tokens_per_s": int(batch.real.sum()) / seconds,
            "flops_per_s": self._work.flops(batch, _predicted_tokens(batch)) / seconds,
            "peak_memory_bytes": peak,
        }


def _predicted_tokens(batch: Batch) -> int:
    return int((batch.labels[:, 1:] != NO_LOSS).sum())
