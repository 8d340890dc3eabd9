"""What a run is asked to do. Each field is a flag and a key of the config file."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch

from shardwise.errors import UsageError
from shardwise.options import MOST_RANKS, check_ranges, option

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    model: str | None = option(
        None, "A hub name or a checkpoint. A config.json alone gives fresh weights."
    )
    tokenizer: str | None = option(None, "A hub name or folder, if not the model's own.")
    data: tuple[str, ...] = option((), "A file or folder to train on. Repeat for several.")
    out: Path | None = option(None, "The run's folder. Run again on it to resume.")

    steps: int | None = option(
        None, "Length in optimizer steps.", alters_result=True, least=1, most=10**9
    )
    epochs: float | None = option(
        None, "Length in passes over the data (default 1).", least=0, most=10**6
    )
    batch: int = option(
        8, "Rows a step, over all ranks.", alters_result=True, least=1, most=1 << 20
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

    lr: float | None = option(
        None, "Peak learning rate (default 2e-5; with LoRA 2e-4).", alters_result=True, least=0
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
    weight_decay: float = option(
        0.0, "AdamW's decay. Norms and biases are exempt.", alters_result=True, least=0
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

    dp: int | None = option(
        None, "Data-parallel degree (default: the least that fits).", least=1, most=MOST_RANKS
    )
    tp: int = option(1, "Tensor-parallel degree.", least=1, most=MOST_RANKS)
    ep: int = option(
        1, "Expert-parallel degree, within a stage's dp x tp ranks.", least=1, most=MOST_RANKS
    )
    etp: int | None = option(
        None,
        "Ranks that split each expert's width (default: what ep leaves of tp).",
        least=1,
        most=MOST_RANKS,
    )
    pp: int = option(1, "Pipeline stages.", least=1, most=MOST_RANKS)
    stage_layers: tuple[str, ...] = option(
        (), "Layers in each stage, with commas (default: as even as possible)."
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
    stop_at: int | None = option(None, "Save and stop after this step.", least=1)
    time_limit: float | None = option(None, "Save and stop after this many seconds.", least=0)
    timeout: float = option(1800.0, "Seconds that a rank waits for another.", least=1, most=10**9)
    allow_changes: bool = option(False, "Resume even with options that alter the result.")
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = option(
        None, "Dtype of the exported model (default: fp32 with LoRA, else the compute dtype)."
    )

    eval_data: tuple[str, ...] = option((), "Held-out data. Repeat for several files.")
    eval_every: int = option(100, "Steps between held-out losses.", least=1)
    tensorboard: bool = option(False, "Also write TensorBoard events.")

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.steps is not None and self.epochs is not None:
            raise UsageError("--steps and --epochs both give the run's length. Give one of them.")
        if self.epochs == 0:
            raise UsageError("--epochs 0 trains nothing. Give a number above 0.")
        if self.min_lr_ratio > 1:
            raise UsageError(f"--min-lr-ratio {self.min_lr_ratio} must be at most 1.")
        if not self.lora and (
            self.lora_alpha is not None or self.lora_targets or not self.lora_tokens
        ):
            raise UsageError(
                "--lora-alpha, --lora-targets and --no-lora-tokens need a rank. Add --lora RANK."
            )

    @property
    def dtype_name(self) -> str:
        """`dtype`, or the CPU's default where no device has been chosen."""
        return self.dtype or "fp32"

    def result_settings(self) -> dict[str, Any]:
        """The options that the trajectory depends on, as JSON holds them."""
        chosen = (each.name for each in fields(self) if each.metadata["alters_result"])
        values = {name: getattr(self, name) for name in chosen}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


def comma_separated(values: tuple[str, ...]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]
