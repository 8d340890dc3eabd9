"""From options to a run. The cheapest refusals come first, and the weights are fetched last."""

import dataclasses
import datetime
import math
import os
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from shardwise import compat
from shardwise.console import warn
from shardwise.data import DataOptions
from shardwise.data.chat.tokenizer import find_template
from shardwise.data.read.sources import names_dataset
from shardwise.errors import UsageError, require
from shardwise.model.configs import setting
from shardwise.options import flag
from shardwise.paths import expanded
from shardwise.train.job.checkpoints.restoring import newest_state
from shardwise.train.job.folder import RunFolder
from shardwise.train.job.inputs.assets import make_assets
from shardwise.train.job.inputs.datasets import Datasets, InMemory, load_datasets, sources_of
from shardwise.train.job.inputs.model import StartingModel, find_reference
from shardwise.train.job.inputs.unlearned import unlearned_tokens
from shardwise.train.job.processes.launch import check_process_count, warm_up
from shardwise.train.job.run import Run, as_stored, starting_tensors
from shardwise.train.options import TrainOptions
from shardwise.train.own_code import fingerprint
from shardwise.train.spec import TrainSpec
from shardwise.train.start.changes import Changes
from shardwise.train.token_rows import MOST_TOKENS
from shardwise.train.trials.trial import tried_spec, tried_with_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_WARMUP_SHARE = 0.03
# Every rank holds the whole batch's ids, labels and positions, at 25 bytes a token.
_MOST_BATCH_TOKENS = 1 << 28
# By objective, of full training and of LoRA.
_LEARNING_RATES = {"sft": (2e-5, 2e-4), "dpo": (1e-6, 1e-5)}


def prepare_run(
    options: TrainOptions,
    data_options: DataOptions,
    world_size: int | None,
    in_memory: InMemory | None = None,
) -> Run:
    """Only reads the run's folder, so a refusal leaves no trace. `world_size` is torchrun's."""
    _check_options(options, data_options, world_size, in_memory or {})
    folder, state, device_type = (
        RunFolder(expanded(options.out or "").absolute()),
        {},
        _choose_device(options),
    )
    if not options.is_evaluation:
        folder.check_usable()
        state = newest_state(folder) or {}
    dtype = options.dtype or state.get("settings", {}).get("dtype") or _best_dtype(device_type)
    model = StartingModel(dataclasses.replace(options, dtype=dtype))
    spec = model.narrowed(tried_spec(model.config, model.options, data_options.seq_len, world_size))
    _check_positions(spec)
    _check_fsdp(spec)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if world_size else spec.dims.mesh.size
    _check_gpus(device_type, local_ranks)
    if local_ranks > 1 and not world_size:
        check_process_count(local_ranks)
        warm_up()

    if model.origin.is_local:
        model.check_fits()
    date = data_options.date or state.get("date") or datetime.date.today().isoformat()
    data_options = dataclasses.replace(
        data_options,
        date=date,
        pack=data_options.pack and spec.paths.packing != "off",
        objective="own" if options.own_objective else options.objective,
    )
    tokenizer = model.tokenizer
    datasets = load_datasets(options, data_options, tokenizer, in_memory or {})
    _check_ids(spec, datasets)
    spec = spec.with_pairs(world_size) if datasets.train.pairs else spec

    if not model.origin.is_local:
        model.check_fits()
    template = data_options.chat_template and find_template(tokenizer, data_options.chat_template)
    reports = [part.report for part in datasets.train.parts]
    stop_ids = list(dict.fromkeys(id_ for report in reports for id_ in report.stop_ids))
    if spec.lora and spec.token_modules and not options.is_evaluation:
        other = template or (model.options.tokenizer and tokenizer.chat_template)
        added = sorted({id_ for report in reports for id_ in report.added_ids})
        found = unlearned_tokens(model.origin, spec, tokenizer, added, str(other or ""))
        spec = _with_tokens(spec, tokenizer, sorted({*found, *model.changes.tokens}), state)
    stay_frozen = spec.token_modules and not (spec.lora and spec.options.lora_tokens)
    if model.changes.new_tokens and stay_frozen and not options.is_evaluation:
        warn(f"The added tokens' rows in {' and '.join(spec.token_modules)} are frozen.")
    spec = _with_defaults(spec, len(datasets.train))
    source = model.origin.source(make_assets(model, spec, template, stop_ids), model.changes)
    spec, reference = as_stored(spec, source), find_reference(model, source)
    assert spec.options.steps
    # These refuse what does not fit.
    if model.changes != Changes():
        starting_tensors(spec, source)
    if spec.quantized and reference:
        starting_tensors(spec, reference)
    return Run(
        spec,
        source,
        reference,
        datasets.train,
        datasets.validation,
        folder,
        device_type,
        date,
        spec.options.steps,
        tuple(tokenizer.convert_ids_to_tokens(list(spec.lora.tokens))) if spec.lora else (),
        options.own_objective and fingerprint(options.own_objective),
    )


