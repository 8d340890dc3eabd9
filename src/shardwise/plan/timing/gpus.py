"""The makers' figures for some GPUs, and the shares of them that a training run gets."""

from dataclasses import dataclass
from typing import Literal

GpuName = Literal["a100", "a100-40gb", "h100", "h200", "b200", "l40s"]


@dataclass(frozen=True)
class Gpu:
    """Rates are peaks, without sparsity. Bandwidths are in GB/s, and in one direction."""

    memory: str
    bf16_tflops: float
    fp32_tflops: float
    memory_bandwidth: float
    node_bandwidth: float
    network_bandwidth: float
    """Its share of the network cards in NVIDIA's own node."""
    attention: float
    """The share of the peak that FlashAttention-2 reaches. It uses nothing newer than Ampere's."""


GPUS: dict[GpuName, Gpu] = {
    "a100": Gpu("80GB", 312, 19.5, 2039, 300, 25, attention=0.6),
    "a100-40gb": Gpu("40GB", 312, 19.5, 1555, 300, 25, attention=0.6),
    "h100": Gpu("80GB", 989, 67, 3350, 450, 50, attention=0.35),
    "h200": Gpu("141GB", 989, 67, 4800, 450, 50, attention=0.35),
    "b200": Gpu("180GB", 2250, 75, 8000, 900, 50, attention=0.2),
    "l40s": Gpu("48GB", 362, 91.6, 864, 32, 12.5, attention=0.45),
}


@dataclass(frozen=True)
class Efficiency:
    """Shares of the makers' figures. `python -m benchmarks.plan_time` fits the first two."""

    matmul: float = 0.67
    memory: float = 0.92
    links: float = 0.8
    grouped_matmul: float = 0.85
    """Of a dense one's rate. Others' runs say nothing of our kernel, so it is not fitted."""
