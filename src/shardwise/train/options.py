"""What a run is asked to do. Each field is a flag and a key of the config file."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import torch

from shardwise.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _option(
    default: Any,
    help: str,
    *,
    alters_result: bool = False,
    least: float | None = None,
    below: float = math.inf,
) -> Any:
    metadata = {"help": help, "alters_result": alters_result, "least": least, "below": below}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    model: str | None = _option(
        None, "A hub name or a checkpoint. A config.json alone gives fresh weights."
    )
    tokenizer: str | None = _option(None, "A hub name or folder, if not the model's own.")
    data: tuple[str, ...] = _option((), "A file or folder to train on. Repeat for several.")
    out: Path | None = _option(None, "The run's folder. Run again on it to resume.")

    steps: int | None = _option(None, "Length in optimizer steps.", alters_result=True, least=1)
    epochs: float | None = _option(None, "Length in passes over the data (default 1).", least=0)
    batch: int = _option(8, "Rows a step, over all ranks.", alters_result=True, least=1)
    seed: int = _option(0, "Seeds batch order and fresh weights.", alters_result=True, least=0)
    dtype: Literal["fp32", "bf16"] = _option(
        "fp32", "Compute dtype. Trained weights and their optimizer stay fp32.", alters_result=True
    )

    lr: float | None = _option(
        None, "Peak learning rate (default 2e-5; with LoRA 2e-4).", alters_result=True, least=0
    )
    warmup: int | None = _option(
        None, "Steps of linear warm-up (default 3% of the run).", alters_result=True, least=0
    )
    schedule: Literal["cosine", "linear", "constant"] = _option(
        "cosine", "How the learning rate falls after the warm-up.", alters_result=True
    )
    min_lr_ratio: float = _option(
        0.1, "The last step's share of the peak learning rate.", alters_result=True, least=0
    )
    beta1: float = _option(0.9, "AdamW's first beta.", alters_result=True, least=0, below=1)
    beta2: float = _option(0.999, "AdamW's second beta.", alters_result=True, least=0, below=1)
    eps: float = _option(1e-8, "AdamW's epsilon.", alters_result=True, least=1e-30)
    weight_decay: float = _option(
        0.0, "AdamW's decay. Norms and biases are exempt.", alters_result=True, least=0
    )
    clip: float = _option(
        1.0, "Largest gradient norm; 0 for no limit.", alters_result=True, least=0
    )
    router_loss: float | None = _option(
        None,
        "Weight of the router's balance loss (default: the model's router_aux_loss_coef).",
        alters_result=True,
        least=0,
    )

    lora: int = _option(0, "LoRA rank; 0 trains every weight.", alters_result=True, least=0)
    lora_alpha: float | None = _option(
        None,
        "The update is scaled by alpha / rank (default 2 x rank).",
        alters_result=True,
        least=0,
    )
    lora_targets: tuple[str, ...] = _option(
        (),
        "attention, mlp, experts, or names such as q_proj, with commas (default: all).",
        alters_result=True,
    )

    dp: int | None = _option(None, "Data-parallel degree (default: the least that fits).", least=1)
    tp: int = _option(1, "Tensor-parallel degree.", least=1)
    ep: int = _option(1, "Expert-parallel degree, within a stage's dp x tp ranks.", least=1)
    etp: int | None = _option(
        None, "Ranks that split each expert's width (default: what ep leaves of tp).", least=1
    )
    pp: int = _option(1, "Pipeline stages.", least=1)
    stage_layers: tuple[str, ...] = _option(
        (), "Layers in each stage, with commas (default: as even as possible)."
    )
    sequence_parallel: bool = _option(False, "Also split activations between blocks over tp.")
    micro_batch: int | None = _option(
        None, "Rows a rank takes at once (default: up to 4096 tokens).", least=1
    )
    recompute: bool = _option(False, "Recompute each layer in backward, to save memory.")
    attention: Literal["sdpa", "shardwise"] = _option(
        "sdpa", "PyTorch's fused attention, or matmuls around our softmax."
    )
    device: Literal["auto", "cpu", "cuda"] = _option("auto", "auto takes CUDA when present.")

    save_every: int = _option(500, "Steps between checkpoints.", least=1)
    keep: int = _option(2, "Checkpoints to keep.", least=1)
    stop_at: int | None = _option(None, "Save and stop after this step.", least=1)
    time_limit: float | None = _option(None, "Save and stop after this many seconds.", least=0)
    timeout: float = _option(1800.0, "Seconds that a rank waits for another.", least=1)
    allow_changes: bool = _option(False, "Resume even with options that alter the result.")
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = _option(
        None, "Dtype of the exported model (default: fp32 with LoRA, else the compute dtype)."
    )

    eval_data: tuple[str, ...] = _option((), "Held-out data. Repeat for several files.")
    eval_every: int = _option(100, "Steps between held-out losses.", least=1)
    tensorboard: bool = _option(False, "Also write TensorBoard events.")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, least, below = getattr(self, option.name), *_bounds(option.metadata)
            if value is not None and least is not None and not least <= value < below:
                rule = f"at least {least:g}" + (f" and below {below:g}" if below < math.inf else "")
                raise UsageError(f"{flag(option.name)} {value} must be a finite number, {rule}.")
        if self.steps is not None and self.epochs is not None:
            raise UsageError("--steps and --epochs both give the run's length. Give one of them.")
        if self.epochs == 0:
            raise UsageError("--epochs 0 trains nothing. Give a number above 0.")
        if self.min_lr_ratio > 1:
            raise UsageError(f"--min-lr-ratio {self.min_lr_ratio} must be at most 1.")
        if not self.lora and (self.lora_alpha is not None or self.lora_targets):
            raise UsageError("--lora-alpha and --lora-targets need a rank. Add --lora RANK.")

    def result_settings(self) -> dict[str, Any]:
        """The options that the trajectory depends on, as JSON holds them."""
        chosen = (option.name for option in fields(self) if option.metadata["alters_result"])
        values = {name: getattr(self, name) for name in chosen}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def comma_separated(values: tuple[str, ...]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def _bounds(metadata: Any) -> tuple[float | None, float]:
    return metadata["least"], metadata["below"]