def _check_options(
    options: TrainOptions, data_options: DataOptions, world_size: int | None, in_memory: InMemory
) -> None:
    """What can be refused without loading anything."""
    required = {"model": "NAME_OR_DIR", "data": "FILE", "out": "DIR"}
    for name, what in required.items():
        if not getattr(options, name) and (name == "model" or not options.is_evaluation):
            raise UsageError(f"--{name} {what} is required, as a flag or in the config file.")
    for name in ("data", "eval_data"):
        for path in (x for x in sources_of(options, name, in_memory) if isinstance(x, str)):
            # Path's `exists` raises on a long name.
            if not (os.path.exists(expanded(path)) or names_dataset(path)):  # noqa: PTH110
                hint = ' A text goes in a row, as in {"text": ...}.' * (" " in path)
                raise UsageError(
                    f"{flag(name)} {path:.300} does not exist. Give a file, a folder or a hub data "
                    f"set.{hint}"
                )
    for name in options.trackers:
        require(name, name, f"--tracker {name}")
    if options.batch * data_options.seq_len > _MOST_BATCH_TOKENS:
        raise UsageError(
            f"--batch {options.batch} of --seq-len {data_options.seq_len} is past the limit of "
            f"{_MOST_BATCH_TOKENS:,} tokens a step."
        )
    if not world_size:
        check_process_count((options.dp or 1) * options.cp * options.tp * options.pp)


def _check_positions(spec: TrainSpec) -> None:
    """A table of learned positions has no rows past its end."""
    most = setting(spec.config, ["max_position_embeddings", "max_target_positions"])
    model = spec.meta_model()
    tables = set(model.modules()) - {model.get_input_embeddings()}
    # Some tables start with a row or two for padding.
    is_learned = any(isinstance(m, nn.Embedding) and 0 <= len(m.weight) - most <= 2 for m in tables)
    if 0 < most < spec.seq_len and is_learned:
        raise UsageError(
            f"--seq-len {spec.seq_len} is past the {most} positions that this model has learned "
            f"embeddings for. Use --seq-len {most} or less."
        )


def _check_fsdp(spec: TrainSpec) -> None:
    dims = spec.dims
    is_sharded = dims.shards > 1 or (spec.experts and dims.expert_shards > 1)
    if spec.options.held_encoding and is_sharded and not compat.FSDP_TAKES_INTEGERS:
        raise UsageError(
            f"FSDP2 cannot shard quantized weights in torch {torch.__version__}. Install torch "
            "2.12 or later, or shard nothing with it: no --cp, and as many --replicas as --dp."
        )


def _choose_device(options: TrainOptions) -> str:
    if options.device == "auto":
        return "cuda" if torch.cuda.device_count() else "cpu"
    return options.device


def _best_dtype(device_type: str) -> Literal["fp32", "bf16"]:
    on_gpu = device_type == "cuda" and torch.cuda.device_count() > 0
    return "bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def _check_gpus(device_type: str, local_ranks: int) -> None:
    if device_type == "cuda" and (gpus := torch.cuda.device_count()) < local_ranks:
        raise UsageError(
            f"This layout needs {local_ranks} GPUs on this machine, but torch sees {gpus}. "
            "Lower the degrees, or rehearse with --device cpu."
        )


def _check_ids(spec: TrainSpec, datasets: Datasets) -> None:
    if (highest := max(each.max_token_id for each in datasets.all)) >= spec.sizes.vocabulary:
        raise UsageError(
            f"The data holds token id {highest}, but the model's vocab_size is "
            f"{spec.sizes.vocabulary}. Use the model's own tokenizer, with --add-tokens for any "
            "that it lacks, or a larger vocab_size."
        )


def _with_tokens(
    spec: TrainSpec,
    tokenizer: "PreTrainedTokenizerBase",
    unlearned: list[int],
    state: dict[str, Any],
) -> TrainSpec:
    """What trains cannot change within a run, so a resumed one keeps the tokens that it had."""
    unlearned = [id_ for id_ in unlearned if id_ < spec.sizes.vocabulary]
    if not spec.options.lora_tokens:
        return spec
    if state:
        tokens, reason = (
            state["settings"].get("lora_tokens", []),
            "the run was started without them",
        )
    else:
        tokens, reason = unlearned[:MOST_TOKENS], f"at most {MOST_TOKENS} can train"
    try:
        spec = tried_with_tokens(spec, tokens) if tokens else spec
    except UsageError:
        if state:
            raise
        tokens, reason = [], "this model's embedding or head does not let single rows train"
    if frozen := [id_ for id_ in unlearned if id_ not in tokens]:
        names = " ".join(tokenizer.convert_ids_to_tokens(frozen[:5])) + " ..." * (len(frozen) > 5)
        warn(
            f"The model has never learned {names}, and LoRA leaves their rows frozen, since "
            f"{reason}. It may not learn to write them, or to stop. --unfreeze embedding,head "
            "trains every row."
        )
    return spec


def _with_defaults(spec: TrainSpec, rows: int) -> TrainSpec:
    options, lora = spec.options, spec.lora
    steps = options.steps or math.ceil((options.epochs or 1) * rows / options.batch)
    options = dataclasses.replace(
        options,
        steps=steps,
        epochs=None,
        lr=_LEARNING_RATES[options.objective][bool(lora)] if options.lr is None else options.lr,
        warmup=math.ceil(_WARMUP_SHARE * steps) if options.warmup is None else options.warmup,
        router_loss=spec.router_loss,
        lora_alpha=lora.alpha if lora else None,
        lora_targets=tuple(sorted({p.path for p in lora.targets.values()})) if lora else (),
        export_dtype=options.export_dtype or ("fp32" if lora else options.dtype),
    )
    return dataclasses.replace(spec, options=options)
