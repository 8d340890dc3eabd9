"""A rehearsal: one step under a layout, on CPU processes, against transformers' own."""

import dataclasses
import functools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise.parallel.state import gradient_norm
from shardwise.plan.ranking.request import DEGREES
from shardwise.plan.report import table
from shardwise.tensor.comm.together import together
from shardwise.train.job.processes.launch import launch
from shardwise.train.spec import TrainSpec
from shardwise.train.start.initial import fill_parameters, load_buffers
from shardwise.train.trainer import Trainer
from shardwise.train.trials.comparison import (
    TOLERANCE,
    Step,
    Verdict,
    compare,
    expected_step,
    starting_tensors,
)
from shardwise.train.trials.rows import RandomRows

_SHOWN = 5


def rehearse(spec: TrainSpec) -> dict[str, Verdict]:
    """By judge. transformers has no balance loss like ours, so one process judges that."""
    plain = spec.under(dataclasses.replace(spec.options, router_loss=0.0))
    with tempfile.TemporaryDirectory(prefix="shardwise-") as name:
        folder = Path(name)
        expected = expected_step(plain, rows_of(spec), folder)
        if not spec.routed_layers:
            return {"transformers": compare(_run(folder, plain)[0], expected)}
        without, balanced = _run(folder, plain, spec)
        ((alone,),) = _run(folder, _on_one_process(spec))
    return {"transformers": compare(without, expected), "one process": compare(balanced, alone)}


def describe(spec: TrainSpec) -> str:
    sizes, dims = spec.sizes, spec.dims
    heads = f", {sizes.heads} heads ({sizes.kv_heads} KV)" * bool(spec.survey.attention)
    experts = f", {sizes.experts} experts (top {sizes.top_k})" * bool(sizes.experts)
    return (
        f"Rehearsing {dims} in fp32 on the CPU, with {spec.options.batch} rows of "
        f"{spec.seq_len} tokens.\nThe shrunken {spec.config.model_type} has "
        f"{sizes.layers} layers of width {sizes.hidden}{heads}{experts}."
    ) + "".join(f"\n{note}" for note in spec.findings.notes)


def report(verdicts: Mapping[str, Verdict]) -> Iterator[str]:
    for judge, verdict in verdicts.items():
        rows = [["", "rank", "relative difference"]]
        for each in (*verdict.numbers, *verdict.gradients[:_SHOWN]):
            rank = "" if each.rank is None else f"{each.rank}"
            rows.append([each.name, rank, f"{each.error:.1e}"])
        yield f"The loss and the worst of {len(verdict.gradients)} gradients, against {judge}:"
        yield from table(rows, left=1)
    if wrong := sum(len(verdict.wrong) for verdict in verdicts.values()):
        yield f"FAILED: {wrong} differ by more than {TOLERANCE:g}. Do not train on this layout."
    else:
        yield f"Passed: all are within {TOLERANCE:g}."


def rows_of(spec: TrainSpec) -> RandomRows:
    shape = spec.options.batch, spec.seq_len, spec.sizes.vocabulary
    return RandomRows(*shape, packed=spec.paths.packing != "off", seed=spec.options.seed)


def _on_one_process(spec: TrainSpec) -> TrainSpec:
    options = dataclasses.replace(
        spec.options,
        **dict.fromkeys(DEGREES, 1),  # type: ignore[arg-type]
        etp=None,
        stage_layers=(),
        micro_batch=spec.options.batch,
        sequence_parallel=False,
        recompute=False,
    )
    return spec.under(options)


def _run(folder: Path, *specs: TrainSpec) -> list[list[Step]]:
    ranks, timeout = specs[0].dims.mesh.size, specs[0].options.timeout
    work = functools.partial(_each_step, folder, specs)
    return launch(work, ranks, device_type="cpu", timeout=timeout)


def _each_step(folder: Path, specs: tuple[TrainSpec, ...]) -> list[list[Step]]:
    return [take_step(spec, folder) for spec in specs]


def take_step(spec: TrainSpec, folder: Path) -> list[Step]:
    """Every rank calls it, and gets every rank's result."""
    device, tensors = torch.device("cpu"), starting_tensors(spec, folder)
    trainer = Trainer(spec, dist.get_rank(), device)
    fill_parameters(trainer.local_shards, tensors)
    load_buffers(trainer.stages, tensors)
    record = trainer.accumulate_gradients(rows_of(spec), list(range(spec.options.batch)))
    numbers = {"loss": record["loss"]}
    if spec.routed_layers:
        numbers["router loss"] = record["aux_loss"]
    numbers["gradient norm"] = gradient_norm(trainer.local_shards, trainer.mesh, device).item()
    own = Step.of(numbers, trainer.local_shards)
    return together(trainer.mesh, lambda: own)
