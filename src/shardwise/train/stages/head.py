"""From a model's forward pass to its loss, without a whole row's logits.

The head is made to keep its input and to return a probe. What the model then does to the probe
shows what it does to its logits.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Partial, Replicate, Shard
from shardwise.tensor.api import from_local
from shardwise.tensor.sharded import ShardedTensor, whole
from shardwise.train.linear import Linear
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.loss import Logits, chunk_size, cross_entropy
from shardwise.train.stages.micro_batch import MicroBatch

_TINY, _HUGE = 2.0**-20, 2.0**40
_BYTES_A_PLAIN_LOGIT = 16  # torch's loss keeps several copies in fp32


@dataclass(frozen=True)
class _Finish:
    """What a model does after its head."""

    width: int
    scale: float
    cap: float | None

    @staticmethod
    def of(probe: Tensor, logits: Tensor) -> "_Finish":
        tiny, huge = logits[0, 0, :2].tolist()
        scale = tiny / _TINY
        finish = _Finish(logits.shape[-1], scale, huge if huge < scale * _HUGE / 2 else None)
        if not torch.allclose(finish(probe), logits.float(), rtol=1e-5, atol=1e-6):
            raise UsageError("it does more to its logits than to scale and cap them")
        return finish

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits[..., : self.width].float() * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class Head:
    def __init__(
        self, module: Any, spec: TrainSpec, mesh: Mesh, rank: int, device: torch.device
    ) -> None:
        mode = spec.paths.head
        self._module, self._mode, self._mesh = module, mode, mesh
        self._hidden: Tensor | None = None
        self._finish: _Finish | None = None
        if mode == "whole":
            return
        if mode == "fused" and type(module) is not Linear:
            raise UsageError(f"its head is a {type(module).__name__}, not a linear layer")
        rows = len(module.weight)
        # The planner's meta tensors stand for the device that it was asked about.
        on_gpu = spec.options.device != "cpu" if device.type == "meta" else device.type != "cpu"
        itemsize = spec.compute_dtype.itemsize if mode == "fused" else _BYTES_A_PLAIN_LOGIT
        self._chunk = chunk_size(math.ceil(rows / mesh.size) * itemsize, on_gpu=on_gpu)
        (ids,) = Layout([rows], mesh, [Shard(0)]).part(rank).spans
        self._first_id = ids[0].start if ids else 0
        # Of the tokens that train beside LoRA, those whose logits this rank computes.
        tokens, own = getattr(module, "lora_tokens", ()), ids[0] if ids else range(0)
        here = [(index, id_ - own.start) for index, id_ in enumerate(tokens) if id_ in own]
        pairs = torch.tensor(here, dtype=torch.int64, device=device).reshape(-1, 2)
        self._token_indices, self._token_rows = pairs[:, 0], pairs[:, 1] if tokens else None
        probe = torch.cat([torch.tensor([_TINY, _HUGE]), 30 * torch.arange(rows - 2).sin()])
        self._probe = probe.view(1, 1, -1).to("cpu" if device.type == "meta" else device)
        self._forward, module.forward = module.forward, self._keep

    def _keep(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden
        return self._probe.clone()

    def summed_loss(self, logits: Tensor, batch: MicroBatch) -> Tensor:
        """`logits` is what the model returned."""
        if batch.objective is None:
            return self._cross_entropy(logits, batch, "sum")
        return batch.objective_loss(-self._cross_entropy(logits, batch, "none"))

    def _cross_entropy(self, logits: Tensor, batch: MicroBatch, reduction: str) -> Tensor:
        if self._mode == "whole":
            predicting = logits.flatten(0, 1).index_select(0, batch.predicting)
            return whole(F.cross_entropy(predicting.float(), batch.targets, reduction=reduction))
        hidden, self._hidden = self._hidden, None
        if hidden is None:
            raise UsageError("it makes its logits without calling its head")
        finish = self._finish = self._finish or _Finish.of(self._probe, logits)
        if self._mode == "fused":
            return self._fused(hidden, batch, finish, reduction == "sum")
        predicting = whole(hidden).flatten(0, 1).index_select(0, batch.predicting)
        chunks = zip(predicting.split(self._chunk), batch.targets.split(self._chunk), strict=True)
        loss_of = functools.partial(checkpoint, self._of_chunk, finish, use_reentrant=False)
        losses = [loss_of(*chunk, reduction) for chunk in chunks]
        return torch.stack(losses).sum() if reduction == "sum" else torch.cat(losses)

    def _of_chunk(self, finish: _Finish, hidden: Tensor, targets: Tensor, reduction: str) -> Tensor:
        logits = finish(self._forward(hidden[None])[0])
        return whole(F.cross_entropy(logits, targets, reduction=reduction))

    def _fused(self, hidden: Tensor, batch: MicroBatch, finish: _Finish, summed: bool) -> Tensor:
        if finish.width != self._probe.shape[-1]:
            raise UsageError("it cuts its vocabulary after the head")
        if self._mesh.size > 1:
            hidden = _sharded(hidden, self._mesh).local([Replicate()], grad_placements=[Partial()])
        weight, bias = (_local(x) for x in (self._module.weight, self._module.bias))
        predicting = hidden.flatten(0, 1).index_select(0, batch.predicting).to(weight.dtype)
        logits = Logits(
            self._mesh, self._first_id, finish.scale, finish.cap, self._chunk, self._token_rows
        )
        added = None if self._token_rows is None else self._added(predicting)
        return cross_entropy(predicting, weight, bias, batch.targets, logits, added, summed=summed)

    def _added(self, hidden: Tensor) -> Tensor:
        change = self._module.weight_lora_a
        if self._mesh.size > 1:
            change = _sharded(change, self._mesh).local(grad_placements=[Partial()])
        own = change[self._token_indices].to(hidden.dtype)
        return F.linear(hidden, own) * self._module.lora_scale


def _sharded(x: Tensor, mesh: Mesh) -> ShardedTensor:
    return x if isinstance(x, ShardedTensor) else from_local(x, mesh, [Replicate()], x.shape)


def _local(x: Any) -> Any:
    return x.local() if isinstance(x, ShardedTensor) else x
