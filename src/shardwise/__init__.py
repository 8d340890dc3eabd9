"""Train on any parallel layout and get the answer that one device would."""

from shardwise.errors import UsageError
from shardwise.layout import Mesh, Partial, Replicate, Segment, Shard

__all__ = [
    "Mesh",
    "Partial",
    "Replicate",
    "Segment",
    "Shard",
    "UsageError",
]
