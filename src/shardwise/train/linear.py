"""Dense layers on whichever matmul is faster here."""

import torch
from torch import nn
from torch.nn import functional as F

from shardwise.ops import dense


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    matmul = dense.linear if dense.is_faster(x.device, x.dtype) else F.linear
    return matmul(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)
