"""The experts on the compiled CPU kernels. See `reference.py` for the contract.

Tokens are gathered while the matmul packs them, and rows that are not ours cost nothing.
"""

from functools import partial

import torch
from torch import Tensor

from shardwise.ops import memory, native
from shardwise.ops.experts import layer
from shardwise.ops.experts.activations import ACTIVATIONS
from shardwise.ops.experts.steps import Steps
from shardwise.ops.gmm import cpu as gmm_kernels
from shardwise.ops.gmm.cpu import Matrix, gmm_into, tgmm_into
from shardwise.ops.quantized import Weight

obstacle = native.obstacle


class _NativeSteps(Steps):
    def gmm(
        self,
        lhs: Tensor,
        lhs_rows: Tensor | None,
        rhs: Weight,
        bounds: Tensor,
        plus: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        out = memory.empty((len(lhs if lhs_rows is None else lhs_rows), rhs.shape[2]), lhs.dtype)
        return gmm_into(out, Matrix.of(lhs, lhs_rows), rhs, bounds, plus)

    def tgmm(
        self,
        lhs: Tensor,
        lhs_rows: Tensor | None,
        rhs: Tensor,
        rhs_rows: Tensor | None,
        bounds: Tensor,
    ) -> Tensor:
        out = memory.empty((len(bounds) - 1, lhs.shape[1], rhs.shape[1]), lhs.dtype)
        operands = Matrix.of(lhs, lhs_rows).transpose_(), Matrix.of(rhs, rhs_rows)
        return tgmm_into(out, *operands, bounds)

    def gate(self, preactivation: Tensor, bounds: Tensor, activation: str) -> Tensor:
        hidden = memory.empty(
            (len(preactivation), preactivation.shape[1] // 2), preactivation.dtype
        )
        halves = (x for half in preactivation.chunk(2, 1) for x in (half, half.stride(0)))
        native.call("gated", *halves, hidden, *_gate_options(hidden, bounds, activation))
        # This is an output of the op, which must not show what the memory held before.
        preactivation[bounds[-1] :] = 0
        return hidden

    def gate_backward(
        self, grad: Tensor, preactivation: Tensor, weights: Tensor, bounds: Tensor, activation: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads = memory.empty(preactivation.shape, grad.dtype), torch.empty_like(weights)
        options = _gate_options(grad, bounds, activation)
        operands = grad, preactivation.contiguous(), weights
        native.call("weighted_gate_backward", *operands, *grads, *options)
        return grad, *grads

    def combine(self, values: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        out = memory.empty((len(rows), values.shape[1]), values.dtype)
        sizes = (*rows.shape, values.shape[1])
        native.call("combine", values, rows, weights, out, native.DTYPES[values.dtype], *sizes)
        return out


def _gate_options(hidden: Tensor, bounds: Tensor, activation: str) -> tuple[int, ...]:
    code = list(ACTIVATIONS).index(activation)
    return native.DTYPES[hidden.dtype], code, int(bounds[-1]), hidden.shape[1]


forward = partial(layer.forward, _NativeSteps(gmm_kernels))
backward = partial(layer.backward, _NativeSteps(gmm_kernels))
