"""AdamW on the elements that this rank holds, and its learning rate."""

import math
from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw

from shardwise.model import facts
from shardwise.parallel.state import LocalShard
from shardwise.train.options import TrainOptions
from shardwise.train.spec import TrainSpec

MOMENTS = ("exp_avg", "exp_avg_sq")


def learning_rate(options: TrainOptions, step: int) -> float:
    """Rises to the peak at step `warmup`, and falls to `min_lr_ratio` of it at the last step."""
    assert options.lr is not None and options.steps is not None and options.warmup is not None
    peak = max(options.warmup, 1)
    if step <= peak:
        return options.lr * step / peak
    progress = (step - peak) / (options.steps - peak)
    left = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
    }[options.schedule]
    return options.lr * (options.min_lr_ratio + (1 - options.min_lr_ratio) * left)


class AdamW:
    """Torch's fused update, with moments that lie exactly like their parameters.

    A missing gradient counts as zero, so the step number is all the other state there is.
    """

    def __init__(self, local_shards: Sequence[LocalShard], spec: TrainSpec) -> None:
        self._options = spec.options
        self.local_shards = [
            held for held in local_shards if held.parameter.requires_grad and held.local.numel()
        ]
        unused = set(spec.survey.unused)
        self._decaying = {
            held.name
            for held in self.local_shards
            if held.local.ndim > 1 and spec.structure.key(held.name) not in unused
            if not facts.NO_DECAY.search(".".join(held.name.split(".")[-2:]))
        }
        self.moments = {
            kind: {held.name: torch.zeros_like(held.local) for held in self.local_shards}
            for kind in MOMENTS
        }

    @torch.no_grad()
    def update(self, step: int, lr: float) -> None:
        for decays, decay in ((True, self._options.weight_decay), (False, 0.0)):
            group = [held for held in self.local_shards if (held.name in self._decaying) == decays]
            if group:
                self._update_group(group, step, lr, decay)

    def _update_group(self, group: list[LocalShard], step: int, lr: float, decay: float) -> None:
        weights = [held.local for held in group]
        gradients = [held.local_grad for held in group]
        first, second = ([self.moments[kind][held.name] for held in group] for kind in MOMENTS)
        steps_done = torch.full((len(group),), step - 1.0, device=weights[0].device)
        adamw(
            weights,
            [
                torch.zeros_like(w) if g is None else g
                for w, g in zip(weights, gradients, strict=True)
            ],
            first,
            second,
            [],
            list(steps_done.unbind()),
            fused=True,
            amsgrad=False,
            beta1=self._options.beta1,
            beta2=self._options.beta2,
            lr=lr,
            weight_decay=decay,
            eps=self._options.eps,
            maximize=False,
        )
