"""Fused scale, mask and softmax."""

from shardwise.ops.softmax.api import scaled_softmax

__all__ = ["scaled_softmax"]
