"""How much arithmetic a step is, and how much memory it took."""

import resource
import sys
from dataclasses import dataclass

import torch

from shardwise.data import Batch
from shardwise.train.spec import TrainSpec


@dataclass(frozen=True)
class Work:
    """The matmul FLOPs that the model needs. Recomputation and padding do not count."""

    per_token: float
    per_predicted_token: float
    per_attended_pair: float
    window: int | None

    @staticmethod
    def of(spec: TrainSpec) -> "Work":
        sizes = spec.sizes
        weights = 0.0
        for name, parameter in spec.meta_model().named_parameters():
            if projection := spec.family.projection(name):
                share = sizes.top_k / sizes.experts if projection.block == "experts" else 1
                weights += share * parameter.numel()
        # Forward, the input's gradient, and the weight's unless it is frozen.
        per_weight = 4 if spec.lora else 6
        return Work(
            per_token=per_weight * weights,
            per_predicted_token=per_weight * sizes.vocabulary * sizes.hidden,
            per_attended_pair=12 * sizes.layers * sizes.heads * sizes.head_size,
            window=getattr(spec.config, "sliding_window", None),
        )

    def flops(self, batch: Batch, predicted_tokens: int) -> float:
        keys = batch.position_ids[batch.real] + 1
        pairs = int((keys.clamp(max=self.window) if self.window else keys).sum())
        return (
            self.per_token * len(keys)
            + self.per_predicted_token * predicted_tokens
            + self.per_attended_pair * pairs
        )


def peak_memory(device: torch.device) -> int:
    """Bytes since this process began: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
