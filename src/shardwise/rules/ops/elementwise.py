"""Ops that work on each element by itself, with broadcasting."""

import cmath
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise.rules.declaration import REPLICATED, Declaration
from shardwise.rules.factors import broadcast_shape, broadcast_to, free
from shardwise.rules.registry import Op, declares, name_of, operands_of

UNARY = """
    abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh
    bitwise_not ceil cos cosh digamma entr erf erfc erfcx erfinv exp exp2 expit expm1 fix floor frac
    gammaln i0 i0e i1 i1e invert isfinite isinf isnan isneginf isposinf isreal lgamma log log10
    log1p log2 log_ndtr logical_not logit nan_to_num ndtr ndtri psi reciprocal round rsqrt sgn
    sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc
"""
ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6
    selu silu softplus softshrink softsign tanhshrink threshold
"""
BINARY = """
    and arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    complex copysign eq float_power floor_divide floordiv fmax fmin fmod gcd ge greater
    greater_equal gt heaviside hypot igamma igammac isclose lcm ldexp le less less_equal logaddexp
    logaddexp2 logical_and logical_or logical_xor lshift lt maximum minimum mod ne nextafter
    not_equal or polar pow remainder rshift xlog1py xlogy xor
"""
TERNARY = "addcdiv addcmul clamp clamp_max clamp_min clip lerp masked_fill"

_CASTS = {
    "bfloat16": torch.bfloat16,
    "bool": torch.bool,
    "byte": torch.uint8,
    "cdouble": torch.complex128,
    "cfloat": torch.complex64,
    "char": torch.int8,
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "int": torch.int32,
    "long": torch.int64,
    "short": torch.int16,
}


@declares(
    UNARY, ACTIVATIONS, BINARY, TERNARY, "gammainc gammaincc multigammaln mvlgamma polygamma zeta"
)
def elementwise(op: Op, /, *args: Any, **kwargs: Any) -> Declaration:
    operands = operands_of(args, kwargs)
    dims = free(broadcast_shape(*(operand.shape for operand in operands)))
    return Declaration({operand: broadcast_to(operand.shape, dims) for operand in operands}, [dims])


@declares("frexp")
def _two_results(op: Op, input: Tensor) -> Declaration:
    dims = free(input.shape)
    return Declaration({input: dims}, [dims, dims])


@declares("prelu")
def _prelu(op: Op, input: Tensor, weight: Tensor) -> Declaration:
    dims = free(input.shape)
    return Declaration({input: dims, weight: broadcast_to(weight.shape, dims[1:2])}, [dims])


@declares("neg negative deg2rad rad2deg conj_physical")
def _scaling(op: Op, input: Tensor) -> Declaration:
    return replace(elementwise(op, input), linear=[[input]])


@declares("clone detach pos positive data real imag conj resolve_conj resolve_neg")
def identity(op: Op, input: Tensor, **options: Any) -> Declaration:
    return replace(elementwise(op, input), linear=[[input]], copies=True)


@declares("add sub subtract")
@declares(torch.rsub)
def _sum(op: Op, input: Any, other: Any, *, alpha: Any = 1) -> Declaration:
    return replace(elementwise(op, input, other, alpha), linear=[[input, other]])


@declares("mul multiply")
def _product(op: Op, input: Any, other: Any) -> Declaration:
    # The ranks' terms of a pending sum may be zeros, and 0 * inf is not.
    finite = all(isinstance(each, Tensor) or cmath.isfinite(each) for each in (input, other))
    return replace(elementwise(op, input, other), linear=[[input], [other]] if finite else [])


@declares("div divide true_divide truediv")
def _quotient(op: Op, input: Any, other: Any, *, rounding_mode: str | None = None) -> Declaration:
    reflected = name_of(op).startswith("__r")
    linear = not (rounding_mode or reflected) and (isinstance(other, Tensor) or other != 0)
    return replace(elementwise(op, input, other), linear=[[input]] if linear else [])


@declares(torch.where)
def _where(op: Op, condition: Tensor, input: Any = None, other: Any = None) -> Declaration:
    if input is None:  # the indices where it holds
        return REPLICATED
    return replace(elementwise(op, condition, input, other), linear=[[input, other]], copies=True)


@declares(Tensor.where)
def _where_method(op: Op, input: Tensor, condition: Tensor, other: Any) -> Declaration:
    return _where(op, condition, input, other)


@declares(Tensor.copy_)
def _copy(op: Op, input: Tensor, other: Any, non_blocking: bool = False) -> Declaration:
    same = isinstance(other, Tensor) and other.dtype == input.dtype
    linear = [[input, other]] if same else []
    return replace(elementwise(op, input, other), linear=linear, copies=True)


@declares(Tensor.fill_, torch.fill, torch.fill_)
def _fill(op: Op, input: Tensor, value: Any) -> Declaration:
    return elementwise(op, input, value)


@declares(Tensor.zero_, torch.zero_)
def _zero(op: Op, input: Tensor) -> Declaration:
    return identity(op, input)


@declares(Tensor.to, Tensor.type, Tensor.type_as, Tensor.cpu, Tensor.cuda, Tensor.pin_memory)
@declares(*(getattr(Tensor, name) for name in _CASTS))
def _cast(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration:
    models = operands_of(args, kwargs)
    named = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]
    dtypes = [*named, *(model.dtype for model in models), _CASTS.get(name_of(op), input.dtype)]
    dtype = dtypes[0]
    declaration = replace(elementwise(op, input), unread=models)
    if op is Tensor.type and not named:
        return declaration
    if dtype == input.dtype:
        return replace(declaration, linear=[[input]], copies=True)
    # Terms may be far larger than their sum, so rounding them first would lose it.
    widens = dtype.is_floating_point and dtype.itemsize > input.dtype.itemsize
    return replace(declaration, linear=[[input]] if widens else [])


@declares("empty_like full_like ones_like zeros_like")
def _like(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration:
    return replace(elementwise(op, input), unread=[input])


@declares("new new_empty new_full new_ones new_tensor new_zeros")
def _new(op: Op, input: Tensor, *args: Any, **kwargs: Any) -> Declaration:
    return Declaration({}, None, unread=[input])
