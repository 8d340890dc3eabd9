"""Train on any parallel layout and get the answer that one device would."""

from shardwise.errors import UsageError
from shardwise.layout import Mesh, Partial, Replicate, Segment, Shard
from shardwise.ops.experts import experts
from shardwise.ops.gmm import gmm, gmm_backward, tgmm
from shardwise.ops.softmax import scaled_softmax

__all__ = [
    "Mesh",
    "Partial",
    "Replicate",
    "Segment",
    "Shard",
    "UsageError",
    "experts",
    "gmm",
    "gmm_backward",
    "scaled_softmax",
    "tgmm",
]
