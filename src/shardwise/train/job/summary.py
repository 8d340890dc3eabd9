"""What a run says of itself before it starts."""

import collections
import math
from collections.abc import Iterator

from shardwise.console import remark, say, warn
from shardwise.data import Mixture
from shardwise.model.configs import random_settings, setting
from shardwise.model.experts import is_own_experts
from shardwise.model.structure import within
from shardwise.train.job.run import Run
from shardwise.train.spec import TrainSpec
from shardwise.train.start.adapter import ADAPTER_CONFIG

_NOTABLE_SHARE = 0.01


def summarize(run: Run) -> None:
    spec, options, dims = run.spec, run.options, run.spec.dims
    weights = "fresh weights" if run.source.weights is None else "stored weights"
    weights = f"an adapter of {run.source.name}" if run.source.changes.adapter else weights
    epochs = run.steps * options.batch / len(run.dataset)
    for index, part in enumerate(run.dataset.parts):
        say(str(part.report))
        if isinstance(run.dataset, Mixture):
            share = float(run.dataset.shares[index])
            own = share * run.steps * options.batch / len(part)
            say(f"{'share':<9} {share:.1%} of the run's rows, which is {own:.3g} epochs of it")
    rows = "pairs" if spec.pairs else "rows"
    lines = {
        "model": f"{options.model} ({spec.config.model_type}, {weights})",
        "trains": _what_trains(spec),
        "objective": _objective(run),
        "layout": f"{dims} on {run.device_type} in {options.dtype}, "
        f"{dims.micro_batches} x {dims.micro_batch} {rows} a rank",
        "length": f"{run.steps} steps of {options.batch} {rows} ({epochs:.3g} epochs), "
        f"{options.optimizer} at peak lr {options.lr:g}"
        + f", router loss {spec.router_loss:g}"
        * bool(spec.experts),
    }
    for name, text in lines.items():
        say(f"{name:<9} {text}")
    for note in (*spec.findings.notes, *_notes(spec)):
        say(f"note      {note}")
    for line in _validation_lines(run):
        say(line)
    if run.token_names:
        say(f"note      Also trains the rows of {' '.join(run.token_names)}, new to the model.")
    if len(run.dataset) < options.batch:
        warn(
            f"The data is {len(run.dataset)} {rows}, less than one --batch of {options.batch}, so "
            f"each step repeats rows and the run makes {epochs:.3g} epochs. Lower --batch or "
            "--seq-len."
        )
    has_other = run.source.weights and (run.source.weights / ADAPTER_CONFIG).exists()
    if has_other and not run.source.changes.adapter:
        warn(f"The adapter in {options.model} is neither applied nor exported, only its base is.")
    random = {f"model's {key}": value for key, value in random_settings(spec.config).items()}
    if (adapter := run.source.changes.adapter) and adapter.settings.get("lora_dropout"):
        random["adapter's lora_dropout"] = adapter.settings.get("lora_dropout")
    for key, value in random.items():
        warn(f"The {key}={value} is turned off: its draws would depend on the layout.")
    seq_len = run.settings()["seq_len"]
    if 0 < (positions := setting(spec.config, ["max_position_embeddings"])) < seq_len:
        warn(f"--seq-len {seq_len} is past the model's {positions} positions.")


def remark_on_validation(run: Run) -> None:
    for line in _validation_lines(run):
        remark(line)


def _validation_lines(run: Run) -> Iterator[str]:
    for name, dataset in run.validation.items():
        report = dataset.report
        size = f"{report.rows:,} pairs" if report.pairs else f"{report.documents:,} documents"
        yield f"held out  {name}: {size}, with loss on {report.trained_tokens:,} tokens"
        yield from (f"held out  {note}" for note in report.notes())


def _objective(run: Run) -> str:
    options, own = run.options, run.options.own_objective
    if options.is_sft:
        return "the next token's cross-entropy"
    name = (
        getattr(own, "__name__", type(own).__name__) if own else f"DPO, beta {options.dpo_beta:g}"
    )
    return name + f", against {options.reference or 'the starting model'}" * bool(run.reference)


def _notes(spec: TrainSpec) -> Iterator[str]:
    structure, sizes = spec.structure, {name: shape.numel() for name, shape in spec.shapes.items()}
    if structure.towers:
        yield f"Only the text model trains: {', '.join(structure.towers)} will not change."
    unused = set(spec.survey.unused)
    if idle := sum(size for name, size in sizes.items() if structure.key(name) in unused):
        yield f"{idle:,} parameters get no gradient from text, and stay as they are."
    yield from _on_quantization(spec)
    if spec.dims.tp > 1:
        whole = (n for n in sizes if n not in spec.table and not within(n, spec.experts))
        share = sum(map(sizes.__getitem__, whole)) / sum(sizes.values())
        if share >= _NOTABLE_SHARE:
            yield f"{share:.0%} of the parameters are replicated, not split by --tp."
    if spec.dims.cp > 1:
        yield from _on_context(spec)
    if own := [type(m).__name__ for m in spec.meta_model().modules() if is_own_experts(m)]:
        yield f"{own[0]} is outside transformers' experts registry, so its own, slower code runs."
    if spec.router_loss and (own or (spec.routed_layers and not spec.survey.routers)):
        yield "The routers give no logits that Shardwise can read, so there is no balance loss."


def _on_context(spec: TrainSpec) -> Iterator[str]:
    structure, paths = spec.structure, [path for path, _ in spec.meta_model().named_modules()]
    if whole := [path for path in paths if structure.key(path) in spec.own_mixing]:
        names, layers = set(map(structure.in_layer, whole)), set(map(structure.layer_of, whole))
        yield (
            f"--cp saves no memory or time in {', '.join(sorted(names))}, in {len(layers)} of "
            f"{spec.sizes.layers} layers: every rank runs that on whole rows."
            + " --recompute keeps it to one layer at a time."
            * (not spec.options.recompute)
        )
    if spec.survey.attention and 0 < (heads := spec.sizes.heads) < spec.dims.cp * spec.dims.tp:
        yield f"cp x tp is more than the model's {heads} heads, so some ranks idle in attention."


def _on_quantization(spec: TrainSpec) -> Iterator[str]:
    options, sizes = spec.options, {name: shape.numel() for name, shape in spec.shapes.items()}
    if options.held_encoding:
        share = sum(map(sizes.__getitem__, spec.quantized)) / sum(sizes.values())
        name = options.held_encoding.name
        yield f"{share:.0%} of the parameters are held in {name}, and decoded as they are used."
    elif options.stored_quantization:
        yield "The quantized weights are decoded to train. With --lora they would stay as they are."


def _what_trains(spec: TrainSpec) -> str:
    shapes = spec.shapes
    total = sum(shape.numel() for shape in shapes.values())
    frozen = sum(shapes[name].numel() for name in spec.frozen)
    if not (lora := spec.lora):
        return (
            f"{total - frozen:,} of {total:,} parameters" if frozen else f"all {total:,} parameters"
        )
    trained = 0
    names = collections.defaultdict[str, dict[str, None]](dict)
    for weight, projection in lora.targets.items():
        trained += sum(map(math.prod, lora.factor_shapes(weight, shapes[weight]).values()))
        names[projection.block][projection.name] = None
    blocks = " and ".join(f"{block} ({', '.join(its)})" for block, its in names.items())
    return (
        f"{trained:,} LoRA parameters beside {frozen:,} frozen: "
        f"rank {lora.rank}, alpha {lora.alpha:g}, on {blocks}"
    ) + f"; and {total - frozen:,} of the model's own" * (frozen < total)
