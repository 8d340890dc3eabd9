"""A pipeline stage: transformers' own decoder, with the layers of other stages taken out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise.layout import Layout, Partial, Replicate, Shard
from shardwise.tensor.api import from_local
from shardwise.tensor.sharded import ShardedTensor
from shardwise.train.attention import register_packed_attention
from shardwise.train.linear import Linear, with_faster_linear
from shardwise.train.loss import Head, chunk_size, summed_cross_entropy
from shardwise.train.micro_batch import MicroBatch
from shardwise.train.router import RouterHook
from shardwise.train.spec import TrainSpec


class Stage(nn.Module):
    """Built on the meta device. Its parameters keep the names that they have in the whole model.

    It runs in eval mode, because dropout's draws would depend on the layout.
    """

    def __init__(self, spec: TrainSpec, rank: int, device: torch.device) -> None:
        super().__init__()
        family, dims = spec.family, spec.dims
        self.family, self.device, self.compute_dtype = family, device, spec.compute_dtype
        self.index = dims.mesh.coordinate(rank)[0]
        self.is_first, self.is_last = self.index == 0, self.index == dims.pp - 1
        self._micro_batches: Sequence[MicroBatch] = ()
        self._loss_scale = 1.0

        self.mesh = dims.mesh_on(device.type).submesh(rank, "dp", "tp")
        tensor_mesh = self.mesh.submesh(rank, "tp")
        self._boundary = Layout(
            (dims.micro_batch, spec.seq_len, spec.sizes.hidden),
            tensor_mesh,
            [Shard(1) if spec.options.sequence_parallel else Replicate()],
        )
        self.boundary_shape = self._boundary.part(rank).local_shape
        (ids,) = Layout([spec.sizes.vocabulary], tensor_mesh, [Shard(0)]).part(rank).spans
        divisor = family.logits_divisor(spec.config.to_dict())
        first_id = ids[0].start if ids else 0
        self._head = Head(tensor_mesh, first_id, divisor, chunk_size(spec.seq_len))

        model = spec.meta_model()
        head, embedding = map(model.get_submodule, (family.head, family.embedding))
        self.is_tied = head.weight is embedding.weight
        config: Any = model.config
        config.output_router_logits = config.output_hidden_states = False
        config._attn_implementation = register_packed_attention(spec.options.attention)
        self.add_module(family.decoder, model.get_submodule(family.decoder))
        if self.is_last:
            self.add_module(family.head, head)
        self._cut(dims.stages[self.index])
        self._adapt(spec)
        self.eval()

    def begin_step(self, micro_batches: Sequence[MicroBatch], loss_scale: float) -> None:
        self._micro_batches, self._loss_scale = micro_batches, loss_scale

    def forward(self, entering: Tensor, *, number: Tensor) -> Tensor:
        """From the previous stage's hidden states to this one's; on the last, to a scaled loss."""
        batch = self._micro_batches[int(number)]
        inputs: dict[str, Any]
        if self.is_first:
            inputs = {"input_ids": batch.input_ids}
        else:
            inputs = {"inputs_embeds": entering, "entering": _Parcel(self._tagged(entering))}
        decoder = self.get_submodule(self.family.decoder)
        hidden = decoder(
            **inputs, position_ids=batch.position_ids, use_cache=False, micro_batch=batch
        ).last_hidden_state
        if self.is_last:
            return self._loss(hidden, batch)
        if isinstance(hidden, ShardedTensor):
            hidden = hidden.local(self._boundary.placements)
        # The schedule sends a gradient back even to a stage in which nothing trains.
        return hidden if hidden.requires_grad else hidden.requires_grad_(torch.is_grad_enabled())

    def _loss(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        if isinstance(hidden, ShardedTensor):
            hidden = hidden.local([Replicate()], grad_placements=[Partial()])
        weight = self.get_submodule(self.family.head).weight
        assert isinstance(weight, Tensor)
        if isinstance(weight, ShardedTensor):
            weight = weight.local()
        predicting = hidden.flatten(0, 1).index_select(0, batch.predicting)
        loss = summed_cross_entropy(predicting, weight, batch.targets, self._head)
        batch.loss = loss.detach()
        return loss * self._loss_scale

    def _tagged(self, local: Tensor) -> Tensor:
        layout = self._boundary
        if layout.mesh.size == 1:
            return local
        return from_local(local, layout.mesh, layout.placements, layout.shape)

    def _cut(self, kept: range) -> None:
        layers = self.get_submodule(self.family.layers)
        assert isinstance(layers, nn.ModuleList)
        for index in range(len(layers)):
            if index not in kept:
                layers[index] = MissingLayer(is_entrance=index == kept.start - 1)
        if not self.is_first:
            self.set_submodule(self.family.embedding, nn.Identity())
        if not self.is_last:
            self.set_submodule(self.family.final_norm, nn.Identity())

    def _adapt(self, spec: TrainSpec) -> None:
        family = self.family
        for module in self.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear
        for index in spec.dims.stages[self.index]:
            layer, hook = self.get_submodule(f"{family.layers}.{index}"), None
            if family.experts and index in spec.routed_layers:
                # The loss is a mean over the routed layers and the rows of the whole batch.
                weight = spec.router_loss / (len(spec.routed_layers) * spec.options.batch)
                hook = RouterHook(index, spec.sizes.experts, weight)
                router = layer.get_submodule(family.experts.router)
                router.register_forward_hook(hook)
                router.forward = functools.partial(with_faster_linear, router.forward)
            forward = functools.partial(_run_layer, layer.forward, hook)
            if spec.options.recompute:
                forward = functools.partial(
                    checkpoint, forward, use_reentrant=False, preserve_rng_state=False
                )
            layer.forward = forward


class _Parcel:
    """Carries a tensor through keyword arguments, out of the sight of FSDP2's hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class MissingLayer(nn.Module):
    """Stands for a layer of another stage.

    The one just before this stage yields what entered it: the decoder may have scaled its input
    like an embedding.
    """

    def __init__(self, *, is_entrance: bool) -> None:
        super().__init__()
        self._is_entrance = is_entrance

    def forward(self, hidden: Tensor, *_args: Any, **kwargs: Any) -> Tensor:
        return kwargs["entering"].tensor if self._is_entrance else hidden


def _run_layer(
    forward: Callable[..., Tensor], hook: RouterHook | None, *args: Any, **kwargs: Any
) -> Tensor:
    if hook:
        hook.micro_batch = kwargs["micro_batch"]
    return forward(*args, **kwargs)
