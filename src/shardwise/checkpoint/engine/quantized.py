"""Quantized tensors, described and not held. `ops/quantized/encodings.py` gives the meanings."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise.checkpoint.engine.computed import Computed
from shardwise.checkpoint.engine.lazy import CHUNK_ELEMENTS, LazyTensor, Leaf, along
from shardwise.layout import Box
from shardwise.ops.quantized.encodings import Encoding, decode, encode, scales_for
from shardwise.ops.quantized.weight import check_finite


class Decoded(Leaf):
    """[..., n, k] in fp32, which holds any encoding's values exactly."""

    def __init__(
        self, encoding: Encoding, codes: LazyTensor, scales: LazyTensor, columns: int
    ) -> None:
        self.encoding, self.codes, self.scales = encoding, codes, scales
        self.shape, self.dtype = (*scales.shape[:-1], columns), torch.float32

    def fill(self, box: Box, out: Tensor) -> None:
        encoding, last = self.encoding, len(self.shape) - 1
        first, skipped = divmod(box.start[last], encoding.block)
        blocks = along(box, last, first, encoding.blocks(box.stop[last]) - first)
        codes = self.codes.load(_joined(blocks, Box.whole([encoding.block_bytes])))
        values = decode(encoding, codes, self.scales.load(blocks))
        out.copy_(values[..., skipped : skipped + box.shape[last]].to(encoding.precision))


def quantized(name: str, base: LazyTensor, encoding: Encoding) -> Decoded:
    """`base` encoded as it is read. A block's codes depend on that block alone."""
    last, columns = len(base.shape) - 1, base.shape[-1]
    shape = (*base.shape[:-1], encoding.blocks(columns))

    def values(blocks: Box) -> Tensor:
        start, stop = (edge[last] * encoding.block for edge in (blocks.start, blocks.stop))
        found = base.load(along(blocks, last, start, min(stop, columns) - start))
        check_finite(name, found)
        return found

    def codes(box: Box) -> Tensor:
        found = values(Box(box.start[:-1], box.shape[:-1]))
        return encode(encoding, found, scales_for(encoding, found))[..., box.slices[-1]]

    def scales(box: Box) -> Tensor:
        return scales_for(encoding, values(box))

    most = CHUNK_ELEMENTS // encoding.block
    return Decoded(
        encoding,
        Computed((*shape, encoding.block_bytes), torch.uint8, codes, most * encoding.block_bytes),
        Computed(shape, encoding.scale_dtype, scales, most),
        columns,
    )


def as_stored(tensor: LazyTensor) -> Decoded | None:
    """The tensor with its stored codes, if its rows are whole rows that the kernels can decode.

    They may come from several stored tensors, as the rows of fused experts do.
    """
    if len(tensor.shape) < 2 or not tensor.box.numel:
        return None
    *rows, columns = tensor.shape
    encodings = set()
    for leaf, box, places in tensor.route(tensor.box, _row_numbers(rows, columns, "meta")):
        is_whole = places.stride(-1) == 0 and box.shape[-1] == leaf.shape[-1] == columns
        if not (isinstance(leaf, Decoded) and is_whole):
            return None
        encodings.add(leaf.encoding)
    encoding = encodings.pop()
    if encodings or not encoding.suits_kernels:
        return None
    blocks = (*rows, encoding.blocks(columns))
    codes, scales = (_gatherer(tensor, part) for part in ("codes", "scales"))
    return Decoded(
        encoding,
        Computed((*blocks, encoding.block_bytes), torch.uint8, codes),
        Computed(blocks, encoding.scale_dtype, scales),
        columns,
    )


def _gatherer(tensor: LazyTensor, part: str) -> Callable[[Box], Tensor]:
    last, columns = len(tensor.shape) - 1, tensor.shape[-1]

    def gather(box: Box) -> Tensor:
        rows, rest = (
            Box(box.start[:last], box.shape[:last]),
            Box(box.start[last:], box.shape[last:]),
        )
        wanted, numbers = _joined(rows, Box.whole([columns])), _row_numbers(rows.shape, columns)
        found, order = [], []
        for leaf, inner, places in tensor.route(wanted, numbers):
            stored = _joined(Box(inner.start[:-1], inner.shape[:-1]), rest)
            found.append(getattr(leaf, part).load(stored).view(-1, *rest.shape))
            order.append(places[..., 0].flatten())
        return torch.cat(found).index_select(0, torch.cat(order).argsort()).view(box.shape)

    return gather


def _row_numbers(rows: Sequence[int], columns: int, device: str = "cpu") -> Tensor:
    """Routed in a buffer's place, it shows where each of a leaf's rows goes."""
    return torch.arange(math.prod(rows), device=device).view(*rows, 1).expand(*rows, columns)


def _joined(outer: Box, inner: Box) -> Box:
    return Box((*outer.start, *inner.start), (*outer.shape, *inner.shape))
