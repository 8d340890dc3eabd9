"""Matrix products. A split contraction leaves a pending sum."""

import operator
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise.rules.declaration import Declaration
from shardwise.rules.factors import Dim, Factor, broadcast_shape, broadcast_to, free
from shardwise.rules.registry import Op, declares


@declares(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul)
@declares(operator.matmul, "mm bmm mv dot")
def _matmul(op: Op, input: Tensor, other: Tensor | None = None, **named: Any) -> Declaration | None:
    other = next(iter(named.values()), None) if other is None else other
    if not isinstance(other, Tensor) or not (input.ndim and other.ndim):
        return None
    batch = free(broadcast_shape(input.shape[:-2], other.shape[:-2]))
    m, n = free(input.shape[-2:-1]), free(other.shape[1:][-1:])
    k = Factor(input.shape[-1], reduce="sum")
    operands = {
        input: [*broadcast_to(input.shape[:-2], batch), *m, k],
        other: [*broadcast_to(other.shape[:-2], batch), k, *n],
    }
    return Declaration(operands, [[*batch, *m, *n]], linear=[[input], [other]])


@declares(Tensor.__rmatmul__)
def _reflected_matmul(op: Op, other: Tensor, input: Tensor) -> Declaration | None:
    return _matmul(op, input, other)


@declares("addmm addmv baddbmm")
def _add_product(
    op: Op, input: Tensor, *factors: Tensor, beta: Any = 1, alpha: Any = 1, **named: Tensor
) -> Declaration | None:
    left, right = *factors, *(named[name] for name in sorted(named))  # as in batch1, batch2
    product = _matmul(op, left, right)
    return product and _plus(product, input)


@declares(torch.nn.functional.linear)
def linear(op: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Declaration | None:
    if not (input.ndim and weight.ndim):
        return None
    rows, n = free(input.shape[:-1]), free(weight.shape[:-1])
    k = Factor(input.shape[-1], reduce="sum")
    product = Declaration({input: [*rows, k], weight: [*n, k]}, [[*rows, *n]], [[input], [weight]])
    return product if bias is None else _plus(product, bias)


@declares("outer ger")
def _outer(op: Op, input: Tensor, vec2: Tensor) -> Declaration:
    rows, columns = free(input.shape), free(vec2.shape)
    return Declaration({input: rows, vec2: columns}, [[*rows, *columns]], [[input], [vec2]])


@declares(torch.einsum)
def _einsum(op: Op, equation: Any, *operands: Any) -> Declaration | None:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str):
        return None
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if len(terms.split(",")) != len(operands):
        return None
    labels = [_labels(term, x.ndim) for term, x in zip(terms.split(","), operands, strict=True)]
    if any(len(own) != x.ndim for own, x in zip(labels, operands, strict=True)):
        return None
    sizes: dict[str | int, tuple[int, ...]] = {}
    for own, operand in zip(labels, operands, strict=True):
        for label, size in zip(own, operand.shape, strict=True):
            sizes[label] = broadcast_shape(sizes.get(label, ()), [size])
    diagonal = {label for own in labels for label, count in Counter(own).items() if count > 1}
    factors = {
        label: Factor(size, whole=label in diagonal, reduce="sum")
        for label, (size,) in sizes.items()
    }
    if not arrow:
        counts = Counter(filter(str.isalpha, terms))
        result = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    batch_ndim = sum(isinstance(label, int) for label in factors)
    kept = _labels(result, len(result.replace("...", "")) + batch_ndim)
    if not factors.keys() >= set(kept):
        return None
    dims: dict[Tensor, list[Dim]] = {
        operand: broadcast_to(operand.shape, [factors[label] for label in own])
        for own, operand in zip(labels, operands, strict=True)
    }
    output, linear = [factors[label] for label in kept], [[each] for each in operands]
    return Declaration(dims, [output], linear, view=len(operands) == 1)


def _labels(term: str, ndim: int) -> list[str | int]:
    """An einsum term's letters. The dimensions under `...` are numbered from the right."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - ndim if dots else 0, 0), *after]


def _plus(product: Declaration, addend: Tensor) -> Declaration:
    assert product.outputs is not None
    operands = {**product.operands, addend: broadcast_to(addend.shape, product.outputs[0])}
    return replace(product, operands=operands, addends=[addend])
