"""The gate and its gradient, as epilogues of a matmul."""

import math

import triton
import triton.language as tl

from shardwise.ops.triton.arithmetic import load_fp32, narrow, store_rounded, widen
from shardwise.ops.triton.tile import halves

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# The tanh form of GELU is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(0.044715 * _LINEAR.value)

STRIP = tl.constexpr(32)
"""The backward epilogue takes this many columns at a time, to stay within the registers."""


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The function's value and its slope."""
    if ACTIVATION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
        value, slope = x * share, share + x * _NORMAL_PEAK * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(x * (x * x * _CUBIC + _LINEAR))
        value, slope = x * share, share + share * (1 - share) * x * (3 * x * x * _CUBIC + _LINEAR)
    else:
        tl.static_assert(ACTIVATION == "silu")
        share = tl.sigmoid(x)
        value, slope = x * share, share + share * (1 - share) * x
    return value, slope


# fmt: off
@triton.jit
def gate_epilogue(
    tile: tl.tensor, row: tl.tensor, is_row: tl.tensor, column: tl.tensor, width: tl.tensor,
    tensors: tl.tuple, ACTIVATION: tl.constexpr,
) -> None:
    # fmt: on
    """From a tile of gates and their ups, writes the pre-activation and the gate's output."""
    preactivation, hidden = tensors
    # Rounded first, so that the backward pass recomputes just this activation.
    gate, up = halves(narrow(tile, preactivation.dtype.element_ty))
    columns = column + tl.arange(0, gate.shape[1])
    inside = is_row & (columns < width)
    gates = preactivation + row * width * 2 + columns
    tl.store(gates, gate, mask=inside)
    tl.store(gates + width, up, mask=inside)
    opening, _ = activate(widen(gate), ACTIVATION)
    store_rounded(hidden + row * width + columns, opening * widen(up), inside)


# fmt: off
@triton.jit
def gate_backward_epilogue(
    tile: tl.tensor, row: tl.tensor, is_row: tl.tensor, column: tl.tensor, width: tl.tensor,
    tensors: tl.tuple, ACTIVATION: tl.constexpr,
) -> None:
    # fmt: on
    """`Steps.gate_backward` on a tile of the gradient.

    A row's weight gradient is spread over tiles. Each writes its share to a place of its own in
    `shares` [S, tiles across], where an atomic add would make the sum vary from run to run.
    """
    preactivation, weights, _, _, shares = tensors
    WIDTH: tl.constexpr = tile.shape[1]
    weight = tl.load(weights + row, mask=is_row, other=0.0)
    grad = narrow(tile, preactivation.dtype.element_ty)  # half the registers while it waits
    share = _strips_backward(grad, weight, row, is_row, column, width, tensors, ACTIVATION)
    tl.store(shares + row * tl.cdiv(width, WIDTH) + column // WIDTH, share, mask=is_row)


# fmt: off
@triton.jit
def _strips_backward(
    grad: tl.tensor, weight: tl.tensor, row: tl.tensor, is_row: tl.tensor, column: tl.tensor,
    width: tl.tensor, tensors: tl.tuple, ACTIVATION: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    if grad.shape[1] > STRIP:
        left, right = halves(grad)
        middle = column + left.shape[1]
        share = _strips_backward(left, weight, row, is_row, column, width, tensors, ACTIVATION)
        share += _strips_backward(right, weight, row, is_row, middle, width, tensors, ACTIVATION)
    else:
        preactivation, _, weighted_hidden, grad_preactivation, _ = tensors
        columns = column + tl.arange(0, grad.shape[1])
        inside = is_row & (columns < width)
        gates = row * width * 2 + columns
        opening, slope = activate(load_fp32(preactivation + gates, inside), ACTIVATION)
        up, grad = load_fp32(preactivation + gates + width, inside), widen(grad)
        hidden = opening * up
        share = tl.sum(hidden * grad, 1, keep_dims=True)
        store_rounded(weighted_hidden + row * width + columns, hidden * weight, inside)
        store_rounded(grad_preactivation + gates, grad * weight * up * slope, inside)
        store_rounded(grad_preactivation + gates + width, grad * weight * opening, inside)
    return share


@triton.jit
def own_block(width: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A column of this program's rows, and its first column, in a matrix of `width` columns."""
    across = tl.cdiv(width, WIDTH)
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    return row, tl.program_id(0) % across * WIDTH
