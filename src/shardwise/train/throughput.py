"""How much arithmetic a step is, and how much memory it took."""

import collections
import resource
import sys
from dataclasses import dataclass

import torch

from shardwise.data import Batch
from shardwise.model.configs import setting, text_config
from shardwise.train.lora import projections
from shardwise.train.spec import TrainSpec


@dataclass(frozen=True)
class Work:
    """The matmul FLOPs that the model needs. Recomputation and padding do not count."""

    per_token: float
    per_predicted_token: float
    per_attended_pair: float
    """In one layer."""
    windows: tuple[int | None, ...]
    """Of each layer that attends through a softmax."""

    @staticmethod
    def of(spec: TrainSpec) -> "Work":
        sizes, structure, per_token = spec.sizes, spec.structure, 0.0

        def per_weight(name: str) -> int:
            """Forward, the input's gradient, and the weight's unless it is frozen."""
            return 4 if spec.aliases.get(name, name) in spec.frozen else 6

        for name, projection in projections(spec.meta_model(), structure, spec.survey).items():
            is_routed = projection.block == "experts" and sizes.experts
            used = spec.shapes[name].numel() * (sizes.top_k / sizes.experts if is_routed else 1)
            per_token += per_weight(name) * used
        head_size = setting(spec.config, ["qk_head_dim", "head_dim"]) or sizes.hidden // sizes.heads
        value_size = setting(spec.config, ["v_head_dim"]) or head_size
        window = setting(spec.config, ["sliding_window"]) or None
        types = getattr(text_config(spec.config), "layer_types", None) or ()
        head = f"{structure.head or structure.embedding}.weight"
        return Work(
            per_token=per_token,
            per_predicted_token=per_weight(head) * sizes.vocabulary * sizes.hidden,
            per_attended_pair=6 * sizes.heads * (head_size + value_size),
            windows=tuple(
                None if index < len(types) and "sliding" not in types[index] else window
                for index, kind in enumerate(structure.kinds)
                if any(key.startswith(kind) for key in spec.survey.attention)
            ),
        )

    def flops(self, batch: Batch, predicted_tokens: int) -> float:
        keys = batch.position_ids[batch.real] + 1
        pairs = sum(
            layers * int((keys.clamp(max=window) if window else keys).sum())
            for window, layers in collections.Counter(self.windows).items()
        )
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
