"""Attention in plain PyTorch, for any device. Every back end has these two functions.

Shapes: T tokens, A query heads, G key heads, R = A / G, D and E the sizes of a key and a value,
Q queries of a block, K keys that they see.

Operands share one dtype, are not empty, and have a unit last stride. `sink` [A] and `lse` [A, T]
are at least fp32, and `lse` includes the sink. Results are fresh and contiguous.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from shardwise.ops.attention.packing import Options, Packing
from shardwise.ops.operands import widen, without_autocast

_QUERIES = 128


def forward(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, packing: Packing, options: Options
) -> tuple[Tensor, Tensor]:
    """The output [T, A, E] and `lse`, the log of each row's sum of exponentials."""
    q_GRTD, k_G1TD, v_G1TE = (_by_group(x, k.shape[1]) for x in (q, k, v))
    out_GRTE = q_GRTD.new_empty(*q_GRTD.shape[:3], v.shape[2])
    lse_GRT = q_GRTD.new_empty(q_GRTD.shape[:3])
    with without_autocast(q):
        for queries, keys, hidden_QK in _blocks(packing, options, q.device):
            scores = _scores(q_GRTD[:, :, queries], k_G1TD[:, :, keys], options)
            lse = scores.masked_fill_(hidden_QK, -torch.inf).logsumexp(3)
            if sink is not None:
                lse = lse.logaddexp(sink.view(*lse.shape[:2], 1))
            out_GRTE[:, :, queries] = scores.sub_(lse[..., None]).exp_() @ v_G1TE[:, :, keys]
            lse_GRT[:, :, queries] = lse
    return _by_token(out_GRTE, q.dtype), lse_GRT.flatten(0, 1).clone()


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
    """The gradients of q, k and v."""
    grad_GRTE, q_GRTD, k_G1TD, v_G1TE, out_GRTE = (
        _by_group(x, k.shape[1]) for x in (grad, q, k, v, out)
    )
    lse_GRT1 = lse.view(*q_GRTD.shape[:3], 1)
    row_dots = (grad_GRTE * out_GRTE).sum(3, keepdim=True)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q_GRTD, k_G1TD, v_G1TE))
    with without_autocast(q):
        for queries, keys, hidden_QK in _blocks(packing, options, q.device):
            its_grad, its_q = grad_GRTE[:, :, queries], q_GRTD[:, :, queries]
            scores = _scores(its_q, k_G1TD[:, :, keys], options)
            weights = (scores - lse_GRT1[:, :, queries]).exp_().masked_fill_(hidden_QK, 0)
            grad_scores = its_grad @ v_G1TE[:, :, keys].mT - row_dots[:, :, queries]
            grad_scores *= weights * options.scale
            if options.softcap is not None:
                grad_scores *= 1 - (scores / options.softcap).square()
            grad_q[:, :, queries] = grad_scores @ k_G1TD[:, :, keys]
            grad_k[:, :, keys] += (grad_scores.mT @ its_q).sum(1, keepdim=True)
            grad_v[:, :, keys] += (weights.mT @ its_grad).sum(1, keepdim=True)
    return _by_token(grad_q, q.dtype), _by_token(grad_k, q.dtype), _by_token(grad_v, q.dtype)


def _by_group(x: Tensor, groups: int) -> Tensor:
    return widen(x).transpose(0, 1).unflatten(0, (groups, -1))


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    by_token = x.flatten(0, 1).transpose(0, 1)
    return by_token.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _scores(q: Tensor, k: Tensor, options: Options) -> Tensor:
    scores, cap = (q @ k.mT).mul_(options.scale), options.softcap
    return scores if cap is None else scores.div_(cap).tanh_().mul_(cap)


def _blocks(
    packing: Packing, options: Options, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some queries of one document, the keys that any of them sees, and which pairs are hidden."""
    start = 0
    for length in packing.lengths:
        window, end = options.window or length, start + length
        for first in range(start, end, _QUERIES):
            stop, first_key = min(first + _QUERIES, end), max(first - window + 1, start)
            keys = torch.arange(first_key, stop, device=device)
            behind = keys[first - first_key :, None] - keys
            yield slice(first, stop), slice(first_key, stop), (behind < 0) | (behind >= window)
        start = end
