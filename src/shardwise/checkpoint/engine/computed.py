"""Tensors whose values are worked out as they are read."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from shardwise.checkpoint.engine.lazy import LazyTensor, Leaf, along, cat, chunks
from shardwise.errors import UsageError
from shardwise.layout import Box


class Zeros(Leaf):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.zero_()


def with_rows(tensor: LazyTensor, rows: int) -> LazyTensor:
    """The first `rows` rows, with zeros after the last."""
    if rows <= tensor.shape[0]:
        return tensor.narrow(0, 0, rows)
    return cat([tensor, Zeros((rows - tensor.shape[0], *tensor.shape[1:]), tensor.dtype)])


class InMemory(Leaf):
    """A tensor on any device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor.detach(), tuple(tensor.shape), tensor.dtype

    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.copy_(self.tensor[box.slices])


class _Derived(Leaf):
    def __init__(self, base: LazyTensor) -> None:
        self.base, self.shape, self.dtype = base, base.shape, base.dtype

    def _precise(self, box: Box) -> torch.Tensor:
        return self.base.load(box, torch.float64 if self.base.dtype.itemsize > 4 else torch.float32)


class Checked(_Derived):
    """`base`, once `check` has passed."""

    def __init__(self, base: LazyTensor, check: Callable[[], None]) -> None:
        super().__init__(base)
        self.check = check

    def fill(self, box: Box, out: torch.Tensor) -> None:
        self.check()
        self.base.load_into(box, out)


class PlusOne(_Derived):
    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.copy_(self._precise(box).add_(1))


class Cast(_Derived):
    def __init__(self, name: str, base: LazyTensor, dtype: torch.dtype) -> None:
        super().__init__(base)
        self.name, self.dtype = name, dtype

    def fill(self, box: Box, out: torch.Tensor) -> None:
        values = self._precise(box)
        rounded = values.to(self.dtype)
        low, high = rounded.aminmax()
        if not (low.isfinite() and high.isfinite()) and (rounded.isinf() & values.isfinite()).any():
            raise UsageError(
                f"{self.name} holds values beyond the range of {self.dtype}, which would become "
                "infinite. Cast to bf16, or keep the dtype."
            )
        out.copy_(rounded)


class Reordered(_Derived):
    """In each run of `len(order)` rows, row i is the base's row `order[i]`."""

    def __init__(self, base: LazyTensor, order: Sequence[int]) -> None:
        super().__init__(base)
        self.order = torch.tensor(order, device="cpu")

    def fill(self, box: Box, out: torch.Tensor) -> None:
        period = len(self.order)
        low, high = box.start[0] // period * period, math.ceil(box.stop[0] / period) * period
        rows = torch.arange(box.start[0], box.stop[0], device="cpu")
        wanted = rows // period * period + self.order[rows % period] - low
        out.copy_(self.base.load(along(box, 0, low, high - low), out.dtype)[wanted])


class Permuted(Leaf):
    """Dimension d is the base's dimension `order[d]`."""

    def __init__(self, base: LazyTensor, order: Sequence[int]) -> None:
        self.base, self.shape, self.dtype = base, tuple(base.shape[d] for d in order), base.dtype
        self.back = [order.index(dim) for dim in range(len(order))]

    def fill(self, box: Box, out: torch.Tensor) -> None:
        start, shape = (tuple(values[d] for d in self.back) for values in (box.start, box.shape))
        self.base.load_into(Box(start, shape), out.permute(self.back))


class Viewed(Leaf):
    """The base's elements in another shape. A box is cut from the base's box around it."""

    def __init__(self, base: LazyTensor, shape: Sequence[int]) -> None:
        self.base, self.shape, self.dtype = base, tuple(shape), base.dtype

    @staticmethod
    def of(base: LazyTensor, shape: Sequence[int]) -> LazyTensor:
        return base if base.shape == tuple(shape) else Viewed(base, shape)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        if not box.numel:
            return
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        first = sum(map(int.__mul__, box.start, strides))
        last = sum(map(int.__mul__, box.stop, strides)) - sum(strides)
        around, offset = self.base.box, 0
        for dim in range(len(around.shape)):
            stride = math.prod(around.shape[dim + 1 :])
            low, high = (first - offset) // stride, (last - offset) // stride
            around, offset = along(around, dim, low, high - low + 1), offset + low * stride
            if high > low:
                break
        out.copy_(self.base.load(around).as_strided(box.shape, strides, first - offset))


