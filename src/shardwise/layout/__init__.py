"""Which part of a logical tensor each rank holds. Pure arithmetic: no tensors, no processes."""

from shardwise.layout.box import Box
from shardwise.layout.layout import Layout
from shardwise.layout.mesh import Mesh
from shardwise.layout.part import Part
from shardwise.layout.placement import Partial, Placement, Replicate, Segment, Shard, even_share

__all__ = [
    "Box",
    "Layout",
    "Mesh",
    "Part",
    "Partial",
    "Placement",
    "Replicate",
    "Segment",
    "Shard",
    "even_share",
]
