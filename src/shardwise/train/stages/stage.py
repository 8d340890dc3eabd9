"""A pipeline stage: transformers' own model, with other stages taken out and fast paths put in."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise import compat
from shardwise.errors import UsageError
from shardwise.layout import Layout, Replicate, Shard
from shardwise.model import documents
from shardwise.model.attention import register_packed_attention
from shardwise.model.experts import experts_forward
from shardwise.model.fusion import fuse
from shardwise.model.quantized import hold_quantized
from shardwise.ops import memory
from shardwise.parallel.context_parallel import run_on_whole_rows
from shardwise.parallel.pipeline_parallel import StageEnd, cut_stage, remove_tensors
from shardwise.rules import operands_of
from shardwise.rules.registry import map_tensors
from shardwise.tensor.api import from_local
from shardwise.tensor.sharded import ShardedTensor
from shardwise.train.embedding import Embedding
from shardwise.train.linear import Linear, quantized_forward, with_faster_linear
from shardwise.train.lora import add_lora
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.head import Head
from shardwise.train.stages.micro_batch import MicroBatch
from shardwise.train.stages.router import RouterHook
from shardwise.train.token_rows import add_token_rows

_FASTER: dict[type, type] = {nn.Linear: Linear, nn.Embedding: Embedding}
_LAYERS_A_TRIM = 3


class Stage(nn.Module):
    """Built on the meta device. Its parameters keep the names that they have in the whole model."""

    def __init__(self, spec: TrainSpec, rank: int, device: torch.device, index: int) -> None:
        super().__init__()
        dims, structure = spec.dims, spec.structure
        self.spec, self.device = spec, device
        self.index, self.is_first, self.is_last = index, index == 0, index == len(dims.stages) - 1
        self.layer_paths = [structure.layers[index] for index in dims.stages[self.index]]
        self.experts = [e for e in spec.experts if structure.layer_of(e) in dims.stages[self.index]]
        self._micro_batches: Iterator[MicroBatch] = iter(())
        self._loss_scale = 1.0
        self._received: list[Tensor] = []

        tensor_mesh = dims.mesh_on(device.type).submesh(rank, "tp")
        self._boundary = Layout(
            (
                dims.micro_batch * spec.row_parts,
                math.ceil(spec.seq_len // spec.row_parts / dims.cp),
                *spec.hidden_state.shape,
            ),
            tensor_mesh,
            [Shard(1) if spec.options.sequence_parallel else Replicate()],
        )
        self.boundary_shape = self._boundary.part(rank).local_shape

        model = spec.meta_model()
        self._run_model = model.forward
        compat.share_members(self, model)
        zero = torch.zeros((), dtype=spec.compute_dtype, device=device)
        for tower in map(model.get_submodule, structure.towers):
            remove_tensors(tower, zero, (*tower.parameters(), *tower.buffers()))
        if dims.pp > 1:
            received = self._received.pop
            cut_stage(model, structure, spec.survey, dims.stages, self.index, received, zero)
        self._add_fast_paths(model)
        for name, parameter in self.named_parameters():
            if spec.aliases.get(name, name) in spec.frozen:
                parameter.requires_grad_(False)
        self._hold_quantized()
        if spec.lora:
            add_lora(self, spec.lora, spec.experts)
        if spec.lora and spec.trained_token_weights:
            add_token_rows(self, spec.lora, spec.token_modules, device)
        self._wrap_layers()
        if self.is_last:
            head = structure.head and self.get_submodule(structure.head)
            self._head = Head(head, spec, tensor_mesh, rank, device)

    def begin_step(self, micro_batches: Sequence[MicroBatch], loss_scale: float) -> None:
        """Each forward pass takes the next micro-batch."""
        self._micro_batches, self._loss_scale = iter(micro_batches), loss_scale

    def forward(self, entering: Tensor) -> Tensor:
        """From the previous stage's hidden states to this one's; on the last, to a scaled loss."""
        batch = next(self._micro_batches)
        # A row of one document has the model's own positions, wherever those start.
        is_alone = self.spec.paths.packing == "off" and batch.shard.count == 1
        positions = {} if is_alone else {"position_ids": batch.position_ids}
        if not self.is_first:
            self._received[:] = [self._tagged(entering)]
        try:
            with documents.running_on(batch):
                output = self._run_model(input_ids=batch.input_ids, use_cache=False, **positions)
        except StageEnd as end:
            return self._untagged(end.hidden)
        loss = self._head.summed_loss(output.logits, batch)
        if batch.objective is None or batch.shard.index == 0:  # All shards run an objective whole.
            batch.loss = loss.detach()
        return loss * self._loss_scale

    def _tagged(self, local: Tensor) -> Tensor:
        layout = self._boundary
        # Some layers write to their input, which the schedule keeps as a leaf.
        local = local.clone()
        if layout.mesh.size == 1:
            return local
        return from_local(local, layout.mesh, layout.placements, layout.shape)

    def _untagged(self, hidden: Tensor) -> Tensor:
        if isinstance(hidden, ShardedTensor):
            hidden = hidden.local(self._boundary.placements)
        # The schedule sends a gradient back even to a stage in which nothing trains.
        hidden = hidden.contiguous()
        return hidden if hidden.requires_grad else hidden.requires_grad_(torch.is_grad_enabled())

    def _add_fast_paths(self, model: nn.Module) -> None:
        spec = self.spec
        if spec.paths.attention and spec.survey.attention:
            if not compat.takes_other_attention(model):
                raise UsageError("it does not use transformers' attention interface")
            compat.set_attention(model, register_packed_attention())
            self._run_model = compat.masks_ignoring_documents()(self._run_model)
        if spec.paths.fusion:
            fuse(self)
        for module in self.modules():
            if type(module) in _FASTER:
                module.__class__ = _FASTER[type(module)]
            if _follows_length(module):
                module.forward = functools.partial(_for_each_document, module.forward)
        for path in self.experts:
            experts = self.get_submodule(path)
            experts.forward = functools.partial(experts_forward, experts)
            self._watch_router(path)

    def _hold_quantized(self) -> None:
        for name in [name for name, _ in self.named_parameters() if name in self.spec.quantized]:
            path, _, attribute = name.rpartition(".")
            module = self.get_submodule(path)
            hold_quantized(module, attribute, self.spec.quantized[name], self.device)
            if path not in self.experts:
                module.forward = functools.partial(quantized_forward, module)

    def _watch_router(self, experts: str) -> None:
        spec, router = self.spec, self.spec.router(experts)
        layer = spec.structure.layer_of(experts)
        assert layer is not None
        # The loss is a mean over the routed layers and the rows of the whole batch.
        weight = spec.router_loss / (len(spec.routed_layers) * spec.options.batch * spec.row_parts)
        hook = RouterHook(layer, spec.sizes.experts, router, weight)
        self.get_submodule(experts).register_forward_pre_hook(hook.before_experts)
        if router:
            module = self.get_submodule(f"{spec.structure.layers[layer]}.{router.path}")
            module.register_forward_hook(hook.after_router)
            module.forward = functools.partial(with_faster_linear, module.forward)

    def _wrap_layers(self) -> None:
        spec, packing = self.spec, self.spec.paths.packing
        own_mixing = spec.own_mixing
        # With both, memory is what the user is short of, and a few page faults are worth it.
        trims = spec.quantized and spec.options.recompute and self.device.type == "cpu"
        for index, path in enumerate(self.layer_paths, 1):
            layer = self.get_submodule(path)
            if trims and index % _LAYERS_A_TRIM == 0:
                layer.forward = functools.partial(_after_trim, layer.forward)
            for name, module in layer.named_modules(prefix=path):
                if spec.structure.key(name) in own_mixing and packing != "off":
                    documents.isolate(module)
                if spec.structure.key(name) in own_mixing and spec.dims.cp > 1:
                    run_on_whole_rows(module)
            # In the model's own code, a short document or an idle expert may leave a weight out.
            may_skip = packing == "apart" or not (spec.paths.attention and spec.paths.experts)
            if may_skip and spec.dims.shards > 1:
                layer.register_forward_hook(_expect_all_gradients)
            if spec.options.recompute:
                layer.forward = functools.partial(_recomputed, layer.forward)


def _after_trim(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    memory.trim_heap()
    return forward(*args, **kwargs)


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """By the time of the backward pass, a pipeline has moved on to other documents."""
    batch = documents.current.get()

    def run() -> Any:
        with documents.running_on(batch):
            return forward(*args, **kwargs)

    # The tensors are named as arguments too, so that they count as saved for backward.
    saved = operands_of(args[:1], {})
    return checkpoint(lambda *_: run(), *saved, use_reentrant=False, preserve_rng_state=False)


def _expect_all_gradients(layer: nn.Module, _args: Any, output: Any) -> None:
    """FSDP2 reduces the gradients that a rank has, so every rank must have the same ones."""
    parameters, hidden = list(layer.parameters()), operands_of([output], {})[0]

    def fill(_grad: Tensor) -> None:
        for parameter in parameters:
            if (
                parameter.requires_grad
                and parameter.grad is None
                and type(parameter) is nn.Parameter
            ):
                parameter.grad = torch.zeros_like(parameter)

    if hidden.requires_grad:
        hidden.register_hook(fill)


def _follows_length(module: nn.Module) -> bool:
    kinds = vars(module).get("rope_type")
    return bool(
        {"dynamic", "longrope"} & set(kinds.values() if isinstance(kinds, dict) else [kinds])
    )


def _for_each_document(
    forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """These rotary embeddings choose their frequencies by the longest document in sight."""

    def of_document(row: int, start: int, stop: int) -> list[Tensor]:
        positions = position_ids[..., row % position_ids.shape[-2], None, start:stop]
        # A dynamic one keeps its longest frequencies until it meets a short text.
        forward(x, torch.zeros_like(positions[..., :1]), *args, **kwargs)
        results.append(forward(x, positions, *args, **kwargs))
        return operands_of(results[-1:], {})

    batch, rows, results = documents.current.get(), [], list[Any]()
    position_ids = batch.shard.gather(position_ids, position_ids.ndim - 1)
    for row, lengths in enumerate(batch.rows):
        edges = itertools.pairwise(itertools.accumulate(filter(None, lengths), initial=0))
        tables = [of_document(row, *edge) for edge in edges]
        rows.append([torch.cat(parts, dim=-2) for parts in zip(*tables, strict=True)])
    whole = (torch.cat(parts, dim=-3) for parts in zip(*rows, strict=True))
    return map_tensors(lambda _: batch.shard.of(next(whole), -2), results[0])
