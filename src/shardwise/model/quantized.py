"""Modules that hold a frozen matrix as its codes and scales.

Those of `x.weight` are the parameters `x.weight_codes` and `x.weight_scales`, which layouts cut and
FSDP2 gathers like any others. Blocks are a dimension of both, so no shard cuts one. The scales are
typed as integers, so that mixed precision leaves them alone.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.layout import Placement, Segment, Shard
from shardwise.ops.quantized import Encoding, QuantizedWeight, Weight

_HELD = "_shardwise_quantized"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Quantized:
    """How one matrix is held. Its blocks always run along its inputs."""

    encoding: Encoding
    inputs: int
    is_transposed: bool
    """Whether the module's own matrix is [in, out]."""

    @property
    def padding(self) -> int:
        return -self.inputs % self.encoding.block

    @property
    def scale_bits(self) -> torch.dtype:
        return _INTEGERS[self.encoding.scale_dtype.itemsize]


def part_names(weight: str) -> tuple[str, str]:
    return f"{weight}_codes", f"{weight}_scales"


def held_by(module: nn.Module) -> dict[str, Quantized]:
    return vars(module).get(_HELD, {})


def hold_quantized(module: nn.Module, name: str, held: Quantized, device: torch.device) -> None:
    """Replaces a matrix on the meta device.

    Models read a weight's dtype and device, so one NaN in its whole shape stays under its name.
    """
    weight, encoding = module.get_parameter(name), held.encoding
    rows = (weight.mT if held.is_transposed else weight).shape[:-1]
    blocks = (*rows, encoding.blocks(held.inputs))
    codes = torch.empty(*blocks, encoding.block_bytes, dtype=torch.uint8, device="meta")
    parts = codes, torch.empty(blocks, dtype=held.scale_bits, device="meta")
    delattr(module, name)
    for part, tensor in zip(part_names(name), parts, strict=True):
        module.register_parameter(part, nn.Parameter(tensor, requires_grad=False))
    outline = torch.full((), torch.nan, dtype=weight.dtype, device=device).expand(weight.shape)
    vars(module).update({name: outline, _HELD: held_by(module) | {name: held}})


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, and the outline of each quantized matrix."""
    yield from model.named_parameters(remove_duplicate=False)
    for path, module in model.named_modules():
        yield from ((f"{path}.{name}".lstrip("."), vars(module)[name]) for name in held_by(module))


def matrix(module: Any, name: str) -> Weight:
    """This rank's part of a matrix, as the products take it."""
    if (held := held_by(module).get(name)) is None:
        return getattr(module, name)
    (codes, scales), encoding = (getattr(module, x) for x in part_names(name)), held.encoding
    columns = scales.shape[-1] * encoding.block - held.padding
    scales = scales.view(encoding.scale_dtype)
    return QuantizedWeight(codes, scales, encoding, columns, encoding.precision, held.is_transposed)


def input_segments(module: nn.Module, name: str, inputs: int) -> list[Segment]:
    """Where a matrix's inputs may be cut. A last block that is padded goes to the first rank."""
    if (held := held_by(module).get(name)) is None:
        return [Segment(inputs)]
    rest = inputs % held.encoding.block
    return [Segment(inputs - rest, held.encoding.block), Segment(rest, rest or 1)]


def drop_padding(module: nn.Module, name: str) -> None:
    """For the ranks after the first, once the inputs are cut by `input_segments`."""
    if held := held_by(module).get(name):
        held_by(module)[name] = replace(held, inputs=held.inputs + held.padding)


def part_placements(
    name: str, ndim: int, held: Quantized, split: Placement
) -> dict[str, Placement]:
    """Of the codes and scales, for a split whose segments hold whole blocks."""
    if not isinstance(split, Shard):
        return {}
    dim, segments, encoding = split.dim, split.segments, held.encoding
    if held.is_transposed and dim >= ndim - 2:
        dim = 2 * ndim - 3 - dim
    if dim == ndim - 1 and segments:
        sizes = ((encoding.blocks(each.size), each.unit) for each in segments)
        segments = tuple(
            Segment(size, math.gcd(size, unit // math.gcd(unit, encoding.block)))
            for size, unit in sizes
        )
    return dict.fromkeys(part_names(name), Shard(dim, segments=segments))
