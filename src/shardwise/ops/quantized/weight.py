"""A quantized weight, which stands where the products take a frozen tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from torch import Tensor

from shardwise.errors import UsageError, did_you_mean
from shardwise.ops import backends
from shardwise.ops.operands import (
    FLOATS,
    autocast,
    check_dtype,
    check_ndim,
    check_same,
    check_tensor,
)
from shardwise.ops.quantized.encodings import ENCODINGS, Encoding, decode, encode, scales_for

_CHUNK_ELEMENTS = 1 << 21
_NAMES = tuple(ENCODINGS)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A frozen weight [..., n, k] in blocks along k, or its transpose. `quantize` makes one.

    `shape`, `dtype`, `device`, `nbytes`, `mT` and `to` mean what they do for a tensor, and an
    index picks along a dimension before the last two.
    """

    codes: Tensor
    scales: Tensor
    encoding: Encoding
    columns: int
    """k, without the last block's padding."""
    dtype: torch.dtype
    """What the elements are rounded to as they are decoded."""
    is_transposed: bool = False

    def __post_init__(self) -> None:
        """The kernels trust these shapes."""
        codes, scales, encoding = self.codes, self.scales, self.encoding
        blocks = (*scales.shape[:-1], encoding.blocks(self.columns))
        fits = (codes.shape, scales.shape) == ((*blocks, encoding.block_bytes), blocks)
        kinds = codes.dtype, scales.dtype, scales.device
        is_typed = kinds == (torch.uint8, encoding.scale_dtype, codes.device)
        if not (fits and is_typed and scales.ndim > 1 and encoding.suits_kernels):
            raise UsageError(
                f"Codes {list(codes.shape)} and scales {list(scales.shape)} are no "
                f"{encoding.name} weight of {self.columns} columns. Make one with quantize."
            )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight as a tensor, by default in the dtype that it was made from."""
        out = self.codes.new_empty(*self.scales.shape[:-1], self.columns, dtype=dtype or self.dtype)
        rows, step = out.flatten(0, -2), _rows_at_once(out)
        chunks = (x.split(step) for x in (self.codes.flatten(0, -3), self.scales.flatten(0, -2)))
        for target, codes, scales in zip(rows.split(step), *chunks, strict=True):
            target.copy_(decode(self.encoding, codes, scales)[:, : self.columns])
        return out.mT if self.is_transposed else out

    def to(self, target: torch.device | str | torch.dtype) -> Self:
        """On another device, or decoding to another dtype. The codes stay as they are."""
        if isinstance(target, torch.dtype):
            check_dtype("A quantized weight's dtype", target, FLOATS)
            return self if target == self.dtype else replace(self, dtype=target)
        return replace(self, codes=self.codes.to(target), scales=self.scales.to(target))

    @property
    def shape(self) -> torch.Size:
        *groups, rows, _ = self.scales.shape
        matrix = (self.columns, rows) if self.is_transposed else (rows, self.columns)
        return torch.Size((*groups, *matrix))

    @property
    def ndim(self) -> int:
        return self.scales.ndim

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    @property
    def mT(self) -> Self:
        return replace(self, is_transposed=not self.is_transposed)

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Tensor | None) -> Self:
        if isinstance(index, tuple) or (index is not None and self.ndim == 2):
            raise UsageError(
                "A quantized weight takes one index, along a dimension before its last two. "
                "Index its dequantize() for anything else."
            )
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.encoding.name}, {list(self.shape)}, {self.dtype})"


Weight = Tensor | QuantizedWeight
AnyWeight = TypeVar("AnyWeight", Tensor, QuantizedWeight, Weight)


def quantize(weight: Tensor, encoding: str) -> QuantizedWeight:
    """Encode `weight` [..., n, k] in blocks along k, for `gmm` and `experts` to take as frozen.

    Args:
        encoding: "nf4", "mxfp4", "int4" or "fp8".
    """
    if encoding not in _NAMES:
        raise UsageError(
            f"encoding={encoding!r} is unknown: use one of {', '.join(_NAMES)}."
            f"{did_you_mean(str(encoding), _NAMES)}"
        )
    if not isinstance(weight, Tensor) or weight.ndim < 2:
        seen = list(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
        raise UsageError(f"quantize takes a tensor of shape [..., n, k], not {seen}.")
    check_dtype("weight", weight.dtype, FLOATS)
    chosen, (*rows, columns) = ENCODINGS[encoding], weight.shape
    shape = (math.prod(rows), chosen.blocks(columns))
    codes = torch.empty(*shape, chosen.block_bytes, dtype=torch.uint8, device=weight.device)
    scales = torch.empty(shape, dtype=chosen.scale_dtype, device=weight.device)
    sources = (weight.detach().flatten(0, -2), codes, scales)
    chunks = zip(*(x.split(_rows_at_once(weight)) for x in sources), strict=True)
    for chunk, its_codes, its_scales in () if weight.is_meta else chunks:
        check_finite("weight", chunk)
        its_scales.copy_(scales_for(chosen, chunk))
        its_codes.copy_(encode(chosen, chunk, its_scales))
    parts = (x.unflatten(0, rows) for x in (codes, scales))
    return QuantizedWeight(next(parts), next(parts), chosen, columns, weight.dtype)


def check_finite(name: str, weight: Tensor) -> None:
    if weight.numel() and not torch.stack(weight.aminmax()).float().isfinite().all():
        raise UsageError(f"{name} holds values that are not finite, which no code stands for.")


def _rows_at_once(matrix: Tensor) -> int:
    return max(1, _CHUNK_ELEMENTS // max(matrix.shape[-1], 1))


def decoded(weight: Weight, dtype: torch.dtype) -> Tensor:
    """For a back end that cannot decode as it reads. `dtype` is the other operand's."""
    return weight if isinstance(weight, Tensor) else weight.dequantize().to(dtype)


