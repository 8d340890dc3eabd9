"""The steps that an experts layer is made of, in plain PyTorch around any back end's gmm.

A back end overrides those that it can do faster. What a step gives for rows past `bounds[-1]` is
arbitrary, and never reaches a result.
"""

from types import ModuleType

import torch
from torch import Tensor

from shardwise.ops.experts.activations import ACTIVATIONS
from shardwise.ops.operands import widen
from shardwise.ops.quantized import Weight


class Steps:
    def __init__(self, gmm_kernels: ModuleType) -> None:
        self._kernels = gmm_kernels

    def gmm(
        self,
        lhs: Tensor,
        lhs_rows: Tensor | None,
        rhs: Weight,
        bounds: Tensor,
        plus: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """`lhs[lhs_rows]` times each group's `rhs`, plus the gmm of a low-rank pair if given."""
        product = self._kernels.gmm(_take(lhs, lhs_rows), rhs, bounds, None, lhs.dtype)
        return product if plus is None else product.add_(self.gmm(plus[0], None, plus[1], bounds))

    def tgmm(
        self,
        lhs: Tensor,
        lhs_rows: Tensor | None,
        rhs: Tensor,
        rhs_rows: Tensor | None,
        bounds: Tensor,
    ) -> Tensor:
        """For each group, its part of `lhs[lhs_rows].T @ rhs[rhs_rows]`."""
        lhs, rhs = _take(lhs, lhs_rows), _take(rhs, rhs_rows)
        return self._kernels.tgmm(lhs.T, rhs, bounds, None, lhs.dtype)

    def gate(self, preactivation: Tensor, bounds: Tensor, activation: str) -> Tensor:
        """[S, 2F] -> [S, F]"""
        gate, up = widen(preactivation).tensor_split(2, dim=1)
        return (ACTIVATIONS[activation].function(gate) * up).to(preactivation.dtype)

    def gate_backward(
        self, grad: Tensor, preactivation: Tensor, weights: Tensor, bounds: Tensor, activation: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Differentiate `gate(preactivation) * weights[:, None]`, where `weights` is widened.

        Returns that product, and the gradients of `preactivation` and `weights`.
        """
        function, backward = ACTIVATIONS[activation]
        gate, up = widen(preactivation).tensor_split(2, dim=1)
        opening = function(gate)
        hidden = opening * up
        grad_weights = (hidden * grad).sum(1)
        grad = grad * weights[:, None]
        grad_preactivation = torch.cat([backward(grad * up, gate), grad * opening], dim=1)
        dtype = preactivation.dtype
        return (hidden * weights[:, None]).to(dtype), grad_preactivation.to(dtype), grad_weights

    def combine(self, values: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
        """[S, H] -> [T, H]: the sum of each token's `rows`, weighted if asked, rounded once."""
        total = widen(values.new_zeros(len(rows), values.shape[1]))
        for choice, row in enumerate(rows.unbind(1)):
            term = values[row] if weights is None else values[row] * weights[:, choice, None]
            total += term.where(row[:, None] >= 0, 0)
        return total.to(values.dtype)


def _take(matrix: Tensor, rows: Tensor | None) -> Tensor:
    return matrix if rows is None else matrix.index_select(0, rows)
