"""Comparing two checkpoints' logical tensors."""

from dataclasses import dataclass

import torch

from shardwise.checkpoint.engine.assemble import same_bits
from shardwise.checkpoint.engine.lazy import LazyTensor, chunks
from shardwise.checkpoint.engine.output import Progress
from shardwise.checkpoint.hf.folder import by_value
from shardwise.checkpoint.model import Model
from shardwise.model.configs import quantization_of


@dataclass(frozen=True)
class Comparison:
    tensors: int
    differences: dict[str, str]
    """From each tensor that differs to how."""
    settings: list[str]
    """The settings of A that B does not share."""


def compare(
    a: Model, b: Model, *, tolerance: float | None = None, progress: Progress | None = None
) -> Comparison:
    """Bit for bit, or with a `tolerance` by value, whatever the dtypes."""
    if quantization_of(a.settings.get("hf", {})) != quantization_of(b.settings.get("hf", {})):
        a, b = by_value(a), by_value(b)
    if a.architecture and b.architecture:
        a, b = _in_one_form(a, b)
    settings = a.architecture.lost_in(b.architecture) if a.architecture and b.architecture else []
    left, right = a.tensors, b.tensors
    differences = {name: "only in A" for name in left if name not in right}
    differences |= {name: "only in B" for name in right if name not in left}
    shared = [name for name in left if name in right]
    done, total = 0, sum(left[name].nbytes for name in shared)
    for name in shared:
        if difference := _difference(left[name], right[name], tolerance):
            differences[name] = difference
        done += left[name].nbytes
        if progress:
            progress(done, total)
    return Comparison(len(left.keys() | right.keys()), differences, settings)


def _in_one_form(a: Model, b: Model) -> tuple[Model, Model]:
    """Without what an export changes: padding, and where only one has them, offset and pairing."""
    assert a.architecture and b.architecture
    offsets = {a.architecture.norm_offset, b.architecture.norm_offset}
    pairings = {a.architecture.rope_interleaved, b.architecture.rope_interleaved}

    shorter, longer = sorted((a, b), key=lambda model: model.rows)
    rows = None
    if longer.format in ("megatron", "megatron-dist", "nemo"):
        # Its further rows are padding if only the other knows the vocabulary, or if they are zero.
        rows = shorter.rows if shorter.vocabulary and not longer.vocabulary else longer.rows

    def normal(model: Model) -> Model:
        model = model.with_rows(model.rows).with_rows(rows or model.rows)
        model = model.without_norm_offset() if len(offsets) > 1 else model
        return model.without_interleaving() if len(pairings) > 1 else model

    return normal(a), normal(b)


def _difference(a: LazyTensor, b: LazyTensor, tolerance: float | None) -> str | None:
    if a.shape != b.shape:
        return f"shape {list(a.shape)} in A, {list(b.shape)} in B"
    count, largest = 0, torch.zeros((), dtype=torch.float64)
    for chunk in chunks(a.box):
        left, right = a.load(chunk), b.load(chunk)
        if same_bits(left, right):
            continue
        x, y = left.double(), right.double()
        gap = torch.where((x == y) | (x.isnan() & y.isnan()), 0, (x - y).abs())
        largest = torch.maximum(largest, gap.max())
        if tolerance is None and a.dtype == b.dtype:
            count += int((_bytes(left) != _bytes(right)).any(dim=1).sum())
        else:
            count += int((~(gap <= (tolerance or 0))).sum())
    found = (
        [f"{count:,} of {a.box.numel:,} elements differ, by up to {largest:.3g}"] if count else []
    )
    if tolerance is None and a.dtype != b.dtype:
        found.insert(0, f"dtype {a.dtype} in A, {b.dtype} in B".replace("torch.", ""))
    return "; ".join(found) or None


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A row for each element."""
    return tensor.reshape(-1).view(torch.uint8).view(tensor.numel(), -1)
