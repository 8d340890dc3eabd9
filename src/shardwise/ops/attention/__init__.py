"""Causal attention over packed documents."""

from shardwise.ops.attention.api import attention

__all__ = ["attention"]
