"""Counts the bytes and FLOPs of ops on meta tensors, as the kernels of a device would run them."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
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


@dataclass(frozen=True, slots=True)
class Span:
    """What a stretch of ops did to the bytes in use, counted from its start."""

    peak: int
    net: int


class Meter(compat.TorchDispatchMode):
    def __init__(self, embedding_shape: torch.Size, *, on_gpu: bool) -> None:
        super().__init__()
        self._embedding_shape, self._on_gpu = embedding_shape, on_gpu
        self.flops = 0.0
        self._peak = self._net = 0
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}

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
            result = func(*args, **kwargs)
            if not func.is_view:
                self.flops += self._flops(name, args)
                self._count(operands_of([result], {}), operands_of(args, kwargs))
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

    def _flops(self, name: str, args: Sequence[Any]) -> float:
        if name in _MATMULS_TO_FP32:
            name, args = name.partition(".")[0], args[:-1]
        if name in _MATMULS:
            return 2 * args[-2].numel() * args[-1].shape[-1]
        if name == "shardwise::gmm":
            return 2 * len(args[0]) * math.prod(unflattened(args[1], *args[8:]).shape[1:])
        if name == "shardwise::attention":
            q, _, v, _, lengths, _, window, *_ = args
            return 2 * _visible_pairs(lengths, window) * q.shape[1] * (q.shape[2] + v.shape[2])
        if name == "shardwise::attention_backward":
            _, q, _, v, _, _, lengths, _, window, *_ = args
            # Four products, and the scores again.
            sizes = 3 * q.shape[2] + 2 * v.shape[2]
            return 2 * _visible_pairs(lengths, window) * q.shape[1] * sizes
        return 0


def _visible_pairs(lengths: Sequence[int], window: int | None) -> int:
    reaches = ((length, min(length, window or length)) for length in lengths)
    return sum(length * reach - reach * (reach - 1) // 2 for length, reach in reaches)


class _ShapeSteps(Steps):
    """Allocates what the compiled kernels do, so that the layer's temporaries are seen."""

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
        self._meter.flops += 2 * rows * depth * rhs.shape[2]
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
        self._meter.flops += 2 * rows * lhs.shape[1] * rhs.shape[1]
        return lhs.new_empty(len(bounds) - 1, lhs.shape[1], rhs.shape[1])

    def gate(self, preactivation: Tensor, bounds: Tensor, activation: str) -> Tensor:
        return preactivation.new_empty(len(preactivation), preactivation.shape[1] // 2)

    def gate_backward(
        self, grad: Tensor, preactivation: Tensor, weights: Tensor, bounds: Tensor, activation: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        return grad, torch.empty_like(preactivation), torch.empty_like(weights)

    def combine(self, values: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        return values.new_empty(len(rows), values.shape[1])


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
