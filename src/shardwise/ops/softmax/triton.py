"""Softmax in Triton. `reference` gives the meanings and the letters of the shapes.

A program takes a few queries of one head. A row that fits in registers makes one trip through
memory. A longer row is read twice: once for its running maximum and sum, once to write it.
"""

import sys
from types import ModuleType

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.ops.operands import adjacent
from shardwise.ops.softmax import reference
from shardwise.ops.trial import Inputs
from shardwise.ops.triton import cards, first_use
from shardwise.ops.triton.arithmetic import load_fp32, store_rounded

LONGEST_IN_REGISTERS = 16384
_CHUNK = 8192  # keys at a time in a longer row
_SMALLEST_BLOCK = 4096  # short rows share a program, so that enough loads are in flight
_PER_WARP = 1024
_HIDDEN = tl.constexpr(float("-inf"))
_UNSPECIALIZED = ("heads", "queries", "first", "last")


def forward(
    x: Tensor, mask: Tensor | None, sink: Tensor | None, scale: float, first: int, last: int
) -> tuple[Tensor, Tensor | None]:
    x = adjacent(x)  # Or the strides would decide the order of a row's sum.
    out = x.new_empty(x.shape)
    sink_weight = None if sink is None else x.new_empty(x.shape[:-1], dtype=torch.float32)
    mask_strides = (0, 0, 0, 0) if mask is None else mask.stride()
    arguments = (x, *x.stride(), mask, *mask_strides, sink, out, sink_weight)
    _launch(_forward_kernel, out, arguments, scale, first, last)
    return out, sink_weight


def backward(
    grad: Tensor, out: Tensor, scale: float, first: int, last: int
) -> tuple[Tensor, Tensor]:
    grad_x = out.new_empty(out.shape)
    row_dot = out.new_empty(out.shape[:-1], dtype=torch.float32)
    arguments = (grad, *grad.stride(), out, *out.stride(), grad_x, row_dot)
    _launch(_backward_kernel, grad_x, arguments, scale, first, last)
    return grad_x, row_dot


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return first_use.obstacle(_trial, sys.modules[__name__], reference, device, dtype)


def _trial(kernels: ModuleType, inputs: Inputs) -> dict[str, Tensor | None]:
    results = {}
    for keys in (1008, LONGEST_IN_REGISTERS + 16):
        x, grad, noise = inputs.normal(3, 1, 2, 3, keys)
        hidden, sink = (noise > 1).to(torch.uint8), inputs.normal(2).float()
        options = (0.5, 5, keys - 30)
        out, sink_weight = kernels.forward(x, hidden, sink, *options)
        # Scaled, or the gradient would be too small for fp16 to hold accurately.
        grad_x, _ = kernels.backward(grad * 1024, out, *options)
        results[f"softmax over {keys} keys"] = out
        results[f"the sink's weight among {keys} keys"] = sink_weight
        results[f"the gradient of softmax over {keys} keys"] = grad_x
    return results


def _launch(
    kernel: triton.JITFunction,
    result: Tensor,
    arguments: tuple[object, ...],
    scale: float,
    first: int,
    last: int,
) -> None:
    batch, heads, queries, keys = result.shape
    one_pass = keys <= LONGEST_IN_REGISTERS
    width = max(16, triton.next_power_of_2(keys)) if one_pass else _CHUNK
    height = min(triton.cdiv(_SMALLEST_BLOCK, width), triton.next_power_of_2(queries))
    cards.bind(kernel, batch * heads * triton.cdiv(queries, height), result.device)(
        *arguments,
        *(heads, queries, keys, scale, first, last),
        BANDED=first > 1 - queries or last < keys - 1,
        ONE_PASS=one_pass,
        HEIGHT=height,
        WIDTH=width,
        num_warps=triton.cdiv(height * width, _PER_WARP),
        # Fused, `x * scale - largest` is not zero for the largest score, and can overflow exp.
        enable_fp_fusion=False,
    )


