"""A rehearsal: one step under a layout, on CPU processes, against the same step on one."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from shardwise.layout import Part
from shardwise.parallel.state import LocalShard, gradient_norm
from shardwise.plan.report import table
from shardwise.plan.rows import RandomRows
from shardwise.tensor.comm.together import together
from shardwise.train.fresh import fill_random
from shardwise.train.job.launch import launch
from shardwise.train.spec import TrainSpec
from shardwise.train.trainer import Trainer

TOLERANCE = 1e-4
# A gradient that is zero but for rounding is judged against this share of the largest one.
_NOISE_FLOOR = 1e-3
_SHOWN = 5


@dataclass(frozen=True)
class Difference:
    name: str
    rank: int | None
    """Where it is largest. None for a number that all ranks share, or elements that none holds."""
    error: float
    """The largest, as a share of the largest element on one process. Never NaN."""


@dataclass(frozen=True)
class Verdict:
    numbers: list[Difference]
    gradients: list[Difference]
    """Worst first."""

    @property
    def passed(self) -> bool:
        return all(each.error <= TOLERANCE for each in (*self.numbers, *self.gradients))


@dataclass(frozen=True)
class _Step:
    """What one rank ends a step with."""

    numbers: dict[str, float]
    gradients: dict[str, tuple[Part, NDArray[np.float32]]]


def rehearse(spec: TrainSpec) -> Verdict:
    """Every rank's own part is compared, so copies that disagree are caught too."""
    options = dataclasses.replace(
        spec.options,
        **dict.fromkeys(("dp", "tp", "pp", "ep"), 1),  # type: ignore[arg-type]
        etp=None,
        stage_layers=(),
        micro_batch=spec.options.batch,
        sequence_parallel=False,
        recompute=False,
    )
    ranks = _run(spec)
    (expected,) = _run(TrainSpec.of(spec.config, options, spec.seq_len))
    numbers = [
        Difference(name, None, max(_relative(r.numbers[name] - value, value) for r in ranks))
        for name, value in expected.numbers.items()
    ]
    wholes = {name: values for name, (_, values) in expected.gradients.items()}
    floor = _NOISE_FLOOR * max(float(np.abs(whole).max()) for whole in wholes.values())
    gradients = [_compare(name, whole, ranks, floor) for name, whole in wholes.items()]
    return Verdict(numbers, sorted(gradients, key=lambda each: -each.error))


def describe(spec: TrainSpec) -> str:
    sizes, dims = spec.sizes, spec.dims
    experts = f", {sizes.experts} experts (top {sizes.top_k})" * bool(sizes.experts)
    return (
        f"Rehearsing {dims} in fp32 on the CPU, with {spec.options.batch} rows of "
        f"{spec.seq_len} tokens.\nThe shrunken {spec.family.model_type} has "
        f"{sizes.layers} layers of width {sizes.hidden}, {sizes.heads} heads "
        f"({sizes.kv_heads} KV){experts}."
    )


def report(verdict: Verdict) -> Iterator[str]:
    rows = [["", "rank", "relative difference"]]
    for each in (*verdict.numbers, *verdict.gradients[:_SHOWN]):
        rows.append([each.name, "" if each.rank is None else f"{each.rank}", f"{each.error:.1e}"])
    yield f"The loss and the worst of {len(verdict.gradients)} gradients, against one process:"
    yield from table(rows, left=1)
    if verdict.passed:
        yield f"Passed: all are within {TOLERANCE:g}."
        return
    wrong = sum(each.error > TOLERANCE for each in (*verdict.numbers, *verdict.gradients))
    yield f"FAILED: {wrong} differ by more than {TOLERANCE:g}. Do not train on this layout."


def _run(spec: TrainSpec) -> list[_Step]:
    ranks, timeout = spec.dims.mesh.size, spec.options.timeout
    return launch(functools.partial(_step, spec), ranks, device_type="cpu", timeout=timeout)


def _step(spec: TrainSpec) -> list[_Step]:
    options, device = spec.options, torch.device("cpu")
    trainer = Trainer(spec, dist.get_rank(), device)
    for held in trainer.local_shards:
        _fill(held, options.seed)
    shape = options.batch, spec.seq_len, spec.sizes.vocabulary
    data = RandomRows(*shape, ragged=True, seed=options.seed)
    record = trainer.accumulate_gradients(data, list(range(options.batch)))
    numbers = {"loss": record["loss"]}
    if spec.routed_layers:
        numbers["router loss"] = record["aux_loss"]
    numbers["gradient norm"] = gradient_norm(trainer.local_shards, trainer.mesh, device).item()
    gradients = {
        held.name: (held.part, torch.zeros(held.part.local_shape) if grad is None else grad)
        for held in trainer.local_shards
        for grad in [held.local_grad]
        if held.parameter.requires_grad
    }
    own = _Step(numbers, {name: (part, grad.numpy()) for name, (part, grad) in gradients.items()})
    return together(trainer.mesh, lambda: own)


def _fill(held: LocalShard, seed: int) -> None:
    """Norms, biases and LoRA's B are random too: as 1 and 0 they would hide faults."""
    shape = held.part.shape
    mean, std = (0.5, 0.2) if len(shape) == 1 else (0.0, shape[-1] ** -0.5)

    def draw(block: torch.Tensor, generator: torch.Generator) -> None:
        block.normal_(mean, std, generator=generator)

    fill_random(held.local, held.part, name=held.name, seed=seed, draw=draw)


def _compare(name: str, whole: NDArray[np.float32], ranks: list[_Step], floor: float) -> Difference:
    scale, held = max(float(np.abs(whole).max()), floor), np.zeros(whole.shape, bool)
    differences = []
    for rank, step in enumerate(ranks):
        if name not in step.gradients:
            continue
        part, local = step.gradients[name]
        for box, here in part.boxes():
            held[box.slices] = True
            largest = float(np.abs(local[here.slices] - whole[box.slices]).max())
            differences.append(Difference(name, rank, _relative(largest, scale)))
    if not held.all():
        return Difference(name, None, math.inf)
    return max(differences, key=lambda each: each.error)


def _relative(difference: float, scale: float) -> float:
    error = abs(difference) / max(abs(scale), 1e-30)
    return math.inf if math.isnan(error) else error
