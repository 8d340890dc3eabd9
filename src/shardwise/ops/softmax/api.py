"""The public function: checks its arguments and hands them to the custom op."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.errors import UsageError
from shardwise.ops.backends import check_name, is_torchax
from shardwise.ops.operands import FLOATS, check_same, widen
from shardwise.ops.softmax.op import UNBOUNDED, softmax_op

_MASK_DTYPES = (torch.bool, torch.uint8, *FLOATS)
# Autocast runs torch.softmax in fp32 on these devices, and leaves it alone on a CPU.
_AUTOCAST_WIDENS = ("cuda", "xpu", "mps")


def scaled_softmax(
    x: Tensor,
    mask: Tensor | None = None,
    scale: float = 1.0,
    *,
    causal: bool = False,
    window: Sequence[int] | None = None,
    sink: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Softmax over the last dimension of `x * scale`, where `x` is [..., heads, sq, sk].

    Mask, `causal` and `window` combine. A hidden key gets exactly zero weight, and a row with
    every key hidden gives zeros and a zero gradient.

    Args:
        x: The scores. One dimension is enough, and stands for a single query.
        mask: Broadcasts to `x`. A bool or uint8 mask hides where it is true. A float mask is
            added after scaling, hides where it is -inf, and is differentiable.
        scale: Multiplies `x`, but neither `mask` nor `sink`.
        causal: Query i sees key j when `j <= i + sk - sq`.
        window: `(left, right)`, the number of keys seen on each side of that diagonal, or -1 for
            all of them.
        sink: One more logit for each head, [heads]. It takes its share of every row, is left out
            of the result, and is differentiable.
        backend: "cpu", "triton" or "reference". None picks the fastest that applies.
    """
    operands = (x, mask, sink)
    if has_torch_function(operands):
        options: dict[str, Any] = {
            "causal": causal,
            "window": window,
            "sink": sink,
            "backend": backend,
        }
        return handle_torch_function(scaled_softmax, operands, x, mask, scale, **options)

    _check_scores(x, scale)
    if mask is not None:
        _check_mask(mask, x)
    if sink is not None:
        _check_sink(sink, x)
    check_same("device", x=x, mask=mask, sink=sink)
    check_name(backend)
    if is_torchax(x):
        raise UsageError("scaled_softmax cannot take torchax's tensors. Use torch.softmax there.")
    left, right = window_bounds(window)
    x = autocast_scores(x)
    return softmax_op(x, mask, sink, float(scale), left, 0 if causal else right, backend)[0]


def autocast_scores(x: Tensor) -> Tensor:
    """The tensor as autocast would hand it to `torch.softmax`."""
    device = x.device.type
    return widen(x) if device in _AUTOCAST_WIDENS and torch.is_autocast_enabled(device) else x


def window_bounds(window: Sequence[int] | None) -> tuple[int, int]:
    """A checked `(left, right)`."""
    if window is None:
        return UNBOUNDED, UNBOUNDED
    if not (isinstance(window, (tuple, list)) and len(window) == 2 and all(map(_is_side, window))):
        raise UsageError(
            f"window={window!r} must be a pair of integers (left, right): the number of keys seen "
            "on each side of the diagonal, or -1 for all. For the last 128 keys, pass (127, 0)."
        )
    return int(window[0]), int(window[1])


def _is_side(side: object) -> bool:
    if isinstance(side, bool) or not isinstance(side, (Integral, torch.SymInt)):
        return False
    return UNBOUNDED <= int(side) < 2**63


def _check_scores(x: Tensor, scale: object) -> None:
    _check_tensor("x", x, FLOATS, "Convert it with x.float().")
    if x.ndim == 0:
        raise UsageError("x has no dimensions, but softmax runs over the last one. Pass x[None].")
    if not isinstance(scale, (Real, torch.SymFloat, torch.SymInt)):
        raise UsageError(
            f"scale={scale!r} must be a Python number. To learn a scale, multiply x by it first."
        )


def _check_mask(mask: Tensor, x: Tensor) -> None:
    _check_tensor("mask", mask, _MASK_DTYPES, "Pass a bool mask that is true where to hide.")
    sizes = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if mask.ndim > x.ndim or any(own != 1 and own != full for own, full in sizes):
        raise UsageError(
            f"A mask of shape {list(mask.shape)} cannot broadcast to x of shape {list(x.shape)}: "
            "counted from the last, each of its sizes must be 1 or that of x. For [batch, heads, "
            "sq, sk] scores, pass a [batch, sk] padding mask as mask[:, None, None, :]."
        )


def _check_sink(sink: Tensor, x: Tensor) -> None:
    _check_tensor("sink", sink, FLOATS, "Convert it with sink.float().")
    if x.ndim < 3 or sink.shape != (x.shape[-3],):
        raise UsageError(
            f"A sink of shape {list(sink.shape)} does not fit x of shape {list(x.shape)}: it holds "
            "one logit for each head. Pass a sink of [heads] with x of [..., heads, sq, sk]."
        )


def _check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], fix: str) -> None:
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} is a {type(value).__name__}, but must be a tensor.")
    if value.dtype not in dtypes:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise UsageError(f"{name} has dtype {value.dtype}, but must be one of {allowed}. {fix}")
