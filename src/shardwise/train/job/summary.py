"""What a run says of itself before it starts."""

import collections
from collections.abc import Iterator

from shardwise.console import say, warn
from shardwise.model.configs import random_settings, setting
from shardwise.model.experts import is_own_experts
from shardwise.model.structure import within
from shardwise.train.job.run import Run
from shardwise.train.spec import TrainSpec

_NOTABLE_SHARE = 0.01


def summarize(run: Run) -> None:
    spec, options, dims = run.spec, run.options, run.spec.dims
    weights = "fresh weights" if run.source.weights is None else "stored weights"
    epochs = run.steps * options.batch / len(run.dataset)
    say(str(run.dataset.report))
    lines = {
        "model": f"{options.model} ({spec.config.model_type}, {weights})",
        "trains": _what_trains(spec),
        "layout": f"{dims} on {run.device_type} in {options.dtype}, "
        f"{dims.micro_batches} x {dims.micro_batch} rows a rank",
        "length": f"{run.steps} steps of {options.batch} rows ({epochs:.3g} epochs), "
        f"peak lr {options.lr:g}" + f", router loss {spec.router_loss:g}" * bool(spec.experts),
    }
    for name, text in lines.items():
        say(f"{name:<9} {text}")
    for note in (*spec.findings.notes, *_notes(spec)):
        say(f"note      {note}")
    for note in run.eval_dataset.report.notes() if run.eval_dataset else ():
        say(f"held out  {note}")
    if run.token_names:
        say(f"note      Also trains the rows of {' '.join(run.token_names)}, new to the model.")
    if (rows := len(run.dataset)) < options.batch:
        warn(
            f"The data is {rows} rows, less than one --batch of {options.batch}, so each step "
            f"repeats rows and the run makes {epochs:.3g} epochs. Lower --batch or --seq-len."
        )
    if run.source.weights and (run.source.weights / "adapter_config.json").exists():
        warn(f"The adapter in {options.model} is neither applied nor exported, only its base is.")
    for key, value in random_settings(spec.config).items():
        warn(f"The model's {key}={value} is turned off: its draws would depend on the layout.")
    if 0 < (positions := setting(spec.config, ["max_position_embeddings"])) < spec.seq_len:
        warn(f"--seq-len {spec.seq_len} is past the model's {positions} positions.")


def _notes(spec: TrainSpec) -> Iterator[str]:
    structure, sizes = spec.structure, {name: shape.numel() for name, shape in spec.shapes.items()}
    if structure.towers:
        yield f"Only the text model trains: {', '.join(structure.towers)} will not change."
    unused = set(spec.survey.unused)
    if idle := sum(size for name, size in sizes.items() if structure.key(name) in unused):
        yield f"{idle:,} parameters get no gradient from text, and stay as they are."
    if spec.dims.tp > 1:
        whole = (n for n in sizes if n not in spec.table and not within(n, spec.experts))
        share = sum(map(sizes.__getitem__, whole)) / sum(sizes.values())
        if share >= _NOTABLE_SHARE:
            yield f"{share:.0%} of the parameters are replicated, not split by --tp."
    if own := [type(m).__name__ for m in spec.meta_model().modules() if is_own_experts(m)]:
        yield f"{own[0]} is outside transformers' experts registry, so its own, slower code runs."
    if spec.router_loss and (own or (spec.routed_layers and not spec.survey.routers)):
        yield "The routers give no logits that Shardwise can read, so there is no balance loss."


def _what_trains(spec: TrainSpec) -> str:
    shapes = spec.shapes
    total = sum(shape.numel() for shape in shapes.values())
    if not (lora := spec.lora):
        return f"all {total:,} parameters"
    trained = 0
    names = collections.defaultdict[str, dict[str, None]](dict)
    for weight, projection in lora.targets.items():
        shape = shapes[weight]
        trained += shape[:-2].numel() * lora.rank * (shape[-2] + shape[-1])
        names[projection.block][projection.name] = None
    blocks = " and ".join(f"{block} ({', '.join(its)})" for block, its in names.items())
    return (
        f"{trained:,} LoRA parameters beside {total:,} frozen: "
        f"rank {lora.rank}, alpha {lora.alpha:g}, on {blocks}"
    )
