"""Attention in Triton. `reference` gives the meanings.

A program takes one tile of one document and one head, and never reads outside that document. The
backward pass is two kernels, one by queries and one by keys, so that it needs no float atomic.
Scores are kept in base 2.
"""

import math
import sys

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.ops.attention import reference
from shardwise.ops.attention.packing import Options, Packing
from shardwise.ops.attention.trial import trial
from shardwise.ops.triton import cards, first_use
from shardwise.ops.triton.arithmetic import add_product, narrow, store_rounded, tanh, widen

_LOG2_E = tl.constexpr(math.log2(math.e))
# A row's running maximum starts here and not at -inf, since a window may hide a whole step.
_FLOOR = tl.constexpr(-1e38)
_LONGEST_STEP = 1 << 23  # between tokens, for offsets within a tile to fit in 32 bits
_UNSPECIALIZED = ("tokens", "window", "heads", "kv_heads")


def forward(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, packing: Packing, options: Options
) -> tuple[Tensor, Tensor]:
    if (tiles := _tiles(q, v)) is None:
        return reference.forward(q, k, v, sink, packing, options)
    tokens, heads, _ = q.shape
    out = q.new_empty(tokens, heads, v.shape[2])
    lse = q.new_empty(heads, tokens, dtype=torch.float32)
    table = packing.tiles(q.device, tiles.forward.height, last_first=True)
    _launch(_forward_kernel, tiles.forward, table, heads, (q, k, v), (sink, out, lse), options)
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    packing: Packing,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    if (tiles := _tiles(q, v)) is None:
        return reference.backward(grad, q, k, v, out, lse, packing, options)
    (tokens, heads, _), kv_heads, inputs = q.shape, k.shape[1], (q, k, v, grad)
    grad_q, row_dots = q.new_empty(q.shape), torch.empty_like(lse)
    table = packing.tiles(q.device, tiles.queries.height, last_first=True)
    others = (out, lse, row_dots, grad_q)
    _launch(_queries_kernel, tiles.queries, table, heads, inputs, others, options)

    table = packing.tiles(q.device, tiles.keys.height, last_first=False)
    # With too few programs to fill the card, each query head gets its own, and they are summed.
    shares = kv_heads if cards.fills(tiles.keys, q.device, len(table) * kv_heads) else heads
    grad_k, grad_v = (x.new_empty(tokens, shares, x.shape[2]) for x in (k, v))
    others = (lse, row_dots, grad_k, grad_v)
    _launch(_keys_kernel, tiles.keys, table, shares, inputs, others, options)
    if shares > kv_heads:
        grad_k, grad_v = (x.unflatten(1, (kv_heads, -1)).sum(2) for x in (grad_k, grad_v))
    return grad_q, grad_k, grad_v


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return first_use.obstacle(trial, sys.modules[__name__], reference, device, dtype)


def _padded(size: int) -> int:
    # Triton is known to miscompile chained products 16 or 32 wide on Hopper. See docs/gpu.md.
    return max(64, cards.power_of_two(size))


def _tiles(q: Tensor, v: Tensor) -> cards.AttentionTiles | None:
    return cards.attention_tiles(_padded(max(q.shape[2], v.shape[2])), q.dtype, q.device)


