"""The public function: checks its arguments and hands them to the custom op."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.errors import UsageError
from shardwise.ops import backends
from shardwise.ops.attention.op import attention_op
from shardwise.ops.attention.packing import Packing
from shardwise.ops.operands import FLOATS, INTEGERS, autocast, check_same, check_shape, check_tensor

_MOST_TOKENS = 2**31 - 2**10


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int] | Tensor | Packing,
    *,
    scale: float | None = None,
    window: int | None = None,
    sink: Tensor | None = None,
    softcap: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Causal attention within each of the documents that lie end to end. Returns [T, A, Dv].

    It never holds a document's scores, so its memory is linear in T.

    Args:
        q: [T, A, D].
        k: [T, G, D]. Each key head serves A / G neighbouring query heads.
        v: [T, G, Dv].
        lengths: Of the documents. They sum to T, and may be zero. The host needs them, so a
            tensor on a GPU is read back, which stalls it.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        window: How many keys a query sees, its own included.
        sink: [A], one more logit in each row's softmax, with no value. It is neither scaled nor
            capped, and is differentiable.
        softcap: Scaled scores become `softcap * tanh(scores / softcap)`.
        backend: "cpu", "triton", "torch", "reference", or None for the fastest.
    """
    packing = lengths if isinstance(lengths, Packing) else Packing(_checked_lengths(lengths))
    _check_operands(q, k, v, sink, packing)
    if has_torch_function(operands := (q, k, v, sink)):
        options: dict[str, Any] = {
            "scale": scale,
            "window": window,
            "softcap": softcap,
            "backend": backend,
        }
        return handle_torch_function(attention, operands, q, k, v, packing, sink=sink, **options)
    _check_options(scale, window, softcap)
    backends.check_name(backend)
    if backends.is_torchax(q):
        raise UsageError("attention cannot take torchax's tensors. Use torch's own there.")
    q, k, v = autocast(q), autocast(k), autocast(v)
    check_same("dtype", q=q, k=k, v=v)
    if sink is not None:
        sink = sink.to(torch.promote_types(q.dtype, torch.float32))
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    window = None if window is None or window >= max(packing.lengths, default=0) else int(window)
    softcap = None if softcap is None else float(softcap)
    return attention_op(q, k, v, sink, packing.lengths, scale, window, softcap, backend)[0]


def _checked_lengths(lengths: Sequence[int] | Tensor) -> tuple[int, ...]:
    if isinstance(lengths, Tensor):
        check_tensor("lengths", lengths, "documents", INTEGERS)
        lengths = lengths.tolist()
    try:
        listed = list(lengths)
    except TypeError:
        raise UsageError(f"lengths={lengths!r} must list each document's tokens.") from None
    for length in listed:
        if not _is_whole(length) or length < 0:
            raise UsageError(f"lengths holds {length!r}, but each is a whole number, at least 0.")
    return tuple(int(length) for length in listed if length)


def _is_whole(number: object) -> bool:
    return isinstance(number, (int, Integral, torch.SymInt)) and not isinstance(number, bool)


def _check_operands(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, packing: Packing) -> None:
    check_tensor("q", q, "T, A, D", FLOATS)
    check_tensor("k", k, "T, G, D", FLOATS)
    check_tensor("v", v, "T, G, Dv", FLOATS)
    (tokens, heads, size), groups = q.shape, k.shape[1]
    check_shape("k", k, (tokens, groups, size), "[T, G, D] for q of [T, A, D]")
    check_shape("v", v, (tokens, groups, v.shape[2]), "[T, G, Dv] for k of [T, G, D]")
    if heads and (not groups or heads % groups):
        raise UsageError(f"q has {heads} heads, which must be a multiple of k's {groups}.")
    if not size:
        raise UsageError("q and k have heads of size 0, which give no scores.")
    if sink is not None:
        check_tensor("sink", sink, "A", FLOATS)
        check_shape("sink", sink, (heads,), "one logit for each head of q")
    check_same("device", q=q, k=k, v=v, sink=sink)
    if (total := sum(packing.lengths)) != tokens:
        raise UsageError(
            f"lengths sum to {total}, but q has {tokens} tokens. Give each document's length, not "
            "its offset, and count any padding as a document."
        )
    if tokens > _MOST_TOKENS:
        raise UsageError(f"q has {tokens:,} tokens, past the limit of {_MOST_TOKENS:,}.")


def _check_options(scale: object, window: int | None, softcap: object) -> None:
    if scale is not None and not (isinstance(scale, Real) and -math.inf < float(scale) < math.inf):
        raise UsageError(f"scale={scale!r} must be a finite number, or None for D ** -0.5.")
    if window is not None and not (_is_whole(window) and window >= 1):
        raise UsageError(
            f"window={window!r} must be a whole number of keys, at least 1 as it counts the "
            "query's own. Pass None for no window."
        )
    if softcap is not None and not (isinstance(softcap, Real) and 0 < float(softcap) < math.inf):
        raise UsageError(
            f"softcap={softcap!r} must be a finite number above 0, or None for no cap."
        )
