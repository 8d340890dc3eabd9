"""The fused passes in Triton. `reference` gives the meanings."""

import sys
from types import ModuleType

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwise.ops.experts.triton_gate import activate, own_block
from shardwise.ops.fused import reference
from shardwise.ops.fused.triton_logits import logit_gradient_ as logit_gradient_
from shardwise.ops.fused.triton_logits import logit_sums as logit_sums
from shardwise.ops.trial import Inputs
from shardwise.ops.triton import cards, first_use
from shardwise.ops.triton.arithmetic import load_fp32, store_rounded
from shardwise.ops.triton.cards import ceil_div, power_of_two

_BLOCK = 2048
"""Elements that a program takes at once, so that enough loads are in flight."""
_WIDEST_NORM = 16384
_NORM_PROGRAMS = 4  # for each multiprocessor, where each keeps a sum of the weight's gradient


def norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    if width > _WIDEST_NORM:
        return reference.norm(x, weight, eps, offset)
    out, inverse = x.new_empty(x.shape), x.new_empty(rows, dtype=torch.float32)
    height, padded, warps = _whole_rows(width)
    cards.bind(_norm_kernel, ceil_div(rows, height), x.device)(
        *(x, x.stride(0), weight, out, inverse, rows, eps, offset, width, height, padded),
        num_warps=warps,
    )
    return out, inverse


def norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: float, needs_weight: bool
) -> tuple[Tensor, Tensor | None]:
    rows, width = x.shape
    if width > _WIDEST_NORM:
        return reference.norm_backward(grad, x, weight, inverse, offset, needs_weight)
    height, padded, warps = _whole_rows(width)
    programs = min(ceil_div(rows, height), _NORM_PROGRAMS * cards.describe(x.device)[1])
    grad_x, shares = x.new_empty(x.shape), None
    if needs_weight:
        shares = x.new_empty(programs, width, dtype=torch.float32)
    cards.bind(_norm_backward_kernel, programs, x.device)(
        *(grad, grad.stride(0), x, x.stride(0), weight, inverse, grad_x, shares),
        *(rows, offset, width, height, padded),
        num_warps=warps,
    )
    return grad_x, None if shares is None else shares.sum(0).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    batch, length, heads, size = x.shape
    out, half = x.new_empty(x.shape), cos.shape[2] // 2
    padded = power_of_two(half), power_of_two(size - 2 * half)
    rows, height = batch * length * heads, max(_BLOCK // power_of_two(size), 1)
    cards.bind(_rotate_kernel, ceil_div(rows, height), x.device)(
        *(x, *x.stride()[:3], cos, *cos.stride()[:2], sin, *sin.stride()[:2], out),
        *(batch * length, length, heads, size, half, *padded, height, transposed),
    )
    return out


def gate(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    out = gates.new_empty(gates.shape)
    _launch_gate(_gate_kernel, (gates, ups), (out,), activation)
    return out


def gate_backward(
    grad: Tensor, gates: Tensor, ups: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    results = gates.new_empty(gates.shape), gates.new_empty(gates.shape)
    _launch_gate(_gate_backward_kernel, (grad, gates, ups), results, activation)
    return results


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return first_use.obstacle(_trial, sys.modules[__name__], reference, device, dtype)


def _trial(kernels: ModuleType, inputs: Inputs) -> dict[str, Tensor | None]:
    (x, other, grad), (cos, sin) = inputs.normal(3, 11, 1024), inputs.normal(2, 1, 11, 64)
    normed, inverse = kernels.norm(x, other[0], 0.5, 1.0)
    outputs, targets = inputs.normal(3, 9008), torch.tensor([7, -1, 9000], device=inputs.device)
    sums = kernels.logit_sums(outputs, targets, 0.5, None)
    kernels.logit_gradient_(outputs, targets, sums[0], 0.5, None)
    results = {
        "the norm": [normed, *kernels.norm_backward(grad, x, other[0], inverse, 1.0, True)],
        "the rotation": [kernels.rotate(x.view(1, 11, 16, 64), cos, sin, False)],
        "the gate": [
            kernels.gate(x, other, "silu"),
            *kernels.gate_backward(grad, x, other, "silu"),
        ],
        "the loss": [sums, outputs, outputs[1]],
    }
    return {f"result {n} of {name}": x for name, its in results.items() for n, x in enumerate(its)}


def _whole_rows(width: int) -> tuple[int, int, int]:
    """A block's height and padded width, and its warps."""
    padded = power_of_two(width)
    return max(_BLOCK // padded, 1), padded, max(padded // 512, 4)


def _launch_gate(
    kernel: triton.JITFunction,
    inputs: tuple[Tensor, ...],
    results: tuple[Tensor, ...],
    activation: str,
) -> None:
    rows, width = inputs[0].shape
    across = min(power_of_two(width), 512)
    height = _BLOCK // across
    cards.bind(kernel, ceil_div(rows, height) * ceil_div(width, across), inputs[0].device)(
        *(argument for x in inputs for argument in (x, x.stride(0))),
        *(*results, rows, width, activation, height, across),
    )


# fmt: off
@triton.jit(do_not_specialize=("rows",))
def _norm_kernel(
    x: tl.tensor, x_n: tl.tensor, weight: tl.tensor, out: tl.tensor, inverses: tl.tensor,
    rows: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, HEIGHT: tl.constexpr, PADDED: tl.constexpr,
) -> None:
    # fmt: on
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (columns < WIDTH)
    values = load_fp32(x + row * x_n + columns, inside)
    gain = load_fp32(weight + columns, columns < WIDTH) + offset
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(inverses + row, inverse, mask=row < rows)
    store_rounded(out + row * WIDTH + columns, values * inverse * gain, inside)


# fmt: off
@triton.jit(do_not_specialize=("rows",))
def _norm_backward_kernel(
    grad: tl.tensor, grad_n: tl.tensor, x: tl.tensor, x_n: tl.tensor, weight: tl.tensor,
    inverses: tl.tensor, grad_x: tl.tensor, shares: tl.tensor, rows: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, HEIGHT: tl.constexpr, PADDED: tl.constexpr,
) -> None:
    # fmt: on
    """Each program writes its share of the weight's gradient, so there is no float atomic."""
    program, columns = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    gain = load_fp32(weight + columns, columns < WIDTH) + offset
    share = tl.zeros((HEIGHT, PADDED), tl.float32)
    for block in range(program, tl.cdiv(rows, HEIGHT), tl.num_programs(0)):
        row = block * HEIGHT + tl.arange(0, HEIGHT)[:, None].to(tl.int64)
        inside = (row < rows) & (columns < WIDTH)
        inverse = tl.load(inverses + row, mask=row < rows, other=0.0)
        incoming = load_fp32(grad + row * grad_n + columns, inside)
        unit, scaled = load_fp32(x + row * x_n + columns, inside) * inverse, incoming * gain
        along = tl.sum(scaled * unit, 1, keep_dims=True) / WIDTH
        store_rounded(grad_x + row * WIDTH + columns, (scaled - unit * along) * inverse, inside)
        share += incoming * unit
    if shares is not None:
        summed = tl.sum(share, 0, keep_dims=True)
        tl.store(shares + program * WIDTH + columns, summed, mask=columns < WIDTH)


# fmt: off
@triton.jit(do_not_specialize=("tokens", "length"))
def _rotate_kernel(
    x: tl.tensor, x_b: tl.tensor, x_s: tl.tensor, x_a: tl.tensor,
    cos: tl.tensor, cos_b: tl.tensor, cos_s: tl.tensor,
    sin: tl.tensor, sin_b: tl.tensor, sin_s: tl.tensor,
    out: tl.tensor, tokens: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr, HALF_PADDED: tl.constexpr,
    REST_PADDED: tl.constexpr, HEIGHT: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:
    # fmt: on
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    token, columns = (row // HEADS).to(tl.int32), tl.arange(0, HALF_PADDED)[None, :]
    batch, position = (token // length).to(tl.int64), (token % length).to(tl.int64)
    source, target = x + batch * x_b + position * x_s + row % HEADS * x_a, out + row * SIZE
    cosines = cos + batch * cos_b + position * cos_s + columns
    sines = sin + batch * sin_b + position * sin_s + columns
    inside = (token < tokens) & (columns < HALF)
    first, second = load_fp32(source + columns, inside), load_fp32(source + HALF + columns, inside)
    sin_1, sin_2 = load_fp32(sines, inside), load_fp32(sines + HALF, inside)
    if TRANSPOSED:
        sin_1, sin_2 = -sin_2, -sin_1
    cos_1, cos_2 = load_fp32(cosines, inside), load_fp32(cosines + HALF, inside)
    store_rounded(target + columns, first * cos_1 - second * sin_1, inside)
    store_rounded(target + HALF + columns, second * cos_2 + first * sin_2, inside)
    if 2 * HALF < SIZE:
        rest = 2 * HALF + tl.arange(0, REST_PADDED)[None, :]
        is_rest = (token < tokens) & (rest < SIZE)
        tl.store(target + rest, tl.load(source + rest, mask=is_rest), mask=is_rest)


# fmt: off
@triton.jit(do_not_specialize=("rows",))
def _gate_kernel(
    gates: tl.tensor, gates_n: tl.tensor, ups: tl.tensor, ups_n: tl.tensor, out: tl.tensor,
    rows: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:
    # fmt: on
    row, column = own_block(width, HEIGHT, WIDTH)
    columns = column + tl.arange(0, WIDTH)
    inside = (row < rows) & (columns < width)
    opening, _ = activate(load_fp32(gates + row * gates_n + columns, inside), ACTIVATION)
    up = load_fp32(ups + row * ups_n + columns, inside)
    store_rounded(out + row * width + columns, opening * up, inside)


# fmt: off
@triton.jit(do_not_specialize=("rows",))
def _gate_backward_kernel(
    grad: tl.tensor, grad_n: tl.tensor, gates: tl.tensor, gates_n: tl.tensor,
    ups: tl.tensor, ups_n: tl.tensor, grad_gates: tl.tensor, grad_ups: tl.tensor,
    rows: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:
    # fmt: on
    row, column = own_block(width, HEIGHT, WIDTH)
    columns = column + tl.arange(0, WIDTH)
    inside = (row < rows) & (columns < width)
    opening, slope = activate(load_fp32(gates + row * gates_n + columns, inside), ACTIVATION)
    up = load_fp32(ups + row * ups_n + columns, inside)
    incoming = load_fp32(grad + row * grad_n + columns, inside)
    store_rounded(grad_gates + row * width + columns, incoming * up * slope, inside)
    store_rounded(grad_ups + row * width + columns, incoming * opening, inside)
