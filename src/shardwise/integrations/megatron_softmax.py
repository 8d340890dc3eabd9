"""The softmax module and functions of apex and Megatron, on `scaled_softmax`, at any shape.

`shardwise.apex` adds their other names, and their checks.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError
from shardwise.ops.operands import autocast, widen, without_autocast
from shardwise.ops.softmax import scaled_softmax
from shardwise.ops.softmax.api import window_bounds

MaskFunction = Callable[[Tensor, Tensor], Tensor]
Scale = float | Tensor | None


class AttnMaskType(enum.Enum):
    """Megatron's mask types, of which apex has the first two."""

    padding = 1
    causal = 2
    no_mask = 3
    padding_causal = 4
    arbitrary = 5
    causal_bottom_right = 6


_IS_CAUSAL = {kind.name: "causal" in kind.name for kind in AttnMaskType}


class Refusal(UsageError, RuntimeError, AssertionError):
    """A bad argument, as apex raises it and as Megatron asserts it."""


def softmax_in_own_dtype(
    inputs: Tensor, mask: Tensor | None, scale: Scale, **options: Any
) -> Tensor:
    """`scaled_softmax`, which autocast does not widen, as it does not widen their kernels."""
    with without_autocast(inputs):
        return scaled_softmax(inputs, mask, as_number(scale), **options)


def as_number(scale: Scale) -> float:
    if scale is None:
        return 1.0
    return float(scale) if isinstance(scale, Tensor) else scale


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
    """Softmax of `inputs * scale`, hiding the keys where `mask` is true.

    Under autocast, `inputs` and so the result are in its dtype.
    """
    return softmax_in_own_dtype(autocast(inputs), mask, scale)


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: object, scale: Scale) -> Tensor:
    """Causal softmax of `inputs * scale`. As in apex, the second argument is ignored."""
    return softmax_in_own_dtype(autocast(inputs), None, scale, causal=True)


class FusedScaleMaskSoftmax(nn.Module):
    """Stands in for the class of this name in apex and Megatron, at any size and dtype.

    Unlike theirs, it gives hidden keys exactly zero weight, and combines the mask with the causal
    mask types and the window.

    Args:
        input_in_fp16, input_in_bf16: With `softmax_in_fp32`, the dtype of the result.
        attn_mask_type: A member of this library's, apex's or Megatron's `AttnMaskType`.
        scaled_masked_softmax_fusion: The kernel is fused either way. With a 16-bit input flag,
            it means that autocast casts the input to its dtype.
        mask_func: `mask_func(scores, mask)`. The kernel does its work if it hides where a bool
            mask is true, or adds a float mask. Any other is called on the scaled scores.
        softmax_in_fp32: The arithmetic is fp32 either way.
        scale: Multiplies the scores. None is 1.
        window_size: `(left, right)`, as `scaled_softmax`'s `window`.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: enum.Enum,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction | None,
        softmax_in_fp32: bool,
        scale: float | None,
        window_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise Refusal("input_in_fp16 and input_in_bf16 are both set. Set at most one.")
        if scale is not None and not softmax_in_fp32:
            raise Refusal(f"scale={scale!r} needs softmax_in_fp32=True. Set it, or pass None.")
        is_causal(attn_mask_type)
        window_bounds(window_size)
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale
        self.window_size = window_size
        self._fuses_bool_masks = self._kernel_can_replace_mask_func(torch.bool)
        self._fuses_float_masks = self._kernel_can_replace_mask_func(torch.float32)

    def forward(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        """`input` is [batch, heads, sq, sk], and `softmax_offset` a sink logit for each head."""
        is_fused = self.scaled_masked_softmax_fusion and self.input_in_float16
        return self._weights(autocast(input) if is_fused else input, mask, softmax_offset)

    # Their two paths, which subclasses and tests call by name, are one here.
    forward_fused_softmax = forward_torch_softmax = forward

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Always: the kernel takes every size."""
        return True

    def _weights(self, input: Tensor, mask: Tensor | None, offset: Tensor | None) -> Tensor:
        scores, scale, dtype = input, self.scale, input.dtype
        if mask is not None and self.mask_func is not None and not self._fuses(mask):
            scores, mask, scale = self.mask_func(widen(scores) * as_number(scale), mask), None, None
        weights = softmax_in_own_dtype(
            scores,
            mask,
            scale,
            causal=is_causal(self.attn_mask_type),
            window=self.window_size,
            sink=None if offset is None else offset.to(input.device).reshape(-1),
        )
        if self.input_in_float16 and self.softmax_in_fp32:
            dtype = torch.float16 if self.input_in_fp16 else torch.bfloat16
        return weights.to(dtype)

    def _fuses(self, mask: Tensor) -> bool:
        return self._fuses_float_masks if mask.is_floating_point() else self._fuses_bool_masks

    def _kernel_can_replace_mask_func(self, mask_dtype: torch.dtype) -> bool:
        """Tries `mask_func` on two scores. Ignoring one with another meaning would be silent."""
        if self.mask_func is None:
            return True
        scores = torch.tensor([[[[0.5, 2.0]]]], dtype=torch.float32, device="cpu")
        mask = scores.new_tensor([[[[0.0, -3.0]]]]).to(mask_dtype)
        try:
            kept, masked = self.mask_func(scores, mask).flatten().tolist()
        except Exception:
            # It needs its real inputs. Asking for fusion says that a kernel may replace it.
            return self.scaled_masked_softmax_fusion
        return kept == 0.5 and (masked == -1.0 if mask_dtype.is_floating_point else masked < -999)


def is_causal(mask_type: enum.Enum) -> bool:
    """Goes by name, since each library has an enum of its own."""
    name = getattr(mask_type, "name", None)
    if name not in _IS_CAUSAL:
        raise UsageError(
            f"attn_mask_type={mask_type!r} is not a mask type. Pass a member of AttnMaskType: "
            f"{', '.join(_IS_CAUSAL)}."
        )
    return _IS_CAUSAL[name]
