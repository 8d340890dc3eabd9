"""Which frozen matrices a run holds quantized, where their codes come from, and how they split."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from shardwise.checkpoint.engine.computed import Bitcast
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.quantized import as_stored, quantized
from shardwise.errors import UsageError
from shardwise.layout import Placement, Segment, Shard
from shardwise.model.quantized import Quantized, part_names
from shardwise.model.structure import Structure, kept_in_fp32, within
from shardwise.model.survey import Survey
from shardwise.rules import cuts
from shardwise.train.lora import Projection, projections
from shardwise.train.options import TrainOptions


def candidates(
    model: Any, structure: Structure, survey: Survey, experts: Collection[str]
) -> dict[str, Projection]:
    """The matrices that only our own products read. `experts` are those that run on them."""
    wide = kept_in_fp32(model)
    return {
        name: projection
        for name, projection in projections(model, structure, survey).items()
        if name not in wide and (projection.block != "experts" or within(name, experts))
    }


def planned(
    options: TrainOptions, model: Any, frozen: Mapping[str, Projection]
) -> dict[str, Quantized]:
    """By `--quantize`, or by what the model's configuration says of its stored weights."""
    stored, encoding, found = options.stored_quantization, options.held_encoding, {}
    assert encoding
    for name, projection in frozen.items():
        if not stored or stored.covers(name.removesuffix(".weight"), projection.block == "experts"):
            inputs = model.get_parameter(name).shape[-1 - projection.is_transposed]
            found[name] = Quantized(encoding, inputs, projection.is_transposed)
    if not (found or stored):
        raise UsageError(
            "--quantize takes the layers' frozen linear layers and experts, but there are none."
        )
    return found


def stored_alike(
    frozen: Mapping[str, Projection], tensors: Mapping[str, LazyTensor]
) -> dict[str, Quantized]:
    """Those whose stored codes the kernels can take. The rest are held decoded."""
    return {
        name: Quantized(found.encoding, found.shape[-1], projection.is_transposed)
        for name, projection in frozen.items()
        if (found := as_stored(tensors[name].mT if projection.is_transposed else tensors[name]))
    }


def parts(
    held: Mapping[str, Quantized], tensors: Mapping[str, LazyTensor], *, are_stored: bool
) -> dict[str, LazyTensor]:
    """The codes and scales, under their parameters' names."""
    found: dict[str, LazyTensor] = {}
    for name, its in held.items():
        tensor = tensors[name].mT if its.is_transposed else tensors[name]
        encoded = as_stored(tensor) if are_stored else quantized(name, tensor, its.encoding)
        if encoded is None or encoded.encoding != its.encoding:
            raise UsageError(
                f"--reference must be quantized as --model is, but stores {name} otherwise."
            )
        codes, scales = part_names(name)
        found |= {codes: encoded.codes, scales: Bitcast(encoded.scales, its.scale_bits)}
    return found


def in_whole_blocks(
    table: Mapping[str, Placement],
    shapes: Mapping[str, Any],
    held: Mapping[str, Quantized],
    degree: int,
) -> dict[str, Placement]:
    """The table with no cut inside a block. A matrix whose segments end inside one stays whole."""
    splits = {name: its for name, its in table.items() if isinstance(its, Shard)}
    result = dict(table)

    def segments(name: str) -> cuts.Segments:
        return splits[name].segments or (Segment(shapes[name][splits[name].dim]),)

    for name, its in held.items():
        if name not in splits or splits[name].dim == its.is_transposed:
            continue
        before, block = segments(name), its.encoding.block
        if any(each.size % block for each in before):
            del result[name]
            continue
        after = tuple(Segment(each.size, math.lcm(each.unit, block)) for each in before)
        if cuts.same_cuts(before, after, (degree,)):
            continue
        # What feeds it, as gate and up feed down, is cut alike, so that nothing moves between them.
        module = name.rsplit(".", 2)[0]
        for other in (other for other in splits if within(other, [module]) and other in shapes):
            copies = len(segments(other)) // len(before)
            if segments(other) == before * copies:
                result[other] = Shard(splits[other].dim, segments=after * copies)
    return result
