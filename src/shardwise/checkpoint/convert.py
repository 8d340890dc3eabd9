"""Converting a checkpoint: read one description, plan another, and copy."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shardwise.checkpoint import sources, tokenizer
from shardwise.checkpoint.engine.assemble import some_of
from shardwise.checkpoint.engine.atomic import atomic_path
from shardwise.checkpoint.engine.computed import rounding_share
from shardwise.checkpoint.engine.files import Listing
from shardwise.checkpoint.engine.output import Progress, write_files
from shardwise.checkpoint.foreign import megatron, megatron_dist, nemo, padding
from shardwise.checkpoint.hf import folder as hf
from shardwise.checkpoint.model import Degrees, Model, Options, Plan
from shardwise.errors import UsageError, did_you_mean
from shardwise.paths import StrPath, expanded

WRITERS: dict[str, Callable[[Model, Options], Plan]] = {
    "hf": hf.plan,
    "megatron": megatron.plan,
    "megatron-dist": megatron_dist.plan,
    "nemo": nemo.plan,
}
_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}


@dataclass(frozen=True)
class Conversion:
    """What a conversion did."""

    source_format: str
    target_format: str
    tensors: int
    bytes: int
    left_behind: tuple[str, ...]
    """What the source has and the target does not, such as optimizer state."""
    notes: tuple[str, ...]
    update_rounding: float | None
    """For a merged LoRA run: the norm of the rounding error over the norm of the update."""


def convert_checkpoint(
    source: StrPath,
    target: StrPath,
    *,
    to: str | None = None,
    tp: int = 1,
    pp: int = 1,
    vp: int = 1,
    ep: int = 1,
    etp: int | None = None,
    dtype: torch.dtype | str | None = None,
    force: bool = False,
    names: str | None = None,
    experts: str | None = None,
    vocab_multiple: int | None = None,
    archive: str | None = None,
    tokenizer: StrPath | None = None,
    base: StrPath | None = None,
    nemo_config: Mapping[str, object] | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Write `source` as `target`, in another format or with other degrees, in bounded memory.

    The target appears whole or not at all, and the source is never written.

    Args:
        to: "hf", "megatron", "megatron-dist" or "nemo". None keeps the source's format.
        tp, pp, vp, ep: the tensor, pipeline, virtual pipeline and expert degrees.
        etp: the tensor degree within experts. None is `tp`.
        dtype: "fp32", "bf16" or "fp16", or such a torch dtype. None keeps every bit. A quantized
            model is decoded to it.
        force: replace an existing target.
        names: Megatron's layer spec, "local" or "te".
        experts: "per-expert" or "fused" for Hugging Face; "sequential", "te-grouped" or "grouped"
            for Megatron and NeMo.
        vocab_multiple: a new `make_vocab_size_divisible_by`.
        archive: for NeMo, "plain", "gzip" or "folder".
        tokenizer: a tokenizer's file or folder, to go in place of the source's.
        base: where a LoRA run's frozen model is now, if it has moved.
        nemo_config: settings to take in place of those in a NeMo source's configuration.
        progress: called with the bytes written and the bytes in all.
    """
    degrees = Degrees(tp, pp, vp, ep, tp if etp is None else etp)
    options = Options(degrees, names, experts, vocab_multiple, archive, _dtype(dtype))
    if to is not None and to not in WRITERS:
        raise UsageError(
            f"--to {to} is not a format that can be written: {', '.join(WRITERS)}."
            + did_you_mean(str(to), WRITERS)
        )
    cast, source, target = options.dtype, sources.locate(source), expanded(target)
    _require_apart(sources.narrowed(source), target)
    with explaining_writes(target), atomic_path(target, force=force) as staged:
        model = sources.read(source, scratch=staged.parent, base=base, nemo_config=nemo_config)
        model = _with_tokenizer(hf.decoded(model) if cast else model, tokenizer)
        for path in (model.path, *model.depends_on):
            if isinstance(path, Path):
                _require_apart(path, target)
                _require_unlinked(path, target)
        to = to or _own_format(model)
        plan = WRITERS[to](model.cast(cast) if cast else model, options)
        size = sum(content.size for content in plan.files.values())
        require_room(size, staged.parent, target)
        write_files({staged / name: content for name, content in plan.files.items()}, progress)
        rounding = rounding_share(model.merged, cast) if model.merged else None
    left_behind, notes = model.left_behind + plan.left_behind, model.notes + plan.notes
    if model.buffers and not plan.keeps_buffers:
        left_behind += (f"buffers that are computed again on loading: {some_of(model.buffers)}",)
    return Conversion(model.format, to, len(model.tensors), size, left_behind, notes, rounding)


def _with_tokenizer(model: Model, place: StrPath | None) -> Model:
    if place is None:
        return model
    assets = tokenizer.replaced(model.assets, expanded(place))
    size = tokenizer.size(assets) if model.architecture else None
    if size and size > model.rows:
        raise UsageError(
            f"The tokenizer {place} has {size:,} tokens, but the model has only {model.rows:,}. "
            "Give the tokenizer that it was trained with."
        )
    model = replace(model, assets=assets)
    return padding.with_tokens(model, size) if size and not model.vocabulary else model


def _dtype(asked: torch.dtype | str | None) -> torch.dtype | None:
    name = str(asked).removeprefix("torch.")
    if asked is not None and name not in _DTYPES:
        raise UsageError(f"--dtype {asked} must be fp32, bf16 or fp16.")
    return _DTYPES.get(name)


def _own_format(model: Model) -> str:
    if model.format not in WRITERS:
        raise UsageError(
            f"{model.path} is in the format {model.format!r}, which is only read. "
            f"Choose another with --to: {', '.join(WRITERS)}."
        )
    return model.format


def _require_apart(source: Path, target: Path) -> None:
    read, written = source.resolve(), target.resolve()
    if read.is_relative_to(written) or written.is_relative_to(read):
        raise UsageError(
            f"The target {target} and the source {source} are the same, or one is in the other. "
            "The source is never written, so choose a target outside it."
        )


def _require_unlinked(source: Path, target: Path) -> None:
    """Replacing the target would delete the files that a source of links stands for."""
    written = target.resolve()
    for file in Listing.of(source).values() if target.exists() else ():
        if file.path.resolve().is_relative_to(written):
            raise UsageError(
                f"The source's {file.path} is a link into the target {target}. "
                "The source is never written, so choose another target."
            )


@contextlib.contextmanager
def explaining_writes(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {target}: {error.strerror or error}. Nothing has changed there; "
            "make room, or choose another place."
        ) from error


def require_room(size: int, folder: Path, target: Path) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and size > usage.free:  # Some network file systems report no size at all.
        raise UsageError(
            f"{target} needs {size:,} bytes, but its disk has space for {usage.free:,}. "
            "Make room, or choose another place."
        )
