"""What a run says of itself before it starts."""

import collections

from shardwise.train.job.display import say, warn
from shardwise.train.job.run import Run
from shardwise.train.spec import TrainSpec

_RANDOM_IN_TRAINING = ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")


def summarize(run: Run) -> None:
    spec, options, dims = run.spec, run.options, run.spec.dims
    weights = "fresh weights" if run.source.weights is None else "stored weights"
    epochs = run.steps * options.batch / len(run.dataset)
    say(str(run.dataset.report))
    lines = {
        "model": f"{options.model} ({spec.family.model_type}, {weights})",
        "trains": _what_trains(spec),
        "layout": f"{dims} on {run.device_type} in {options.dtype}, "
        f"{dims.micro_batches} x {dims.micro_batch} rows a rank",
        "length": f"{run.steps} steps of {options.batch} rows ({epochs:.3g} epochs), "
        f"peak lr {options.lr:g}",
    }
    for name, text in lines.items():
        say(f"{name:<9} {text}")
    for note in run.eval_dataset.report.notes() if run.eval_dataset else ():
        say(f"held out  {note}")
    for key in _RANDOM_IN_TRAINING:
        if value := getattr(spec.config, key, None):
            warn(f"The model's {key}={value} is turned off: its draws would depend on the layout.")
    if spec.seq_len > (positions := spec.config.max_position_embeddings):
        warn(f"--seq-len {spec.seq_len} is past the model's {positions} positions.")


def _what_trains(spec: TrainSpec) -> str:
    shapes = {name: p.shape for name, p in spec.meta_model().named_parameters()}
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
