"""What every format is read into, and written from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.architecture import EMBEDDING, HEAD, Architecture, halves_from_pairs
from shardwise.checkpoint.engine.computed import Cast, Merged, PlusOne, Reordered, with_rows
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.output import Content
from shardwise.errors import UsageError
from shardwise.model.configs import quantization_of

Tensors = Mapping[str, LazyTensor]
Assets = Mapping[str, Extent | bytes]


@dataclass(frozen=True)
class Degrees:
    """Tensor, pipeline, virtual pipeline, expert, and tensor-within-expert parallelism."""

    tp: int = 1
    pp: int = 1
    vp: int = 1
    ep: int = 1
    etp: int = 1

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise UsageError(f"{entry.name}={value!r} must be a whole number, at least 1.")

    def __str__(self) -> str:
        return " ".join(f"{entry.name}={getattr(self, entry.name)}" for entry in fields(self))


@dataclass(frozen=True)
class Style:
    """Choices of spelling within a format, which a rewrite in the same format keeps."""

    names: str | None = None
    experts: str | None = None
    stores_tied_head: bool = False
    stage_layers: tuple[int, ...] = ()
    """How many layers each pipeline chunk holds, in the order that they run."""
    stored_names: tuple[str, ...] = ()
    """Of a model that no table here describes, a sample that shows how its source names tensors."""


@dataclass(frozen=True)
class Model:
    format: str
    path: Path
    architecture: Architecture | None
    """None for a transformers model that no table here describes: its tensors keep their names."""
    tensors: Tensors
    """Named as in `Architecture.shapes`. The embedding and the head keep their padding rows."""
    vocabulary: int | None = None
    """The rows that are not padding, if the checkpoint tells."""
    degrees: Degrees = field(default_factory=Degrees)
    style: Style = field(default_factory=Style)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """By format, the settings as stored: this format's own, and those carried from earlier ones."""
    assets: Assets = field(default_factory=dict)
    """The tokenizer and other small files, by name."""
    buffers: Tensors = field(default_factory=dict)
    """Stored tensors that follow from the settings, such as rotary frequencies."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What only a rewrite in the same kind of format has a place for."""
    keeps_dtype: frozenset[str] = frozenset()
    """What a cast leaves alone: what a run did not train, and what transformers keeps in fp32."""
    left_behind: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    merged: tuple[Merged, ...] = ()
    """The weights that have a LoRA update added."""
    depends_on: tuple[Any, ...] = ()
    """Other paths that the tensors are read from, and temporary files to keep until then."""

    @property
    def stored_rows(self) -> int:
        return self.tensors[EMBEDDING].shape[0]

    @property
    def rows(self) -> int:
        """The vocabulary without whatever padding is known to be such."""
        return self.vocabulary or self.stored_rows

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point dtype that holds the most bytes."""
        sizes = {torch.float32: 0}
        for tensor in self.tensors.values():
            if tensor.dtype.is_floating_point:
                sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
        return max(sizes, key=sizes.__getitem__)

    def described(self, target: str) -> Architecture:
        if self.architecture is None:
            config = self.settings.get("hf", {})
            if quantization_of(config):
                raise UsageError(
                    f"{self.path} holds a quantized model, which can only be copied with --to hf. "
                    "Add --dtype to decode it."
                )
            raise UsageError(
                f"{self.path} holds a model of type {config.get('model_type')!r}, which has "
                f"no translation to {target}. It can only be written with --to hf."
            )
        return self.architecture

    def with_rows(self, rows: int) -> "Model":
        names = (name for name in (EMBEDDING, HEAD) if name in self.tensors)
        resized = {name: with_rows(self.tensors[name], rows) for name in names}
        return replace(self, tensors={**self.tensors, **resized})

    def trimmed_to(self, rows: int) -> tuple[str, ...]:
        """A line on the padding that `with_rows` drops, if it drops any."""
        dropped = self.stored_rows - rows
        return (f"{dropped:,} rows of vocabulary padding",) if dropped > 0 else ()

    def cast(self, dtype: torch.dtype) -> "Model":
        """Of a model that is not quantized."""

        def casts(name: str, tensor: LazyTensor) -> bool:
            # Megatron keeps the router's bias in fp32 whatever the weights are.
            is_kept = name.endswith(".expert_bias") or name in self.keeps_dtype
            return tensor.dtype.is_floating_point and not is_kept

        changed = {
            name: Cast(name, tensor, dtype)
            for name, tensor in self.tensors.items()
            if tensor.dtype != dtype and casts(name, tensor)
        }
        return replace(self, tensors={**self.tensors, **changed})

    def without_norm_offset(self) -> "Model":
        """The same function, with each norm's weight the scale itself."""
        if not (self.architecture and self.architecture.norm_offset):
            return self
        scales = {
            name: PlusOne(tensor)
            for name, tensor in self.tensors.items()
            if name.endswith("norm.weight")
        }
        architecture = replace(self.architecture, norm_offset=False)
        return replace(self, architecture=architecture, tensors={**self.tensors, **scales})

    def without_interleaving(self) -> "Model":
        """The same function, with rotary pairs half a span apart."""
        architecture = self.architecture
        if not (architecture and architecture.rope_interleaved):
            return self
        size = architecture.head_size
        order = halves_from_pairs(int(size * architecture.rope_fraction), size)
        reordered = {
            name: Reordered(tensor, order)
            for name, tensor in self.tensors.items()
            if ".self_attn.q_" in name or ".self_attn.k_" in name
        }
        architecture = replace(architecture, rope_interleaved=False)
        return replace(self, architecture=architecture, tensors={**self.tensors, **reordered})


@dataclass(frozen=True)
class Options:
    """What was asked of the target. None keeps the source's choice, or takes the default."""

    degrees: Degrees = field(default_factory=Degrees)
    names: str | None = None
    experts: str | None = None
    vocab_multiple: int | None = None
    archive: str | None = None
    dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Plan:
    """A target's files by their path within it. The path "." is a target that is one file."""

    files: Mapping[str, Content]
    left_behind: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    keeps_buffers: bool = False


def chosen(option: str, value: str | None, choices: tuple[str, ...], target: str) -> str | None:
    if value is not None and value not in choices:
        allowed = f"Choose from {', '.join(choices)}" if choices else "Leave it out"
        raise UsageError(f"--{option} {value} does not apply to {target}. {allowed}.")
    return value
