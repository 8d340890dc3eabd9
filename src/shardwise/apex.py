"""The public names of apex's and Megatron's `fused_softmax` modules. Change only the import.

`docs/coming-from.md` lists what differs.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.integrations import megatron_softmax as base
from shardwise.integrations.megatron_softmax import (
    AttnMaskType,
    MaskFunction,
    Refusal,
    Scale,
    scaled_masked_softmax,
)
from shardwise.ops.operands import autocast
from shardwise.ops.softmax import scaled_softmax
from shardwise.ops.softmax.api import autocast_scores
from shardwise.ops.softmax.op import UNBOUNDED, score_gradient

__all__ = [
    "AttnMaskType",
    "FusedScaleMaskSoftmax",
    "GenericFusedScaleMaskSoftmax",
    "GenericScaledMaskedSoftmax",
    "ScaledMaskedSoftmax",
    "ScaledSoftmax",
    "ScaledUpperTriangMaskedSoftmax",
    "SoftmaxOne",
    "generic_scaled_masked_softmax",
    "scaled_masked_softmax",
    "scaled_upper_triang_masked_softmax",
]


class _Softmax(torch.autograd.Function):
    """Like their kernels, the subclasses keep the input's dtype and give the mask no gradient."""

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (out,) = ctx.saved_tensors
        grad, _ = score_gradient(output_grads, out, ctx.scale, [UNBOUNDED, ctx.right, None])
        return grad, *[None] * ctx.others


def _forward(
    ctx: Any, others: int, inputs: Tensor, mask: Tensor | None, scale: Scale, causal: bool = False
) -> Tensor:
    ctx.scale, ctx.right, ctx.others = base.as_number(scale), 0 if causal else UNBOUNDED, others
    out = base.softmax_in_own_dtype(inputs, mask, scale, causal=causal)
    ctx.save_for_backward(out)
    return out


class ScaledSoftmax(_Softmax):
    """Softmax of `inputs * scale`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Scale) -> Tensor:
        return _forward(ctx, 1, inputs, None, scale)


class ScaledMaskedSoftmax(_Softmax):
    """Softmax of `inputs * scale`, hiding the keys where `mask` is true."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
        return _forward(ctx, 2, inputs, mask, scale)


class GenericScaledMaskedSoftmax(ScaledMaskedSoftmax):
    """apex's name for the same at any length."""


class ScaledUpperTriangMaskedSoftmax(_Softmax):
    """Causal softmax of `inputs * scale`, which is [batches, sq, sq]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Scale) -> Tensor:
        _check_square(inputs)
        return _forward(ctx, 1, inputs, None, scale, causal=True)


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: object, scale: Scale) -> Tensor:
    """Causal softmax of `inputs * scale`, in autocast's dtype. The second argument is ignored."""
    _check_square(inputs)
    return base.scaled_upper_triang_masked_softmax(inputs, None, scale)


def generic_scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
    """apex's name for `scaled_masked_softmax` at any length."""
    return scaled_masked_softmax(inputs, mask, scale)


class SoftmaxOne(nn.Module):
    """Softmax of [b, np, sq, sk] scores with one more logit for each head, which is left out.

    As in Megatron, it runs over the last dimension whatever `dim` says.
    """

    def __init__(self, dim: int | None = None, denominator_offset: Tensor | float = 1.0) -> None:
        super().__init__()
        self.dim = dim
        self.denominator_offset = denominator_offset

    def forward(self, x: Tensor) -> Tensor:
        offset = self.denominator_offset
        if not isinstance(offset, Tensor):
            raise Refusal(
                f"denominator_offset={offset!r} could be a logit or a term of the denominator. "
                "Pass a tensor with each head's logit: zeros add 1 to the denominator."
            )
        return scaled_softmax(_promoted(x, offset), sink=offset.reshape(-1))


class FusedScaleMaskSoftmax(base.FusedScaleMaskSoftmax):
    """`shardwise.FusedScaleMaskSoftmax` with their checks and their two paths.

    Both paths run the fused kernel. They differ in their dtypes, and a subclass may replace either.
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
        super().__init__(
            input_in_fp16,
            input_in_bf16,
            attn_mask_type,
            scaled_masked_softmax_fusion,
            mask_func,
            softmax_in_fp32,
            scale,
            window_size,
        )
        self.fused_softmax_func = _own_function(attn_mask_type)

    def forward(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        """`input` is [b, np, sq, sk], and `softmax_offset` a sink logit for each head."""
        if input.ndim != 4:
            raise Refusal(f"input has shape {list(input.shape)}, but must be [b, np, sq, sk].")
        if softmax_offset is not None:
            return self.forward_torch_softmax(input, mask, softmax_offset)
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """Whether the fused path was asked for. No size rules it out."""
        return bool(self.scaled_masked_softmax_fusion and self.input_in_float16)

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:  # type: ignore[override]
        """The input is cast to autocast's dtype."""
        if self.fused_softmax_func is not _own_function(self.attn_mask_type):
            return self.fused_softmax_func(input, mask, base.as_number(self.scale))
        return self._weights(autocast(input), mask, None)

    def forward_torch_softmax(
        self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None
    ) -> Tensor:
        """The result has the dtype that `torch.softmax` would give, unless the flags name one."""
        if not (self.input_in_float16 and self.softmax_in_fp32):
            input = autocast_scores(_promoted(input, softmax_offset))
        return self._weights(input, mask, softmax_offset)

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        """The rows that their CUDA kernel gives a block of 128 threads. Ours has no use for it."""
        padded = 1 << (sk - 1).bit_length()
        return 128 // min(padded, 32) * (2 if padded <= 128 else 1)

    def _weights(self, input: Tensor, mask: Tensor | None, offset: Tensor | None) -> Tensor:
        is_causal_alone = mask is None and self.window_size is None
        if self.attn_mask_type.name == "causal" and is_causal_alone and input.shape[-2] > 1:
            _check_square(input)
        return super()._weights(input, mask, offset)


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """apex's name for the module with a padding mask, at any length."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction | None,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        kind, fusion = AttnMaskType.padding, scaled_masked_softmax_fusion
        super().__init__(
            input_in_fp16, input_in_bf16, kind, fusion, mask_func, softmax_in_fp32, scale
        )

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """As in apex, whatever the flags say."""
        return sk > 0


def _own_function(mask_type: enum.Enum) -> Callable[[Tensor, Tensor | None, Scale], Tensor]:
    is_causal = base.is_causal(mask_type)
    return scaled_upper_triang_masked_softmax if is_causal else scaled_masked_softmax


def _check_square(scores: Tensor) -> None:
    if scores.ndim < 2 or scores.shape[-2] != scores.shape[-1]:
        raise Refusal(
            f"A causal mask is only for self attention, but the scores are {list(scores.shape)}. "
            "shardwise.scaled_softmax(causal=True) takes any shape."
        )


def _promoted(scores: Tensor, offset: Tensor | None) -> Tensor:
    """Megatron joins the offset to the scores, which gives the wider of their dtypes."""
    return scores if offset is None else scores.to(torch.promote_types(scores.dtype, offset.dtype))
