"""Counts the memory and work of ops on meta tensors, as a device's kernels would run them."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise import compat
from shardwise.ops.experts import layer
from shardwise.ops.experts.library import layer_of
from shardwise.ops.experts.routing import Routing
from shardwise.ops.experts.steps import Steps
from shardwise.ops.quantized import Weight
from shardwise.ops.quantized.weight import unflattened
from shardwise.rules import operands_of

_MATMULS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm")
_MATMULS_TO_FP32 = ("aten::mm.dtype", "aten::addmm.dtype_out")
# By how their names start.
_NO_KERNEL = ("aten::empty", "aten::new_empty", "aten::_unsafe_view", "aten::lift_fresh")
_ONLY_WRITE = ("aten::new_", "aten::zero", "aten::ones", "aten::full", "aten::fill")
_GATHERS = ("aten::embedding", "aten::index_select", "aten::index.Tensor", "aten::gather")
_RESULTS: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}
"""The shape, strides and dtype that an op gave for such arguments."""


@dataclass(frozen=True, slots=True)
class Span:
    """What a stretch of ops did to the bytes in use, counted from its start."""

    peak: int
    net: int


@dataclass(slots=True)
class Work:
    """What some ops ask of a device. The first three are FLOPs."""

    matmul: float = 0.0
    grouped_matmul: float = 0.0
    attention: float = 0.0
    bytes: float = 0.0
    """Read and written, but for weights and their gradients: so it grows with the tokens."""
    head_bytes: float = 0.0
    """Of attention's queries, keys, values and outputs."""
    ops: int = 0
    """Views included, since the host runs those too."""

    @property
    def flops(self) -> float:
        return self.matmul + self.grouped_matmul + self.attention