def _launch(
    kernel: triton.JITFunction,
    tiles: cards.Tiles,
    table: Tensor,
    programs_a_tile: int,
    inputs: tuple[Tensor, ...],
    others: tuple[Tensor | None, ...],
    options: Options,
) -> None:
    inputs = tuple(x if x.stride(0) < _LONGEST_STEP else x.contiguous() for x in inputs)
    q, k, v, *_ = inputs
    cards.bind(kernel, len(table) * programs_a_tile, q.device)(
        *(argument for x in inputs for argument in (x, x.stride(0), x.stride(1))),
        *(*others, table, *q.shape[:2], k.shape[1], *options),
        *(q.shape[2], _padded(q.shape[2]), v.shape[2], _padded(v.shape[2])),
        *(tiles.height, tiles.width, cards.precision(q.dtype)),
        *([programs_a_tile > k.shape[1]] if kernel is _keys_kernel else []),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


@triton.jit
def _own_tile(table: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """The head, the document's first token and its length, and the tile's place within it."""
    entry = table + 3 * (tl.program_id(0) // heads)
    head = (tl.program_id(0) % heads).to(tl.int64)
    return head, tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)


# fmt: off
@triton.jit
def _places(
    base: tl.tensor, step: tl.tensor, first: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """Pointers to ROWS rows of a document's head, and which of them exist.

    Offsets within the tile have 32 bits, which halves the registers that they take.
    """
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    inside = rows < length - first
    if SIZE < PADDED:
        inside &= columns < SIZE
    return base + tl.cast(first, tl.int64) * step + (rows * step + columns), inside


# fmt: off
@triton.jit
def _load(
    base: tl.tensor, step: tl.tensor, first: tl.tensor, length: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    pointers, inside = _places(base, step, first, length, ROWS, SIZE, PADDED)
    return tl.load(pointers, mask=inside, other=0.0)


# fmt: off
@triton.jit
def _store(
    out: tl.tensor, values: tl.tensor, start: tl.tensor, head: tl.tensor, heads: tl.tensor,
    first: tl.tensor, length: tl.tensor, SIZE: tl.constexpr,
) -> None:
    # fmt: on
    base, step = out + (start * heads + head) * SIZE, heads * SIZE
    pointers, inside = _places(base, step, first, length, values.shape[0], SIZE, values.shape[1])
    store_rounded(pointers, values, inside)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`a @ b.T`."""
    return add_product(tl.zeros((a.shape[0], b.shape[0]), tl.float32), a, b.T, PRECISION)


@triton.jit
def _scores(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is None:
        scores = products * (scale * _LOG2_E)
    else:
        scores = tanh(products * (scale / softcap)) * (softcap * _LOG2_E)
    return scores


@triton.jit
def _through_cap(grad: tl.tensor, scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        share = scores * (1 / (softcap * _LOG2_E))
        grad *= 1 - share * share
    return grad


@triton.jit
def _visible(query: tl.tensor, key: tl.tensor, window: tl.tensor) -> tl.tensor:
    visible = key <= query
    if window is not None:
        visible &= query - key < window
    return visible


@triton.jit
def _key_runs(
    first: tl.tensor, length: tl.tensor, window: tl.tensor, HEIGHT: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """The edges of three runs of keys. A tile's queries see all of the middle one."""
    diagonal = first // STEP * STEP
    earliest, whole = diagonal * 0, diagonal * 0
    if window is not None:
        earliest = tl.maximum(first - window + 1, 0) // STEP * STEP
        whole = tl.minimum(tl.cdiv(tl.maximum(first + HEIGHT - window, 0), STEP) * STEP, diagonal)
    return earliest, whole, diagonal, tl.minimum(first + HEIGHT, length)


@triton.jit
def _query_runs(
    first: tl.tensor, length: tl.tensor, window: tl.tensor, HEIGHT: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """The edges of three runs of queries. All of the middle one see every key of a tile."""
    past_diagonal = tl.minimum(first + tl.cdiv(HEIGHT, STEP) * STEP, length)
    whole, stop = length, length
    if window is not None:
        whole = first + tl.minimum(window // STEP * STEP, length - first)
        whole = tl.maximum(whole, past_diagonal)
        stop = first + tl.minimum(HEIGHT - 1 + window, length - first)
    return first, past_diagonal, whole, stop


# fmt: off
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _forward_kernel(
    q: tl.tensor, q_t: tl.tensor, q_h: tl.tensor, k: tl.tensor, k_t: tl.tensor, k_h: tl.tensor,
    v: tl.tensor, v_t: tl.tensor, v_h: tl.tensor,
    sink: tl.tensor, out: tl.tensor, lse: tl.tensor,
    table: tl.tensor, tokens: tl.tensor, heads: tl.tensor, kv_heads: tl.tensor,
    scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    D: tl.constexpr, D_PADDED: tl.constexpr, E: tl.constexpr, E_PADDED: tl.constexpr,
    HEIGHT: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    # fmt: on
    head, start, length, first = _own_tile(table, heads)
    kv_head, queries = head // (heads // kv_heads), first + tl.arange(0, HEIGHT)
    k += start * k_t + kv_head * k_h
    v += start * v_t + kv_head * v_h
    own_q = _load(q + start * q_t + head * q_h, q_t, first, length, HEIGHT, D, D_PADDED)

    largest, mass = tl.full((HEIGHT,), _FLOOR, tl.float32), tl.zeros((HEIGHT,), tl.float32)
    if sink is not None:
        logit = tl.load(sink + head) * _LOG2_E
        largest = tl.maximum(largest, logit)
        mass += tl.where(logit < _FLOOR, 0.0, 1.0)
    total = tl.zeros((HEIGHT, E_PADDED), tl.float32)
    edges = _key_runs(first, length, window, HEIGHT, STEP)
    for RUN in tl.static_range(1 if window is None else 0, 3):
        for first_key in range(edges[RUN], edges[RUN + 1], STEP):
            keys = first_key + tl.arange(0, STEP)
            its_k = _load(k, k_t, first_key, length, STEP, D, D_PADDED)
            scores = _scores(_product(own_q, its_k, PRECISION), scale, softcap)
            if RUN != 1:
                visible = _visible(queries[:, None], keys[None, :], window)
                scores = tl.where(visible, scores, float("-inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
            largest, mass = new_largest, mass * kept + tl.sum(weights, 1)
            its_v = _load(v, v_t, first_key, length, STEP, E, E_PADDED)
            weights = narrow(weights, its_v.dtype)
            total = add_product(total * kept[:, None], weights, its_v, PRECISION)

    _store(out, total * (1 / mass)[:, None], start, head, heads, first, length, E)
    own_lse = (largest + tl.log2(mass)) / _LOG2_E
    tl.store(lse + head * tokens + start + queries, own_lse, mask=queries < length)


# fmt: off
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _queries_kernel(
    q: tl.tensor, q_t: tl.tensor, q_h: tl.tensor, k: tl.tensor, k_t: tl.tensor, k_h: tl.tensor,
    v: tl.tensor, v_t: tl.tensor, v_h: tl.tensor, grad: tl.tensor, g_t: tl.tensor, g_h: tl.tensor,
    out: tl.tensor, lse: tl.tensor, row_dots: tl.tensor, grad_q: tl.tensor,
    table: tl.tensor, tokens: tl.tensor, heads: tl.tensor, kv_heads: tl.tensor,
    scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    D: tl.constexpr, D_PADDED: tl.constexpr, E: tl.constexpr, E_PADDED: tl.constexpr,
    HEIGHT: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:
    # fmt: on
    """The gradient of q, and for `_keys_kernel` each row's dot product of `grad` and `out`."""
    head, start, length, first = _own_tile(table, heads)
    kv_head, queries = head // (heads // kv_heads), first + tl.arange(0, HEIGHT)
    k += start * k_t + kv_head * k_h
    v += start * v_t + kv_head * v_h
    own_q = _load(q + start * q_t + head * q_h, q_t, first, length, HEIGHT, D, D_PADDED)
    own_grad = _load(grad + start * g_t + head * g_h, g_t, first, length, HEIGHT, E, E_PADDED)
    out += (start * heads + head) * E
    own_out = _load(out, heads * E, first, length, HEIGHT, E, E_PADDED)
    rows, dots = head * tokens + start + queries, tl.sum(widen(own_grad) * widen(own_out), 1)
    tl.store(row_dots + rows, dots, mask=queries < length)
    own_lse = tl.load(lse + rows, mask=queries < length, other=0.0) * _LOG2_E

    total = tl.zeros((HEIGHT, D_PADDED), tl.float32)
    edges = _key_runs(first, length, window, HEIGHT, STEP)
    for RUN in tl.static_range(1 if window is None else 0, 3):
        for first_key in range(edges[RUN], edges[RUN + 1], STEP):
            keys = first_key + tl.arange(0, STEP)
            its_k = _load(k, k_t, first_key, length, STEP, D, D_PADDED)
            its_v = _load(v, v_t, first_key, length, STEP, E, E_PADDED)
            scores = _scores(_product(own_q, its_k, PRECISION), scale, softcap)
            grad_weights = _product(own_grad, its_v, PRECISION)
            weights = tl.exp2(scores - own_lse[:, None])
            if RUN != 1:
                weights = tl.where(_visible(queries[:, None], keys[None, :], window), weights, 0.0)
            grad_scores = _through_cap(weights * (grad_weights - dots[:, None]), scores, softcap)
            total = add_product(total, narrow(grad_scores, its_k.dtype), its_k, PRECISION)
    _store(grad_q, total * scale, start, head, heads, first, length, D)


# fmt: off
@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _keys_kernel(
    q: tl.tensor, q_t: tl.tensor, q_h: tl.tensor, k: tl.tensor, k_t: tl.tensor, k_h: tl.tensor,
    v: tl.tensor, v_t: tl.tensor, v_h: tl.tensor, grad: tl.tensor, g_t: tl.tensor, g_h: tl.tensor,
    lse: tl.tensor, row_dots: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    table: tl.tensor, tokens: tl.tensor, heads: tl.tensor, kv_heads: tl.tensor,
    scale: tl.tensor, window: tl.tensor, softcap: tl.tensor,
    D: tl.constexpr, D_PADDED: tl.constexpr, E: tl.constexpr, E_PADDED: tl.constexpr,
    HEIGHT: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr, EACH_HEAD: tl.constexpr,
) -> None:
    # fmt: on
    """The gradients of k and v: from all of a key head's query heads, or with EACH_HEAD from one.

    Queries past the document's end load as zeros, and so add nothing.
    """
    shares = heads if EACH_HEAD else kv_heads
    share, start, length, first = _own_tile(table, shares)
    kv_head, keys = share // (shares // kv_heads), first + tl.arange(0, HEIGHT)
    own_k = _load(k + start * k_t + kv_head * k_h, k_t, first, length, HEIGHT, D, D_PADDED)
    own_v = _load(v + start * v_t + kv_head * v_h, v_t, first, length, HEIGHT, E, E_PADDED)

    total_k = tl.zeros((HEIGHT, D_PADDED), tl.float32)
    total_v = tl.zeros((HEIGHT, E_PADDED), tl.float32)
    edges = _query_runs(first, length, window, HEIGHT, STEP)
    for member in tl.range(1 if EACH_HEAD else heads // kv_heads, disable_licm=True):
        head = share * (heads // shares) + member
        head_q, head_grad = q + start * q_t + head * q_h, grad + start * g_t + head * g_h
        rows = head * tokens + start
        for RUN in tl.static_range(2 if window is None else 3):
            for first_query in range(edges[RUN], edges[RUN + 1], STEP):
                queries = first_query + tl.arange(0, STEP)
                its_q = _load(head_q, q_t, first_query, length, STEP, D, D_PADDED)
                its_grad = _load(head_grad, g_t, first_query, length, STEP, E, E_PADDED)
                its_lse = tl.load(lse + rows + queries, mask=queries < length, other=0.0)
                dots = tl.load(row_dots + rows + queries, mask=queries < length, other=0.0)
                scores = _scores(_product(own_k, its_q, PRECISION), scale, softcap)
                grad_weights = _product(own_v, its_grad, PRECISION)
                weights = tl.exp2(scores - (its_lse * _LOG2_E)[None, :])
                if RUN != 1:
                    visible = _visible(queries[None, :], keys[:, None], window)
                    weights = tl.where(visible, weights, 0.0)
                grad_scores = weights * (grad_weights - dots[None, :])
                grad_scores = narrow(_through_cap(grad_scores, scores, softcap), its_q.dtype)
                total_v = add_product(total_v, narrow(weights, its_q.dtype), its_grad, PRECISION)
                total_k = add_product(total_k, grad_scores, its_q, PRECISION)
    _store(grad_k, total_k * scale, start, share, shares, first, length, D)
    _store(grad_v, total_v, start, share, shares, first, length, E)
