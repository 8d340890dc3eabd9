"""The cluster that a plan is for, and what work and traffic are assumed to cost on it."""

import math
import re
from dataclasses import dataclass

from shardwise.errors import UsageError
from shardwise.options import MOST_RANKS, check_ranges, option
from shardwise.tensor.comm.transport import Collective

_TFLOPS = {"bf16": 400.0, "fp32": 50.0}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The defaults are round figures for nodes of eight H100s, with a 400 Gb/s link for each."""

    devices: int = option(8, "Devices in all.", least=1, most=MOST_RANKS)
    memory: str = option("80GB", "Memory of one device, such as 80GB or 24GiB.")
    headroom: float = option(
        0.1, "Share of memory left for all that is not a tensor.", least=0, most=0.99
    )
    node_size: int = option(8, "Devices in a node.", least=1)
    tflops: float | None = option(
        None, "Sustained TFLOP/s of a device (default: 400 in bf16, 50 in fp32).", least=1e-6
    )
    node_bandwidth: float = option(300.0, "GB/s that a device sends within its node.", least=1e-6)
    network_bandwidth: float = option(50.0, "GB/s that a device sends to other nodes.", least=1e-6)
    latency: float = option(
        10.0, "Microseconds for each doubling of a collective's ranks.", least=0
    )
    overlap: float = option(
        0.8, "Share of FSDP2's traffic that hides behind compute.", least=0, most=1
    )
    skew: float = option(
        2.0, "Tokens at the busiest experts, as a multiple of their share.", least=1
    )

    def __post_init__(self) -> None:
        check_ranges(self)
        if not self.memory_bytes:
            raise UsageError(f"--memory {self.memory} must be a size above 0, such as 80GB.")

    @property
    def memory_bytes(self) -> int:
        match = _SIZE.fullmatch(self.memory.strip())
        if not match:
            return 0
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        return round(float(number) * (1024 if binary else 1000) ** power)

    @property
    def usable_bytes(self) -> int:
        return round(self.memory_bytes * (1 - self.headroom))

    def flops_per_second(self, dtype: str) -> float:
        return (self.tflops or _TFLOPS[dtype]) * 1e12

    def seconds(self, collective: Collective, stride: int) -> float:
        """For a group whose ranks are `stride` apart."""
        if self.devices <= self.node_size or self.node_size % (stride * collective.ranks) == 0:
            bandwidth = self.node_bandwidth
        elif collective.kind in ("send", "all_to_all"):
            bandwidth = self.network_bandwidth
        else:
            # A ring leaves a node over the links of all its members there.
            links = max(self.node_size // stride, 1)
            bandwidth = min(self.node_bandwidth, links * self.network_bandwidth)
        latency = self.latency * 1e-6 * math.ceil(math.log2(collective.ranks))
        return latency + bytes_sent(collective) / (bandwidth * 1e9)


def bytes_sent(collective: Collective) -> float:
    """By one rank, if the collective runs as a ring."""
    if collective.kind == "send":
        return collective.bytes
    passes = 2 if collective.kind == "all_reduce" else 1
    return passes * collective.bytes * (collective.ranks - 1) / collective.ranks
