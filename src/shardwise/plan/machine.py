"""The cluster that a plan is for, as its user describes it."""

import re
from dataclasses import dataclass

from shardwise.errors import UsageError
from shardwise.options import MOST_RANKS, check_ranges, option
from shardwise.plan.routing import busiest_load
from shardwise.plan.timing.gpus import GPUS, Efficiency, GpuName
from shardwise.plan.timing.rates import Rates

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)", re.IGNORECASE)
_FITTED = Efficiency()


def _figure(help: str) -> float | None:
    return option(None, f"{help} (default: by --gpu).", least=1e-6)


@dataclass(frozen=True, kw_only=True)
class Machine:
    devices: int = option(8, "Devices in all.", least=1, most=MOST_RANKS)
    gpu: GpuName = option("h100", "Whose figures to take, where you give none.")
    memory: str | None = option(
        None, "Memory of one device, such as 80GB or 24GiB (default: by --gpu)."
    )
    headroom: float = option(
        0.1, "Share of memory left for all that is not a tensor.", least=0, most=0.99
    )
    node_size: int = option(8, "Devices in a node.", least=1)
    switch_size: int = option(
        32, "Nodes under one switch. A ring that reaches further runs at half speed.", least=1
    )
    peak_tflops: float | None = _figure("The maker's TFLOP/s, of which MFU is a share")
    memory_bandwidth: float | None = _figure("The maker's GB/s of a device's memory")
    tflops: float | None = _figure("TFLOP/s that a device sustains in large matmuls")
    node_bandwidth: float | None = _figure("GB/s that a device sends within its node")
    network_bandwidth: float | None = _figure("GB/s that a device sends to other nodes")
    latency: float = option(
        10.0, "Microseconds for each doubling of a collective's ranks.", least=0
    )
    host_time: float = option(6.0, "Microseconds that the host takes for an op.", least=0)
    overlap: float = option(
        0.8, "Share of FSDP2's traffic that hides behind compute.", least=0, most=1
    )
    load_spread: float = option(
        0.8, "Standard deviation of the experts' loads, over their mean.", least=0
    )
    skew: float | None = option(
        None,
        "Tokens at the busiest rank's experts, over their share (default: by --load-spread).",
        least=1,
    )

    def __post_init__(self) -> None:
        check_ranges(self)
        if not self.memory_bytes:
            raise UsageError(f"--memory {self.memory} must be a size above 0, such as 80GB.")

    @property
    def memory_bytes(self) -> int:
        text = GPUS[self.gpu].memory if self.memory is None else self.memory
        match = _SIZE.fullmatch(text.strip())
        if not match:
            return 0
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        return round(float(number) * (1024 if binary else 1000) ** power)

    @property
    def usable_bytes(self) -> int:
        return round(self.memory_bytes * (1 - self.headroom))

    def skew_at(self, experts: int, ep: int) -> float:
        return 1.0 if ep == 1 else self.skew or busiest_load(experts, ep, self.load_spread)

    def rates(self, dtype: str, efficiency: Efficiency = _FITTED) -> Rates:
        gpu = GPUS[self.gpu]
        peak = self.peak_tflops or (gpu.bf16_tflops if dtype == "bf16" else gpu.fp32_tflops)
        # Other kernels keep their proportion to a rate that the user gives.
        full = 1e12 * (self.tflops / efficiency.matmul if self.tflops else peak)
        return Rates(
            peak=1e12 * max(peak, self.tflops or 0),
            matmul=full * efficiency.matmul,
            grouped_matmul=full * efficiency.matmul * efficiency.grouped_matmul,
            attention=full * gpu.attention,
            memory=1e9 * (self.memory_bandwidth or gpu.memory_bandwidth) * efficiency.memory,
            node=1e9 * (self.node_bandwidth or gpu.node_bandwidth * efficiency.links),
            network=1e9 * (self.network_bandwidth or gpu.network_bandwidth * efficiency.links),
            node_size=self.node_size if self.devices > self.node_size else None,
            switch_ranks=self.switch_size * self.node_size,
            latency=1e-6 * self.latency,
            op=1e-6 * self.host_time,
            overlap=self.overlap,
        )
