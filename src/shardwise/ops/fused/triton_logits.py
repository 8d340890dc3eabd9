"""The loss's two passes over its logits, in Triton. `reference` gives the meanings."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.ops.triton import cards
from shardwise.ops.triton.arithmetic import load_fp32, store_rounded, tanh

_BLOCK, _WARPS = 4096, 8
# The running maximum starts here and not at -inf, since a bias may hide a whole block.
_FLOOR = tl.constexpr(-3e38)


def logit_sums(outputs: Tensor, targets: Tensor, scale: float, cap: float | None) -> Tensor:
    rows, width = outputs.shape
    sums = outputs.new_empty(2, rows, dtype=torch.float32)
    cards.bind(_sums_kernel, rows, outputs.device)(
        outputs, outputs.stride(0), targets, sums, width, scale, cap, _BLOCK, num_warps=_WARPS
    )
    return sums


def logit_gradient_(
    outputs: Tensor, targets: Tensor, lse: Tensor, scale: float, cap: float | None
) -> None:
    rows, width = outputs.shape
    cards.bind(_gradient_kernel, rows * cards.ceil_div(width, _BLOCK), outputs.device)(
        outputs, outputs.stride(0), targets, lse, width, scale, cap, _BLOCK, num_warps=_WARPS
    )


@triton.jit
def _logits(pointers: tl.tensor, inside: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    logits = load_fp32(pointers, inside) * scale
    if cap is not None:
        logits = tanh(logits / cap) * cap
    return logits


@triton.jit
def _absorb(logits: tl.tensor, largest: tl.tensor, mass: tl.tensor) -> tl.tuple:
    new_largest = tl.maximum(largest, tl.max(logits))
    return new_largest, mass * tl.exp(largest - new_largest) + tl.exp(logits - new_largest)


# fmt: off
@triton.jit
def _sums_kernel(
    outputs: tl.tensor, outputs_n: tl.tensor, targets: tl.tensor, sums: tl.tensor,
    width: tl.tensor, scale: tl.tensor, cap: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    outputs += row * outputs_n
    largest, mass = tl.full((), _FLOOR, tl.float32), tl.zeros((BLOCK,), tl.float32)
    # Whole blocks go apart from the last, whose mask forbids vector loads if the width is odd.
    for block in range(width // BLOCK):
        logits = _logits(outputs + block * BLOCK + columns, columns < BLOCK, scale, cap)
        largest, mass = _absorb(logits, largest, mass)
    last = width // BLOCK * BLOCK + columns
    logits = _logits(outputs + last, last < width, scale, cap)
    largest, mass = _absorb(tl.where(last < width, logits, float("-inf")), largest, mass)
    target = tl.load(targets + row)
    chosen = _logits(outputs + target, (target >= 0) & (target < width), scale, cap)
    tl.store(sums + row, largest + tl.log(tl.sum(mass)))
    tl.store(sums + tl.num_programs(0) + row, chosen)


# fmt: off
@triton.jit
def _write_gradient(
    pointers: tl.tensor, inside: tl.tensor, is_target: tl.tensor, lse: tl.tensor,
    scale: tl.tensor, cap: tl.tensor,
) -> None:
    # fmt: on
    logits = _logits(pointers, inside, scale, cap)
    grad = tl.exp(logits - lse) - tl.where(is_target, 1.0, 0.0)
    if cap is not None:
        grad *= 1 - (logits / cap) * (logits / cap)
    store_rounded(pointers, grad, inside)


# fmt: off
@triton.jit
def _gradient_kernel(
    outputs: tl.tensor, outputs_n: tl.tensor, targets: tl.tensor, lse: tl.tensor,
    width: tl.tensor, scale: tl.tensor, cap: tl.tensor, BLOCK: tl.constexpr,
) -> None:
    # fmt: on
    across, within = tl.cdiv(width, BLOCK), tl.arange(0, BLOCK)
    row, first = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * BLOCK
    pointers, own_lse = outputs + row * outputs_n + first + within, tl.load(lse + row)
    is_target = first + within == tl.load(targets + row)
    if first + BLOCK <= width:
        _write_gradient(pointers, within < BLOCK, is_target, own_lse, scale, cap)
    else:
        _write_gradient(pointers, first + within < width, is_target, own_lse, scale, cap)