@triton.jit
def _own_rows(heads: tl.tensor, queries: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """This program's batch and head, and a column of its queries."""
    blocks = tl.cdiv(queries, HEIGHT)
    matrix, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    query = block.to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    return (matrix // heads).to(tl.int64), (matrix % heads).to(tl.int64), query


@triton.jit
def _band(query: tl.tensor, keys: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The range of keys that each query sees, within the row."""
    start = tl.minimum(tl.maximum(query + first, 0), keys)
    stop = tl.minimum(tl.maximum(query + last + 1, 0), keys)
    index_type: tl.constexpr = (keys + tl.program_id(0)).dtype  # 32 bits, unless the row needs 64
    return start.to(index_type), stop.to(index_type)


@triton.jit
def _places(
    key: tl.tensor, keys: tl.tensor, is_row: tl.tensor, band: tl.tuple, BANDED: tl.constexpr
) -> tl.tuple:
    """Which places of a block exist, which of those to read, and which of those are in the band.

    Reads round the band out to multiples of 16 keys: an exact edge would forbid vector loads.
    """
    exists = is_row & (key < keys)
    read, seen = exists, exists
    if BANDED:
        start, stop = band
        read = exists & (key // 16 >= start // 16) & (key // 16 < tl.cdiv(stop, 16))
        seen = exists & (key >= start) & (key < stop)
    return exists, read, seen


@triton.jit
def _scores(
    x: tl.tensor,
    x_step: tl.tensor,
    mask: tl.tensor,
    mask_rows: tl.tensor,
    mask_step: tl.tensor,
    scale: tl.tensor,
    key: tl.tensor,
    read: tl.tensor,
    seen: tl.tensor,
) -> tl.tensor:
    scores = load_fp32(x + key.to(tl.int64) * x_step, read) * scale
    if mask is not None:
        entries = mask + mask_rows + key.to(tl.int64) * mask_step
        if mask.dtype.element_ty == tl.uint8:
            seen &= tl.load(entries, mask=read, other=1) == 0
        else:
            bias = load_fp32(entries, read)
            scores += bias
            seen &= bias != _HIDDEN
    return tl.where(seen, scores, _HIDDEN)


@triton.jit
def _shift(largest: tl.tensor) -> tl.tensor:
    """What to subtract before exp. A wholly hidden row must not give `-inf - -inf`."""
    return tl.where(largest == _HIDDEN, 0.0, largest)


@triton.jit
def _weights(scores: tl.tensor, largest: tl.tensor, total: tl.tensor) -> tl.tensor:
    inverse = 1.0 / tl.where(total == 0, 1.0, total)
    return tl.where(scores == _HIDDEN, 0.0, tl.exp(scores - _shift(largest)) * inverse)


@triton.jit
def _absorb(scores: tl.tensor, largest: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Updates each row's largest score, and its sum of `exp(score - largest)`."""
    new_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
    shift = _shift(new_largest)
    total = total * tl.exp(largest - shift) + tl.sum(tl.exp(scores - shift), 1, keep_dims=True)
    return new_largest, total


# fmt: off
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _forward_kernel(
    x: tl.tensor, x_b: tl.tensor, x_h: tl.tensor, x_q: tl.tensor, x_k: tl.tensor,
    mask: tl.tensor, mask_b: tl.tensor, mask_h: tl.tensor, mask_q: tl.tensor, mask_k: tl.tensor,
    sink: tl.tensor, out: tl.tensor, sink_weight: tl.tensor,
    heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, first: tl.tensor, last: tl.tensor,
    BANDED: tl.constexpr, ONE_PASS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:
    # fmt: on
    batch, head, query = _own_rows(heads, queries, HEIGHT)
    is_row = query < queries
    row = (batch * heads + head) * queries + query
    band = _band(query, keys, first, last)
    x_rows = x + batch * x_b + head * x_h + query * x_q
    mask_rows = batch * mask_b + head * mask_h + query * mask_q
    columns = tl.arange(0, WIDTH)[None, :]

    largest = tl.full((HEIGHT, 1), _HIDDEN, tl.float32)
    total = tl.zeros((HEIGHT, 1), tl.float32)
    if sink is not None:
        sink_score = tl.load(sink + head) + tl.zeros((HEIGHT, 1), tl.float32)
        largest, total = _absorb(sink_score, largest, total)

    if ONE_PASS:
        exists, read, seen = _places(columns, keys, is_row, band, BANDED)
        scores = _scores(x_rows, x_k, mask, mask_rows, mask_k, scale, columns, read, seen)
        largest, total = _absorb(scores, largest, total)
        store_rounded(out + row * keys + columns, _weights(scores, largest, total), exists)
    else:
        for start in range(0, keys, WIDTH):
            key = start + columns
            exists, read, seen = _places(key, keys, is_row, band, BANDED)
            scores = _scores(x_rows, x_k, mask, mask_rows, mask_k, scale, key, read, seen)
            largest, total = _absorb(scores, largest, total)
        for start in range(0, keys, WIDTH):
            key = start + columns
            exists, read, seen = _places(key, keys, is_row, band, BANDED)
            scores = _scores(x_rows, x_k, mask, mask_rows, mask_k, scale, key, read, seen)
            store_rounded(out + row * keys + key, _weights(scores, largest, total), exists)

    if sink is not None:
        tl.store(sink_weight + row, _weights(sink_score, largest, total), mask=is_row)


@triton.jit
def _weights_and_gradient(
    out: tl.tensor,
    out_step: tl.tensor,
    grad: tl.tensor,
    grad_step: tl.tensor,
    key: tl.tensor,
    read: tl.tensor,
) -> tl.tuple:
    weights = load_fp32(out + key.to(tl.int64) * out_step, read)
    gradient = load_fp32(grad + key.to(tl.int64) * grad_step, read)
    return weights, tl.where(weights == 0, 0.0, gradient)


@triton.jit
def _score_gradient(
    weights: tl.tensor, gradient: tl.tensor, dot: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    return tl.where(weights == 0, 0.0, (gradient - dot) * weights * scale)


# fmt: off
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _backward_kernel(
    grad: tl.tensor, grad_b: tl.tensor, grad_h: tl.tensor, grad_q: tl.tensor, grad_k: tl.tensor,
    out: tl.tensor, out_b: tl.tensor, out_h: tl.tensor, out_q: tl.tensor, out_k: tl.tensor,
    grad_x: tl.tensor, row_dot: tl.tensor,
    heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    scale: tl.tensor, first: tl.tensor, last: tl.tensor,
    BANDED: tl.constexpr, ONE_PASS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:
    # fmt: on
    batch, head, query = _own_rows(heads, queries, HEIGHT)
    is_row = query < queries
    row = (batch * heads + head) * queries + query
    band = _band(query, keys, first, last)
    grad_rows = grad + batch * grad_b + head * grad_h + query * grad_q
    out_rows = out + batch * out_b + head * out_h + query * out_q
    columns = tl.arange(0, WIDTH)[None, :]

    if ONE_PASS:
        exists, read, _ = _places(columns, keys, is_row, band, BANDED)
        weights, gradient = _weights_and_gradient(out_rows, out_k, grad_rows, grad_k, columns, read)
        dot = tl.sum(weights * gradient, 1, keep_dims=True)
        result = _score_gradient(weights, gradient, dot, scale)
        store_rounded(grad_x + row * keys + columns, result, exists)
    else:
        dot = tl.zeros((HEIGHT, 1), tl.float32)
        for start in range(0, keys, WIDTH):
            key = start + columns
            exists, read, _ = _places(key, keys, is_row, band, BANDED)
            weights, gradient = _weights_and_gradient(out_rows, out_k, grad_rows, grad_k, key, read)
            dot += tl.sum(weights * gradient, 1, keep_dims=True)
        for start in range(0, keys, WIDTH):
            key = start + columns
            exists, read, _ = _places(key, keys, is_row, band, BANDED)
            weights, gradient = _weights_and_gradient(out_rows, out_k, grad_rows, grad_k, key, read)
            result = _score_gradient(weights, gradient, dot, scale)
            store_rounded(grad_x + row * keys + key, result, exists)
    tl.store(row_dot + row, dot, mask=is_row)
