"""An embedding whose gradient reuses memory on the CPU.

torch takes fresh pages for it in every backward pass. Faulting them in costs a small model a
twentieth of its step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from shardwise.ops import memory


class Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        is_plain = self.max_norm is None and not (self.sparse or self.scale_grad_by_freq)
        if is_plain and weight.is_cpu and not has_torch_function((input, weight)):
            return _Lookup.apply(input, weight, self.padding_idx)
        return super().forward(input)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding = weight.shape, padding
        return torch.embedding(weight, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seen, places = ctx.saved_tensors[0].unique(return_inverse=True)
        total = memory.empty(ctx.shape, grad.dtype).zero_()
        # torch's own sums, so that the bits are those of a sharded table.
        total[seen] = torch.ops.aten.embedding_dense_backward(grad, places, len(seen), -1, False)
        if ctx.padding is not None:
            total[ctx.padding] = 0
        return None, total, None
