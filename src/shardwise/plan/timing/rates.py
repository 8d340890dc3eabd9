"""What work and traffic cost on a cluster."""

import math
from dataclasses import dataclass

from shardwise.tensor.comm.transport import Collective

# What NCCL's tuner takes a ring's step to cost, at full bandwidth: in a node, and between two.
_NEAR_HOP, _FAR_HOP = 3.4e-6, 9.6e-6


@dataclass(frozen=True)
class Rates:
    """What one device sustains, in FLOPs and bytes a second, and delays in seconds."""

    peak: float
    matmul: float
    grouped_matmul: float
    attention: float
    memory: float
    node: float
    network: float
    node_size: int | None
    """None where one node holds all."""
    switch_ranks: int
    latency: float
    op: float
    """The host's time for one."""
    overlap: float

    def seconds(self, collective: Collective, stride: int) -> float:
        """For a group whose ranks are `stride` apart."""
        kind, ranks, sent = collective.kind, collective.ranks, bytes_sent(collective)
        near = self._in_one_node(ranks, stride)
        latency = self.latency * math.ceil(math.log2(ranks))
        if kind in ("send", "all_to_all"):
            leaving = (ranks - near) / (ranks - 1)
            return latency + sent * max(leaving / self.network, (1 - leaving) / self.node)
        if near == ranks:
            return latency + sent / self.node
        if kind != "all_reduce":  # That one has a tree, for when a ring's steps would matter.
            far_hops = math.ceil(ranks / near) - 1
            latency += far_hops * _FAR_HOP + (ranks - 1 - far_hops) * _NEAR_HOP
        # A ring leaves a node over the links of all its members there.
        # It keeps the pace of the slowest, and between switches some link carries two flows.
        flows = 2 if ranks * stride > self.switch_ranks else 1
        return latency + sent / min(self.node, near * self.network / flows)

    def exposed(self, traffic: float, compute: float) -> float:
        """The seconds of FSDP2's `traffic` that do not hide behind those of `compute`."""
        return traffic - min(self.overlap * traffic, compute)

    def _in_one_node(self, ranks: int, stride: int) -> int:
        """How many of a group share a node. Of groups that do not tile one, some straddle two."""
        if self.node_size is None or self.node_size % (stride * ranks) == 0:
            return ranks
        return max(min(self.node_size // stride, ranks - 1), 1)


def bytes_sent(collective: Collective) -> float:
    """By one rank, if the collective runs as a ring."""
    if collective.kind == "send":
        return collective.bytes
    passes = 2 if collective.kind == "all_reduce" else 1
    return passes * collective.bytes * (collective.ranks - 1) / collective.ranks
