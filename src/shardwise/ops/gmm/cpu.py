"""Grouped matmul on the compiled CPU kernels. See `reference.py` for the contract."""

import ctypes

import torch
from torch import Tensor

from shardwise.ops import memory, native
from shardwise.ops.gmm import reference
from shardwise.ops.quantized import QuantizedWeight, Weight
from shardwise.ops.quantized.encodings import SCALE_DTYPES

obstacle = native.obstacle


def gmm(
    lhs: Tensor, rhs: Weight, bounds: Tensor, existing: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    if out_dtype not in native.DTYPES:
        return reference.gmm(lhs, rhs, bounds, existing, out_dtype)
    out = memory.empty((len(lhs), rhs.shape[2]), out_dtype)
    ends = bounds.tolist()
    for start, stop in ((0, ends[0]), (ends[-1], len(out))):
        if start < stop:
            out[start:stop] = 0 if existing is None else existing[start:stop]
    return gmm_into(out, Matrix.of(lhs), rhs, bounds)


def tgmm(
    lhs: Tensor, rhs: Tensor, bounds: Tensor, existing: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    if out_dtype not in native.DTYPES:
        return reference.tgmm(lhs, rhs, bounds, existing, out_dtype)
    out = memory.empty((len(bounds) - 1, len(lhs), rhs.shape[1]), out_dtype)
    return tgmm_into(out, Matrix.of(lhs), Matrix.of(rhs), bounds, existing)


class _Quantized(ctypes.Structure):
    """In step with Quantized in csrc/gmm/product.h."""

    _fields_ = (
        ("codes", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        *native.integers("scale_dtype bits block_shift"),
        ("values", ctypes.c_float * 16),
    )


class Matrix(ctypes.Structure):
    """In step with Matrix in csrc/gmm/product.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int64),
        ("transposed", ctypes.c_int64),
        ("line_stride", ctypes.c_int64),
        ("group_stride", ctypes.c_int64),
        ("index", ctypes.c_void_p),
        ("quantized", ctypes.c_void_p),
    )
    transposed: bool
    _alive: tuple[object, ...]

    @classmethod
    def of(cls, tensor: Weight, rows: Tensor | None = None) -> "Matrix":
        """A matrix, a stack of them, or `tensor[rows]`. Copied only if neither stride is 1."""
        if isinstance(tensor, QuantizedWeight):
            return cls._of_codes(tensor)
        *_, height, width = tensor.shape
        by_rows = tensor.stride(-1) == 1 or width == 1
        transposed = not by_rows and rows is None and (tensor.stride(-2) == 1 or height == 1)
        if not (by_rows or transposed):
            tensor = tensor.contiguous()
        size = tensor.element_size()
        matrix = cls(
            tensor.data_ptr(),
            native.DTYPES[tensor.dtype],
            transposed,
            tensor.stride(-1 if transposed else -2) * size,
            tensor.stride(0) * size,
            None if rows is None else rows.data_ptr(),
        )
        matrix._alive = (tensor, rows)
        return matrix

    @classmethod
    def _of_codes(cls, weight: QuantizedWeight) -> "Matrix":
        codes, scales = weight.codes.contiguous(), weight.scales.contiguous()
        *_, lines, blocks, block_bytes = codes.shape
        quantized = _Quantized(
            codes.data_ptr(),
            scales.data_ptr(),
            SCALE_DTYPES.index(scales.dtype),
            weight.encoding.bits,
            block_bytes.bit_length() - 1,
            weight.encoding.values or (),
        )
        matrix = cls(
            codes.data_ptr(),
            native.DTYPES[weight.dtype],
            weight.is_transposed,
            blocks * block_bytes,
            lines * blocks * block_bytes,
            None,
            ctypes.addressof(quantized),
        )
        matrix._alive = (codes, scales, quantized)
        return matrix

    def transpose_(self) -> "Matrix":
        self.transposed = not self.transposed
        return self


def gmm_into(
    out: Tensor, lhs: Matrix, rhs: Weight, bounds: Tensor, plus: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """`plus` is the lhs and rhs of a low-rank gmm to add. Rows in no group are left untouched."""
    left, right = (Matrix(), Matrix()) if plus is None else map(Matrix.of, plus)
    rank = 0 if plus is None else plus[0].shape[1]
    native.call("gmm", lhs, Matrix.of(rhs), left, right, rank, Matrix.of(out), bounds, *rhs.shape)
    return out


def tgmm_into(
    out: Tensor, lhs: Matrix, rhs: Matrix, bounds: Tensor, addend: Tensor | None = None
) -> Tensor:
    added = Matrix() if addend is None else Matrix.of(addend)
    native.call("tgmm", lhs, rhs, added, Matrix.of(out), bounds, *out.shape)
    return out
