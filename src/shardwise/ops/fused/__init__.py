"""The memory-bound parts of a layer and of the loss, each as one pass over its tensors."""

from shardwise.ops.fused.api import gated, kernels_for, rms_norm, rotary

__all__ = ["gated", "kernels_for", "rms_norm", "rotary"]
