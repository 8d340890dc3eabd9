"""Grouped matrix multiplication."""

from shardwise.ops.gmm.api import gmm, gmm_backward, tgmm

__all__ = ["gmm", "gmm_backward", "tgmm"]
