"""What recurrent layers and rotary embeddings are made of: ops along whole trailing dimensions."""

from typing import Any

import torch
from torch import Tensor

from shardwise.rules.declaration import Declaration, Site
from shardwise.rules.factors import (
    Dims,
    Factor,
    broadcast_shape,
    broadcast_to,
    free,
    position,
    whole,
    whole_along,
)
from shardwise.rules.ops.lookup import no_elements
from shardwise.rules.registry import Op, declares


@declares("conv1d")
def _conv1d(
    op: Op,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Declaration:
    """Split between groups, of which a depthwise convolution has one for each channel."""
    *batch, length = (*free(input.shape[:-2]), *whole(input.shape[-1:]))
    shape = op(input, weight, bias, stride, padding, dilation, groups).shape
    group, inputs, outputs = Factor(groups), *whole([weight.shape[1], len(weight) // groups])
    operands: dict[Any, Dims] = {
        input: [*batch, (group, inputs), length],
        weight: [(group, outputs), inputs, *whole(weight.shape[2:])],
        bias: [(group, outputs)],
    }
    result: Dims = [*batch, (group, outputs), *whole(shape[-1:])]

    def convolve(here: Site) -> Tensor:
        parts = here(input), here(weight), here(bias)
        if own := here.size(group):
            return op(*parts, stride, padding, dilation, own)
        return no_elements([here.size(dim) for dim in result], parts)

    return Declaration(operands, [result], local=convolve)


@declares(torch.linalg.solve_triangular)
def _solve_triangular(op: Op, input: Tensor, B: Tensor, **_: Any) -> Declaration:
    batch = free(broadcast_shape(input.shape[:-2], B.shape[:-2]))
    matrix = whole(B.shape[-2:])
    operands = {
        input: [*broadcast_to(input.shape[:-2], batch), *whole(input.shape[-2:])],
        B: [*broadcast_to(B.shape[:-2], batch), *matrix],
    }
    return Declaration(operands, [[*batch, *matrix]])


@declares(Tensor.unfold)
def _unfold(op: Op, input: Tensor, dimension: int, size: int, step: int) -> Declaration | None:
    if not input.ndim:
        return None
    dims, along = whole_along(input.shape, [dimension]), position(dimension, input.ndim)
    windows, window = whole([(input.shape[along] - size) // step + 1, size])
    result = [*dims[:along], windows, *dims[along + 1 :], window]
    return Declaration({input: dims}, [result], linear=[[input]], copies=True, view=True)


@declares(torch.view_as_complex)
def _view_as_complex(op: Op, input: Tensor) -> Declaration:
    dims = whole_along(input.shape, [-1])
    return Declaration({input: dims}, [dims[:-1]], view=True)


@declares(torch.view_as_real)
def _view_as_real(op: Op, input: Tensor) -> Declaration:
    dims = free(input.shape)
    return Declaration({input: dims}, [[*dims, *whole([2])]], view=True)
