"""Ops that draw random numbers. The runtime makes replicas draw alike and shards differently."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.rules.declaration import REPLICATED, Declaration
from shardwise.rules.factors import Factor, free
from shardwise.rules.ops.elementwise import elementwise, identity
from shardwise.rules.registry import Op, declares


@declares(functional.dropout, torch.dropout, torch.dropout_, functional.alpha_dropout)
def _dropout(
    op: Op, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **old: bool
) -> Declaration:
    if p == 0 or not old.get("train", training):
        return identity(op, input)
    return _draw(op, input)


@declares("bernoulli cauchy exponential geometric log_normal normal poisson random rrelu uniform")
def _draw(op: Op, /, *args: Any, **kwargs: Any) -> Declaration:
    return replace(elementwise(op, *args, **kwargs), random=True)


@declares("rand_like randint_like randn_like")
def _draw_like(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration:
    dims = free(input.shape)
    return Declaration({input: dims}, [dims], unread=[input], random=True)


@declares("multinomial")
def _multinomial(op: Op, input: Tensor, num_samples: int, *args: Any, **kwargs: Any) -> Declaration:
    *rows, classes = free(input.shape)
    return Declaration(
        {input: [*rows, classes]}, [[*rows, Factor(num_samples, whole=True)]], random=True
    )


@declares(
    "binomial dropout1d dropout2d dropout3d feature_alpha_dropout feature_dropout gumbel_softmax",
    "fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices",
    "fractional_max_pool2d fractional_max_pool3d multi_head_attention_forward native_dropout",
    "_sample_dirichlet _standard_gamma",
    torch.alpha_dropout,
    torch.nn.init.kaiming_uniform_,
    torch.nn.init.normal_,
    torch.nn.init.uniform_,
)
def _draw_whole(op: Op, /, *args: Any, **kwargs: Any) -> Declaration:
    return replace(REPLICATED, random=True)
