"""Loss functions. Cross-entropy over a split vocabulary exchanges a few numbers per token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.rules.declaration import REPLICATED, Declaration, Site
from shardwise.rules.factors import Dims, Factor, broadcast_shape, broadcast_to
from shardwise.rules.ops import lookup
from shardwise.rules.registry import Op, declares, operands_of

_REDUCTIONS = ("none", "sum", "mean")


@declares(functional.cross_entropy, functional.nll_loss)
def _classification(
    op: Op,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Declaration | None:
    if size_average is not None or reduce is not None:
        return None
    if reduction not in _REDUCTIONS or not 0 <= label_smoothing <= 1 or not input.ndim:
        return REPLICATED
    at = min(1, input.ndim - 1)
    classes = Factor(input.shape[at], reduce="hook")
    tokens = [Factor(size, reduce="sum") for axis, size in enumerate(input.shape) if axis != at]
    dims = [*tokens[:at], classes, *tokens[at:]]
    soft = target.dtype.is_floating_point
    operands: dict[Any, Dims] = {input: dims, target: dims if soft else tokens, weight: [classes]}
    loss = _Classification(op, classes, at, ignore_index, label_smoothing)

    def local_loss(here: Site) -> Tensor:
        x, labels, weights = here(input), here(target), here(weight)
        if labels.dtype == torch.uint8:  # in which ignore_index would wrap around to a class
            labels = labels.long()
        if here.is_split(classes):
            losses = loss.over_split_classes(here, x, labels, weights)
        else:
            losses = loss.over_whole_classes(x, labels, weights)
        if reduction == "none":
            return losses.to(_loss_dtype(x))
        total = losses.sum(dtype=_wide(losses.dtype))
        if reduction == "mean" and soft:
            total = total / math.prod(token.size for token in tokens)
        elif reduction == "mean":
            total = total / here.reduce(loss.label_weights(here, labels, weights).sum(), tokens)
        return total.to(_loss_dtype(x))

    return Declaration(operands, [tokens if reduction == "none" else []], local=local_loss)


@dataclass(frozen=True)
class _Classification:
    op: Op
    classes: Factor
    dim: int
    ignore_index: int
    smoothing: float

    def over_whole_classes(self, x: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        extra = {"label_smoothing": self.smoothing} if self.smoothing else {}
        return self.op(
            x, labels, weights, ignore_index=self.ignore_index, reduction="none", **extra
        )

    def over_split_classes(
        self, here: Site, x: Tensor, labels: Tensor, weights: Tensor | None
    ) -> Tensor:
        """Each token's loss is the sum over classes of `p * (log(partition) - score)`."""
        scores = x.to(_wide(x.dtype)).movedim(self.dim, -1)
        normalizes = self.op is functional.cross_entropy
        if normalizes:
            top = lookup.at_least_one(scores.detach(), scores.ndim - 1, -math.inf).amax(-1)
            scores = scores - here.reduce(top, [self.classes], "max").unsqueeze(-1)
        terms = list(self._expectation(here, scores, labels, weights))
        if normalizes:
            terms.append(scores.exp().sum(-1))
        expected, mass, *partition = here.reduce(torch.stack(terms), [self.classes])
        losses = mass * partition[0].log() - expected if normalizes else -expected
        if labels.is_floating_point():
            return losses
        return losses.masked_fill(labels == self.ignore_index, 0)

    def label_weights(self, here: Site, labels: Tensor, weights: Tensor | None) -> Tensor:
        """What each token counts for in a mean."""
        counted = labels != self.ignore_index
        if weights is None:
            return counted
        found, mine = self._positions(here, labels)
        own = lookup.at_least_one(weights.detach(), 0)[found] * mine
        return here.reduce(own.to(_wide(own.dtype)), [self.classes]) * counted

    def _expectation(
        self, here: Site, scores: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """This rank's terms of `sum(p * score)` and `sum(p)`, for the weighted target `p`."""
        scale = scores.new_ones(scores.shape[-1]) if weights is None else weights.to(scores.dtype)
        uniform = self.smoothing / self.classes.size
        if labels.is_floating_point():
            p = (labels.movedim(self.dim, -1) * (1 - self.smoothing) + uniform) * scale
            return (p * scores).sum(-1), p.sum(-1)
        found, mine = self._positions(here, labels)
        picked = lookup.at_least_one(scores, scores.ndim - 1).gather(-1, found.unsqueeze(-1))
        mass = lookup.at_least_one(scale, 0)[found] * mine * (1 - self.smoothing)
        expected = torch.where(mine, picked.squeeze(-1), 0) * mass
        if not uniform:
            return expected, mass
        return expected + uniform * (scores * scale).sum(-1), mass + uniform * scale.sum()

    def _positions(self, here: Site, labels: Tensor) -> tuple[Tensor, Tensor]:
        labels = labels.long().masked_fill(labels == self.ignore_index, 0)
        return lookup.lookup_positions(labels, here.spans(self.classes), self.classes.size)


@declares(
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.huber_loss,
    functional.kl_div,
    functional.l1_loss,
    functional.mse_loss,
    functional.smooth_l1_loss,
)
def _regression(
    op: Op, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any
) -> Declaration | None:
    if operands_of((), options) or {options.get("size_average"), options.get("reduce")} != {None}:
        return None
    per_row = reduction == "batchmean" and op is functional.kl_div and input.ndim
    if not (per_row or reduction in _REDUCTIONS):
        return None
    dims = [Factor(size, reduce="sum") for size in broadcast_shape(input.shape, target.shape)]
    count = math.prod(dim.size for dim in dims) if reduction == "mean" else 1
    count = len(input) if per_row else count

    def local_loss(here: Site) -> Tensor:
        losses = op(here(input), here(target), reduction="none", **options)
        if reduction == "none":
            return losses
        return (losses.sum(dtype=_wide(losses.dtype)) / count).to(losses.dtype)

    operands = {each: broadcast_to(each.shape, dims) for each in (input, target)}
    outputs: Sequence[Dims] = [dims if reduction == "none" else []]
    return Declaration(operands, outputs, local=local_loss)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _loss_dtype(x: Tensor) -> torch.dtype:
    autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return _wide(x.dtype) if autocast else x.dtype
