"""Embedding, norms and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.rules.declaration import REPLICATED, Declaration, Site
from shardwise.rules.factors import (
    Dim,
    Dims,
    Factor,
    broadcast_shape,
    broadcast_to,
    free,
    whole,
    whole_along,
)
from shardwise.rules.ops import lookup
from shardwise.rules.ops.lookup import no_elements
from shardwise.rules.registry import Op, declares


@declares(functional.embedding)
def _embedding(
    op: Op,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Declaration | None:
    if max_norm is not None or scale_grad_by_freq or sparse or weight.ndim != 2:
        return None
    tokens, width = free(input.shape), Factor(weight.shape[1])
    vocabulary = Factor(len(weight), reduce="sum")

    def look_up_own_rows(here: Site) -> Tensor:
        if not here.is_split(vocabulary):
            return here.call()
        spans = here.spans(vocabulary)
        rows, mine = lookup.lookup_positions(here(input), spans, vocabulary.size)
        padding = None if padding_idx is None else _position(range(len(weight))[padding_idx], spans)
        found = functional.embedding(rows, lookup.at_least_one(here(weight), 0), padding)
        return found.masked_fill_(~mine.unsqueeze(-1), 0)

    operands = {input: tokens, weight: [vocabulary, width]}
    return Declaration(operands, [[*tokens, width]], linear=[[weight]], local=look_up_own_rows)


@declares(torch.embedding)
def _embedding_table_first(op: Op, weight: Tensor, indices: Tensor) -> Declaration | None:
    return _embedding(op, indices, weight)


def _position(index: int, spans: Sequence[range]) -> int | None:
    if not any(index in span for span in spans):
        return None
    return sum(len(range(span.start, min(span.stop, index))) for span in spans)


@declares("layer_norm rms_norm")
def _norm(op: Op, input: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Declaration:
    count = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    dims = whole_along(input.shape, range(-count, 0))
    return Declaration({input: dims}, [dims])


@declares("group_norm")
def _group_norm(op: Op, input: Tensor, num_groups: int, *args: Any, **kwargs: Any) -> Declaration:
    dims = whole_along(input.shape, range(1, input.ndim))
    return Declaration({input: dims}, [dims])


@declares(functional.batch_norm)
def _batch_norm(
    op: Op,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Declaration | None:
    if input.ndim < 2 or (training and running_mean is not None):
        return None
    dims = whole_along(input.shape, [0, *range(2, input.ndim)] if training else [])
    per_channel = (running_mean, running_var, weight, bias)

    def normalize(here: Site) -> Tensor:
        x, (mean, variance, scale, shift) = here(input), map(here, per_channel)
        if not x.numel():
            return no_elements(x.shape, [x, scale, shift])
        return op(x, mean, variance, scale, shift, training, momentum, eps)

    operands = {input: dims, **dict.fromkeys(per_channel, dims[1:2])}
    return Declaration(operands, [dims], local=normalize)


@declares(functional.scaled_dot_product_attention)
def _attention(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Declaration | None:
    if min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
        return REPLICATED
    outer = -3 if enable_gqa else -2
    batch = free(broadcast_shape(*(x.shape[:outer] for x in (query, key, value))))
    heads: list[Dim] = []
    kv_heads: list[Dim] = []
    if enable_gqa:
        if key.shape[-3] != value.shape[-3] or not (key.shape[-3] and query.shape[-3]):
            return None
        groups = Factor(key.shape[-3])
        heads, kv_heads = [(groups, Factor(query.shape[-3] // groups.size))], [groups]
    queries = Factor(query.shape[-2], whole=is_causal and attn_mask is not None)
    keys, width, value_width = whole([key.shape[-2], query.shape[-1], value.shape[-1]])
    operands: dict[Tensor, Dims] = {
        query: [*broadcast_to(query.shape[:outer], batch), *heads, queries, width],
        key: [*broadcast_to(key.shape[:outer], batch), *kv_heads, keys, width],
        value: [*broadcast_to(value.shape[:outer], batch), *kv_heads, keys, value_width],
    }
    if attn_mask is not None:
        operands[attn_mask] = broadcast_to(attn_mask.shape, [*batch, *heads, queries, keys])
    output = [*batch, *heads, queries, value_width]

    def attend(here: Site) -> Tensor:
        shape = [here.size(dim) for dim in output]
        if not math.prod(shape):
            return _no_attention(shape, [here(operand) for operand in operands])
        if not (is_causal and here.is_split(queries)):
            return here.call()
        q, k, v = here(query), here(key), here(value)
        own = lookup.indices(here.spans(queries), q.device)
        visible = torch.arange(keys.size, device=q.device) <= own[:, None]
        return op(q, k, v, visible, dropout_p, scale=scale, enable_gqa=enable_gqa)

    return Declaration(operands, [output], random=dropout_p > 0, local=attend)


def _no_attention(shape: Sequence[int], operands: Sequence[Tensor]) -> Tensor:
    query = operands[0]
    dtype, device = query.dtype, query.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    return no_elements(shape, operands).to(dtype)
