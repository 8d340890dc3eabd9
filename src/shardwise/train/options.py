"""What a run is asked to do. Each field is a flag and a key of the config file."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import torch

from shardwise.checkpoint.hf.quantization import Quantization
from shardwise.errors import UsageError, did_you_mean
from shardwise.ops.quantized import ENCODINGS, Encoding
from shardwise.options import MOST_RANKS, check_ranges, flags_of, option

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TRACKERS = ("tensorboard", "wandb", "mlflow", "trackio")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    model: str | None = option(
        None, "A hub name, a checkpoint or a PEFT adapter. A config.json alone gives fresh weights."
    )
    base: str | None = option(None, "An adapter's base model, if not where the adapter says.")
    tokenizer: str | None = option(None, "A hub name or folder, if not the model's own.")
    data: tuple[str, ...] = option(
        (), "A file, a folder or a hub data set (NAME or NAME:SPLIT). Repeat for several."
    )
    data_weights: tuple[str, ...] = option(
        (), "Each --data's share of the rows, with commas (default: by size)."
    )
    out: Path | None = option(None, "The run's folder. Run again on it to resume.")

    steps: int | None = option(
        None, "Length in optimizer steps.", alters_result=True, least=1, most=10**9
    )
    epochs: float | None = option(
        None, "Length in passes over the data (default 1).", least=0, most=10**6
    )
    batch: int = option(
        8,
        "Rows a step, or preference pairs, over all ranks.",
        alters_result=True,
        least=1,
        most=1 << 20,
    )
    seed: int = option(
        0, "Seeds batch order and fresh weights.", alters_result=True, least=0, most=2**64 - 1
    )
    dtype: Literal["fp32", "bf16"] | None = option(
        None,
        "Compute dtype (default: bf16 on a GPU that has it, else fp32; a run keeps its own). "
        "Trained weights and their optimizer stay fp32.",
        alters_result=True,
    )

    objective: Literal["sft", "dpo"] = option(
        "sft", "Next-token loss, or DPO on preference pairs.", alters_result=True
    )
    dpo_beta: float = option(
        0.1, "How closely DPO keeps to the reference.", alters_result=True, least=1e-30
    )
    reference: str | None = option(
        None, "The model that an objective compares with (default for dpo: --model)."
    )
    own_objective: Callable[..., Any] | None = None
    """What `sw.train` was given as its objective, if that is a function."""

    optimizer: Literal["adamw", "muon"] = option(
        "adamw", "muon takes the layers' matrices, and AdamW the rest.", alters_result=True
    )
    lr: float | None = option(
        None,
        "Peak learning rate (default 2e-5, and for dpo 1e-6; with LoRA ten times that).",
        alters_result=True,
        least=0,
    )
    warmup: int | None = option(
        None, "Steps of linear warm-up (default 3% of the run).", alters_result=True, least=0
    )
    schedule: Literal["cosine", "linear", "constant"] = option(
        "cosine", "How the learning rate falls after the warm-up.", alters_result=True
    )
    min_lr_ratio: float = option(
        0.1, "The last step's share of the peak learning rate.", alters_result=True, least=0
    )
    beta1: float = option(0.9, "AdamW's first beta.", alters_result=True, least=0, below=1)
    beta2: float = option(0.999, "AdamW's second beta.", alters_result=True, least=0, below=1)
    eps: float = option(1e-8, "AdamW's epsilon.", alters_result=True, least=1e-30)
    muon_momentum: float = option(0.95, "Muon's momentum.", alters_result=True, least=0, below=1)
    weight_decay: float = option(
        0.0, "Decoupled decay. Norms and biases are exempt.", alters_result=True, least=0
    )
    clip: float = option(1.0, "Largest gradient norm; 0 for no limit.", alters_result=True, least=0)
    router_loss: float | None = option(
        None,
        "Weight of the router's balance loss (default: the model's router_aux_loss_coef).",
        alters_result=True,
        least=0,
    )

    lora: int = option(
        0, "LoRA rank; 0 trains every weight.", alters_result=True, least=0, most=1 << 14
    )
    lora_alpha: float | None = option(
        None,
        "The update is scaled by alpha / rank (default 2 x rank).",
        alters_result=True,
        least=0,
    )
    lora_targets: tuple[str, ...] = option(
        (),
        "attention, mlp, experts, or names such as q_proj, with commas (default: all).",
        alters_result=True,
    )
    lora_tokens: bool = option(
        True, "With LoRA, also train the rows of special tokens that the model never learned."
    )
    quantize: Literal["nf4", "mxfp4", "int4", "fp8"] | None = option(
        None, "With LoRA, hold the layers' frozen matrices in this encoding.", alters_result=True
    )
    stored_quantization: Quantization | None = None
    """How the model comes, by its configuration."""
    freeze: tuple[str, ...] = option(
        (), "What does not train, with commas: embedding, head, or names such as layers.0-7."
    )
    unfreeze: tuple[str, ...] = option(
        (), "What trains whole beside LoRA, or in spite of --freeze. Named in the same way."
    )
    add_tokens: tuple[str, ...] = option(
        (), "A token to add to the tokenizer and the model. Repeatable.", alters_result=True
    )

    dp: int | None = option(
        None, "Data-parallel degree (default: the least that fits).", least=1, most=MOST_RANKS
    )
    replicas: int = option(
        1, "Groups of dp ranks that each hold all the weights (HSDP).", least=1, most=MOST_RANKS
    )
    cp: int = option(
        1, "Context-parallel degree: ranks that split each row's tokens.", least=1, most=MOST_RANKS
    )
    tp: int = option(1, "Tensor-parallel degree.", least=1, most=MOST_RANKS)
    ep: int = option(
        1, "Expert-parallel degree, within a stage's dp x cp x tp ranks.", least=1, most=MOST_RANKS
    )
    etp: int | None = option(
        None,
        "Ranks that split each expert's width (default: what ep leaves of tp).",
        least=1,
        most=MOST_RANKS,
    )
    pp: int = option(1, "Pipeline-parallel degree.", least=1, most=MOST_RANKS)
    vp: int = option(
        1, "Stages that each pipeline rank holds, interleaved.", least=1, most=MOST_RANKS
    )
    stage_layers: tuple[str, ...] = option(
        (), "Layers in each of the pp x vp stages, with commas (default: as even as possible)."
    )
    sequence_parallel: bool = option(False, "Also split activations between blocks over tp.")
    micro_batch: int | None = option(
        None, "Rows a rank takes at once (default: up to 4096 tokens).", least=1
    )
    recompute: bool = option(False, "Recompute each layer in backward, to save memory.")
    attention: Literal["sdpa", "shardwise"] = option(
        "sdpa", "Has no effect: both choices run the same fused attention."
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto takes CUDA when present.")

    save_every: int = option(500, "Steps between checkpoints.", least=1)
    keep: int = option(2, "Checkpoints to keep.", least=1)
    background_save: bool | None = option(
        None, "Write checkpoints while training goes on (default: unless there are callbacks)."
    )
    stop_at: int | None = option(None, "Save and stop after this step.", least=1)
    time_limit: float | None = option(None, "Save and stop after this many seconds.", least=0)
    timeout: float = option(1800.0, "Seconds that a rank waits for another.", least=1, most=10**9)
    allow_changes: bool = option(False, "Resume even with options that alter the result.")
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "Dtype of the exported model (default: fp32 with LoRA, else the compute dtype)."
    )

    merge: bool | None = option(
        None,
        "With LoRA, export the merged model as well as the adapter (default: unless quantized).",
    )

    eval_data: tuple[str, ...] = option((), "A validation set, given like --data. Repeatable.")
    eval_split: float | None = option(
        None, "Validate on this share of --data, or from 1 up on this many samples.", least=0
    )
    eval_every: int = option(100, "Steps between validation losses.", least=1)
    keep_best: bool = option(
        False, "Keep the checkpoint with the lowest validation loss, and export that one."
    )

    tracker: tuple[str, ...] = option((), f"Also log to these, with commas: {', '.join(TRACKERS)}.")
    project: str | None = option(None, "The trackers' project or experiment (default: shardwise).")
    run_name: str | None = option(None, "The run's name in the trackers (default: its folder's).")
    tensorboard: bool = option(False, "The same as --tracker tensorboard.")

    is_evaluation: bool = False
    """Whether the model is only scored, so that no weight needs a master copy or moments."""

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.steps is not None and self.epochs is not None:
            raise UsageError("--steps and --epochs both give the run's length. Give one of them.")
        if self.epochs == 0:
            raise UsageError("--epochs 0 trains nothing. Give a number above 0.")
        if self.min_lr_ratio > 1:
            raise UsageError(f"--min-lr-ratio {self.min_lr_ratio} must be at most 1.")
        if (split := self.eval_split) is not None and (not split or (split > 1 and split % 1)):
            raise UsageError(f"--eval-split {split:g} must be a share below 1, or a whole number.")
        if self.keep_best and not (self.eval_data or self.eval_split):
            raise UsageError(
                "--keep-best needs a validation loss. Add --eval-data or --eval-split."
            )
        if self.reference and self.is_sft:
            raise UsageError("--reference has no effect on sft. Add --objective dpo.")
        for name in (name for name in self.trackers if name not in TRACKERS):
            hint = did_you_mean(name, TRACKERS)
            raise UsageError(f"--tracker {name!r} is none of {', '.join(TRACKERS)}.{hint}")
        if "" in map(str.strip, self.add_tokens):
            raise UsageError("--add-tokens is blank. Give the token's text.")
        self.mixing_weights()

    @property
    def is_sft(self) -> bool:
        return self.objective == "sft" and self.own_objective is None

    @property
    def held_encoding(self) -> Encoding | None:
        """Of the frozen matrices. Without LoRA, a quantized model trains from decoded weights."""
        if not (self.lora or self.is_evaluation):
            return None
        stored = self.stored_quantization
        return stored.encoding if stored else ENCODINGS.get(self.quantize or "")

    @property
    def merges(self) -> bool:
        """Whether the export has a whole model."""
        return not self.held_encoding if self.merge is None else self.merge

    @property
    def trackers(self) -> list[str]:
        names = [name.lower() for name in comma_separated(self.tracker)]
        return list(dict.fromkeys(names + ["tensorboard"] * self.tensorboard))

    def mixing_weights(self) -> list[Fraction]:
        weights = [_weight(text) for text in comma_separated(self.data_weights)]
        if weights and self.data and len(weights) != len(self.data):
            raise UsageError(
                f"--data-weights has {len(weights)} weights for {len(self.data)} --data. Give one "
                "for each, in their order, with a point for decimals."
            )
        return weights

    @property
    def dtype_name(self) -> str:
        """`dtype`, or the CPU's default where no device has been chosen."""
        return self.dtype or "fp32"

    def result_settings(self) -> dict[str, Any]:
        """The options that the trajectory depends on, as JSON holds them."""
        chosen = (each.name for each in flags_of(self) if each.metadata["alters_result"])
        values = {name: getattr(self, name) for name in chosen}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


def comma_separated(values: tuple[str, ...]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def _weight(text: str) -> Fraction:
    """Exact, so that 7,3 and 0.7,0.3 give the same batches."""
    with contextlib.suppress(ValueError):
        if 1e-9 <= float(number := text.removesuffix("%")) <= 1e15:
            return Fraction(number) / (100 if number != text else 1)
    raise UsageError(f"--data-weights has {text!r}, but each must be a number from 1e-9 to 1e15.")
