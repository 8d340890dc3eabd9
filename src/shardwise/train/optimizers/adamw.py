"""AdamW on the elements that this rank holds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from shardwise.model import facts
from shardwise.ops import native
from shardwise.parallel.state import LocalShard, clip_factor, clip_gradients
from shardwise.train.spec import TrainSpec

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW:
    """A fused update, with moments that lie exactly like their parameters.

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
    def update(self, step: int, lr: float, norm: Tensor | None = None) -> None:
        """Given the gradient's `norm`, it clips the gradient first."""
        options, others = self._options, []
        factor = 1.0 if norm is None or not norm.is_cpu else float(clip_factor(norm, options.clip))
        for held in self.local_shards:
            if not _is_native(weight := held.local):
                others.append(held)
                continue
            grad = torch.zeros_like(weight) if (grad := held.local_grad) is None else grad
            moments = (self.moments[kind][held.name] for kind in MOMENTS)
            decay = options.weight_decay * (held.name in self._decaying)
            rates = map(float, (factor, lr, options.beta1, options.beta2, options.eps, decay))
            native.call("adamw", weight, grad.contiguous(), *moments, weight.numel(), step, *rates)
        if norm is not None:
            clip_gradients(others, norm, options.clip)
        for decays, decay in ((True, options.weight_decay), (False, 0.0)):
            if group := [held for held in others if (held.name in self._decaying) == decays]:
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


def _is_native(weight: Tensor) -> bool:
    """On the CPU, torch's update would take another pass over the gradient to clip it."""
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    return is_plain and bool(native.instruction_sets())
