"""Train on any parallel layout and get the answer that one device would."""

from shardwise.checkpoint import convert_checkpoint
from shardwise.errors import UsageError
from shardwise.integrations import register_with_transformers
from shardwise.integrations.megatron_softmax import (
    AttnMaskType,
    FusedScaleMaskSoftmax,
    scaled_masked_softmax,
    scaled_upper_triang_masked_softmax,
)
from shardwise.layout import Mesh, Partial, Replicate, Segment, Shard
from shardwise.ops.experts import experts
from shardwise.ops.gmm import gmm, gmm_backward, tgmm
from shardwise.ops.softmax import scaled_softmax

__all__ = [
    "AttnMaskType",
    "FusedScaleMaskSoftmax",
    "Mesh",
    "Partial",
    "Replicate",
    "Segment",
    "Shard",
    "UsageError",
    "convert_checkpoint",
    "experts",
    "gmm",
    "gmm_backward",
    "register_with_transformers",
    "scaled_masked_softmax",
    "scaled_softmax",
    "scaled_upper_triang_masked_softmax",
    "tgmm",
]