class Merged(_Derived):
    """`base + scale * b @ a`, in fp32. Leading dimensions count experts."""

    def __init__(self, base: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float) -> None:
        super().__init__(base)
        self.a, self.b, self.scale = a, b, scale

    def update(self, box: Box) -> torch.Tensor:
        rows, columns = len(self.shape) - 2, len(self.shape) - 1
        rank = self.a.shape[rows]
        a = self.a.load(along(box, rows, 0, rank), torch.float32)
        b = self.b.load(along(box, columns, 0, rank), torch.float32)
        with torch.autocast("cpu", enabled=False):
            return (b @ a).mul_(self.scale)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.copy_(self._precise(box).add_(self.update(box)))


def rounding_share(merged: Iterable[Merged], dtype: torch.dtype | None) -> float:
    """The norm of the error from rounding merged weights to `dtype`, over that of their update."""
    error, update = rounding_squares(merged, dtype)
    return math.sqrt(error / update) if update else 0.0


def rounding_squares(merged: Iterable[Merged], dtype: torch.dtype | None) -> tuple[float, float]:
    error = update = 0.0
    for tensor in merged:
        for chunk in chunks(tensor.box):
            exact = tensor.load(chunk, torch.float32)
            error += float((exact.to(dtype or tensor.dtype).float() - exact).norm()) ** 2
            update += float(tensor.update(chunk).norm()) ** 2
    return error, update


class Patched(Leaf):
    """In fp32: the base with `rows` rows, of which those at `indices` are `values`."""

    def __init__(
        self, base: LazyTensor, rows: int, indices: Sequence[int], values: torch.Tensor
    ) -> None:
        self.base, self.indices, self.values = with_rows(base, rows), torch.tensor(indices), values
        self.shape, self.dtype = self.base.shape, torch.float32

    def fill(self, box: Box, out: torch.Tensor) -> None:
        self.base.load_into(box, out)
        inside = (self.indices >= box.start[0]) & (self.indices < box.stop[0])
        values = self.values[inside][:, *box.slices[1:]]
        out[self.indices[inside] - box.start[0]] = values.to(out.dtype)


class Computed(Leaf):
    """`values(box)`, for boxes of at most `most` elements."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        values: Callable[[Box], torch.Tensor],
        most: int | None = None,
    ) -> None:
        self.shape, self.dtype, self.values, self.most = tuple(shape), dtype, values, most

    def fill(self, box: Box, out: torch.Tensor) -> None:
        for chunk in chunks(box, self.most):
            out[chunk.relative_to(box).slices] = self.values(chunk)


class Bitcast(Leaf):
    """The base's bytes as another dtype, whose elements are no larger."""

    def __init__(self, base: LazyTensor, dtype: torch.dtype) -> None:
        self.base, self.dtype, self.parts = base, dtype, base.dtype.itemsize // dtype.itemsize
        self.shape = (*base.shape[:-1], base.shape[-1] * self.parts)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        first, skipped = divmod(box.start[-1], self.parts)
        around = along(
            box, len(self.shape) - 1, first, math.ceil(box.stop[-1] / self.parts) - first
        )
        out.copy_(self.base.load(around).view(self.dtype)[..., skipped : skipped + box.shape[-1]])


class Repeated(Leaf):
    """Each of the base's elements `repeats[d]` times along dimension d, cut off at `shape`."""

    def __init__(self, base: LazyTensor, repeats: Sequence[int], shape: Sequence[int]) -> None:
        self.base, self.repeats, self.shape, self.dtype = base, repeats, tuple(shape), base.dtype

    def fill(self, box: Box, out: torch.Tensor) -> None:
        if not box.numel:
            return
        edges = zip(box.start, box.stop, self.repeats, strict=True)
        places = [torch.arange(start, stop, device="cpu") // n for start, stop, n in edges]
        spans = ((int(each[0]), int(each[-1] - each[0]) + 1) for each in places)
        values = self.base.load(Box(*zip(*spans, strict=True)))
        for dim, each in enumerate(places):
            values = values if self.repeats[dim] == 1 else values.index_select(dim, each - each[0])
        out.copy_(values)