def check_weight(name: str, weight: object, dims: str) -> None:
    """`check_tensor`, for a weight that may be quantized."""
    if isinstance(weight, QuantizedWeight):
        check_ndim(name, weight.shape, dims)
    else:
        check_tensor(name, weight, dims, FLOATS)


def for_inputs(name: str, weight: AnyWeight, **inputs: Tensor) -> AnyWeight:
    """As the kernels take it beside these inputs, which have been through autocast.

    A quantized weight goes with any dtype. It decodes to theirs, unless its own is narrower.
    """
    (x,) = inputs.values()
    if isinstance(weight, Tensor):
        check_same("dtype", **inputs, **{name: (weight := autocast(weight))})
        return weight
    if backends.is_torchax(x):
        raise UsageError(f"Under torchax {name} cannot be quantized. Pass its dequantize().")
    return weight if weight.dtype.itemsize < x.dtype.itemsize else weight.to(x.dtype)


def flattened(weight: Weight) -> tuple[Tensor, Tensor | None, list[int] | None]:
    """A torch.library op takes only tensors and numbers: the data, the scales, and the form."""
    if isinstance(weight, Tensor):
        return weight, None, None
    name, dtype = _NAMES.index(weight.encoding.name), FLOATS.index(weight.dtype)
    return weight.codes, weight.scales, [name, weight.columns, dtype, int(weight.is_transposed)]


def unflattened(
    data: Tensor, scales: Tensor | None = None, form: Sequence[int] | None = None
) -> Weight:
    if scales is None or form is None:
        return data
    name, columns, dtype, is_transposed = form
    usual = ENCODINGS[_NAMES[name]]
    encoding = replace(usual, block=data.shape[-1] * 8 // usual.bits, scale_dtype=scales.dtype)
    return QuantizedWeight(data, scales, encoding, columns, FLOATS[dtype], bool(is_transposed))