class Meter(compat.TorchDispatchMode):
    def __init__(self, embedding_shape: torch.Size, *, on_gpu: bool) -> None:
        super().__init__()
        self._embedding_shape, self._on_gpu = embedding_shape, on_gpu
        self.work = Work()
        self._weights: dict[int, torch.UntypedStorage] = {}
        self._peak = self._net = 0
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def leave_out(self, weight: Tensor) -> None:
        """Of `Work.bytes`."""
        self._weights[id(weight.untyped_storage())] = weight.untyped_storage()

    def lap(self) -> Span:
        """Since the last lap."""
        span, self._peak, self._net = Span(self._peak, self._net), 0, 0
        return span

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.as_local_tensors():
            name, kwargs = func.name(), kwargs or {}
            if name in _EXPERTS:
                with self:
                    return _EXPERTS[name](_ShapeSteps(self), *args)
            # autograd sums a tied weight's two gradients in place, except under a mode like this.
            is_sum = name == "aten::add.Tensor" and compat.in_backward()
            if is_sum and args[0].shape == self._embedding_shape and not torch.is_grad_enabled():
                return args[0]
            result = _run(func, args, kwargs)
            self.work.ops += 1
            if not func.is_view:
                results, operands = operands_of([result], {}), operands_of(args, kwargs)
                self._count_flops(name, args)
                self.work.bytes += self._moved(_passes(name, operands, results, kwargs))
                self._count(results, operands)
            if name == "shardwise::attention_backward":
                self._peak = max(self._peak, self._net + self._attention_sums(*args[1:4]))
            return result

    def _attention_sums(self, q: Tensor, k: Tensor, v: Tensor) -> int:
        """The bytes in which a 16-bit backward pass gathers its terms."""
        if q.dtype == torch.float32 or not k.numel():
            return 0
        if not self._on_gpu:
            return 4 * (k.numel() + v.numel())
        # Flash attention sums the queries' in fp32, and keeps the others' for each query head.
        group = q.shape[1] // k.shape[1]
        return 4 * q.numel() + (group > 1) * group * (k.nbytes + v.nbytes)

    def _count(self, results: list[Tensor], operands: list[Tensor]) -> None:
        shared = {id(x.untyped_storage()) for x in operands}
        for storage in (x.untyped_storage() for x in results if x.is_meta):
            key, size = id(storage), storage.nbytes()
            if key not in shared and key not in self._live:
                self._live[key] = weakref.ref(storage, functools.partial(self._release, key, size))
                self._net += size
                self._peak = max(self._peak, self._net)

    def _release(self, key: int, size: int, _storage: object) -> None:
        del self._live[key]
        self._net -= size

    def _moved(self, tensors: Iterable[Tensor]) -> int:
        return sum(
            x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
            for x in tensors
            if x.is_meta and id(x.untyped_storage()) not in self._weights
        )

    def _count_flops(self, name: str, args: Sequence[Any]) -> None:
        work = self.work
        if name in _MATMULS_TO_FP32:
            name, args = name.partition(".")[0], args[:-1]
        if name in _MATMULS:
            work.matmul += 2 * args[-2].numel() * args[-1].shape[-1]
        elif name == "shardwise::gmm":
            matrix = math.prod(unflattened(args[1], *args[8:]).shape[1:])
            work.grouped_matmul += 2 * len(args[0]) * matrix
        elif name == "shardwise::tgmm":
            work.grouped_matmul += 2 * args[0].numel() * args[1].shape[1]
        elif name == "shardwise::attention":
            q, k, v, _, lengths, _, window, *_ = args
            self._count_attention(q, k, v, _visible_pairs(lengths, window), 1, 1)
        elif name == "shardwise::attention_backward":
            _, q, k, v, _, _, lengths, _, window, *_ = args
            # Four products, and the scores again.
            self._count_attention(q, k, v, _visible_pairs(lengths, window), 3, 2)

    def _count_attention(
        self, q: Tensor, k: Tensor, v: Tensor, pairs: int, of_keys: int, of_values: int
    ) -> None:
        """With that many products as wide as a key, and as a value."""
        (tokens, heads, key), value = q.shape, v.shape[2]
        self.work.attention += 2 * pairs * heads * (of_keys * key + of_values * value)
        self.work.head_bytes += q.nbytes + k.nbytes + v.nbytes + tokens * heads * value * q.itemsize


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch works out most meta results in Python, and a trace repeats the same few ops."""
    if func.is_view:
        return func(*args, **kwargs)
    key = func, _described(args), tuple(kwargs), _described([*kwargs.values()])
    if known := _RESULTS.get(key):
        return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta:
        storage = result.untyped_storage()
        is_fresh = all(x.untyped_storage() is not storage for x in operands_of(args, kwargs))
        if is_fresh and storage.nbytes() == result.nbytes:
            _RESULTS[key] = result.shape, result.stride(), result.dtype
    return result


def _described(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value).__name__, value  # 1, 1.0 and True are equal, and give other dtypes


def _passes(
    name: str, operands: list[Tensor], results: list[Tensor], kwargs: dict[str, Any]
) -> list[Tensor]:
    """A tensor for each time that the op reads or writes one."""
    if name.startswith(_NO_KERNEL):
        return []
    if name.startswith(_ONLY_WRITE):
        return results
    if name.startswith(_GATHERS):
        return results * 2
    return operands if name == "aten::copy_" or "out" in kwargs else operands + results


def _visible_pairs(lengths: Sequence[int], window: int | None) -> int:
    reaches = ((length, min(length, window or length)) for length in lengths)
    return sum(length * reach - reach * (reach - 1) // 2 for length, reach in reaches)


class _ShapeSteps(Steps):
    """Allocates and counts what the compiled kernels do, so that the layer's insides are seen."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def gmm(
        self,
        lhs: Tensor,
        lhs_rows: Tensor | None,
        rhs: Weight,
        bounds: Tensor,
        plus: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        rows = len(lhs if lhs_rows is None else lhs_rows)
        depth = rhs.shape[1] + (0 if plus is None else plus[0].shape[1])
        self._meter.work.grouped_matmul += 2 * rows * depth * rhs.shape[2]
        self._meter.work.bytes += rows * (depth + rhs.shape[2]) * lhs.itemsize
        return lhs.new_empty(rows, rhs.shape[2])

    def tgmm(
        self,
        lhs: Tensor,
        lhs_rows: Tensor | None,
        rhs: Tensor,
        rhs_rows: Tensor | None,
        bounds: Tensor,
    ) -> Tensor:
        rows = len(lhs if lhs_rows is None else lhs_rows)
        self._meter.work.grouped_matmul += 2 * rows * lhs.shape[1] * rhs.shape[1]
        self._meter.work.bytes += rows * (lhs.shape[1] + rhs.shape[1]) * lhs.itemsize
        return lhs.new_zeros(len(bounds) - 1, lhs.shape[1], rhs.shape[1])

    def gate(self, preactivation: Tensor, bounds: Tensor, activation: str) -> Tensor:
        return preactivation.new_zeros(len(preactivation), preactivation.shape[1] // 2)

    def gate_backward(
        self, grad: Tensor, preactivation: Tensor, weights: Tensor, bounds: Tensor, activation: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        self._meter.work.bytes += 2 * (grad.nbytes + preactivation.nbytes)
        return grad, torch.empty_like(preactivation), torch.empty_like(weights)

    def combine(self, values: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        self._meter.work.bytes += values.nbytes
        return values.new_zeros(len(rows), values.shape[1])


def _experts(steps: Steps, *inputs: Any) -> tuple[Tensor, Tensor]:
    operands = layer_of(inputs[:8], 1.0, *inputs[15:])
    return layer.forward(steps, *operands, Routing(*inputs[8:12]), "")


def _experts_backward(steps: Steps, operands: Any, needs: Any, *rest: Any) -> list[Tensor]:
    grad, preactivation, routing, _, _, _, *quantized = rest
    inputs = layer_of(operands, 1.0, *quantized)
    grads = layer.backward(steps, grad, preactivation, *inputs, Routing(*routing), "", needs)
    return [grad for grad in grads if grad is not None]


_EXPERTS: dict[str, Callable[..., Any]] = {
    "shardwise::experts": _experts,
    "shardwise::experts_backward": _experts_backward,
}
