"""One micro-batch through the trainer's own stage, on meta tensors, recorded block by block.

Layers of one kind do the same, so the traced model has only one of each, after the first layer:
that one's input may need no gradient.
"""

import contextlib
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.parallel.token_dispatch import assumed_counts
from shardwise.plan.configs import layer_kinds, with_layers
from shardwise.plan.meter import FusedAttention, Meter, Span
from shardwise.plan.routing import AssumedRouting
from shardwise.plan.rows import RandomRows
from shardwise.tensor.comm.transport import Collective, record_collectives
from shardwise.train.assembly import build_stage
from shardwise.train.job.source import make_config
from shardwise.train.micro_batch import MicroBatch
from shardwise.train.spec import TrainSpec
from shardwise.train.stage import Stage

_META = torch.device("meta")


@dataclass(frozen=True, eq=False)
class Weight:
    """The first rank's part of a parameter, before FSDP2's cut. No rank has a larger one."""

    stored: Tensor
    trains: bool
    is_expert: bool


@dataclass(frozen=True)
class Gradient:
    """A weight's gradient is complete. Whoever keeps it counts it from here on."""

    weight: Weight
    bytes: int


class Experts(enum.Enum):
    ENTERED = enum.auto()
    LEFT = enum.auto()


@dataclass
class Pass:
    events: list[Span | Gradient | Experts] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    flops: float = 0.0

    @property
    def net(self) -> int:
        return sum(event.net for event in self.events if isinstance(event, Span))


@dataclass
class Block:
    weights: list[Weight] = field(default_factory=list)
    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)


@dataclass(frozen=True)
class Trace:
    embedding: Block
    layers: list[Block]
    """One for each layer of the real model."""
    head: Block
    """The final norm, the head and the loss."""
    boundary_bytes: int
    """Of the hidden states that one stage passes to the next."""

    @property
    def flops(self) -> float:
        blocks = (self.embedding, *self.layers, self.head)
        return sum(block.forward.flops + block.backward.flops for block in blocks)


class Tracer:
    """Traces layouts of one model. Those that differ only in dp or pp share their trace."""

    def __init__(self, spec: TrainSpec) -> None:
        kinds = layer_kinds(spec)
        later = [kinds.index(kind, 1) for kind in dict.fromkeys(kinds[1:])]
        traced = [0, *later]
        self.stand_ins = [0, *(traced.index(kinds.index(kind, 1)) for kind in kinds[1:])]
        """For each real layer, the traced one that is like it."""
        self._values = with_layers(spec, traced)
        # These kinds read their positions' values. The tables have the same size in any case.
        if self._values["rope_parameters"].get("rope_type") in ("dynamic", "longrope"):
            self._values["rope_parameters"] = {"rope_type": "default"} | {
                key: value
                for key, value in self._values["rope_parameters"].items()
                if key in ("rope_theta", "partial_rotary_factor")
            }
        self._short: dict[object, TrainSpec] = {}
        self._traces: dict[object, Trace] = {}

    def trace(self, spec: TrainSpec, skew: float = 1.0) -> Trace:
        short = self.shortened(spec)
        options, skew = short.options, skew if short.dims.ep > 1 else 1.0
        key = (
            *(short.dims, short.seq_len, short.config.tie_word_embeddings, skew),
            *(options.sequence_parallel, options.recompute, options.dtype, options.lora),
        )
        if key not in self._traces:
            stage, (embedding, *layers, head) = record(short, skew)
            boundary = math.prod(stage.boundary_shape) * stage.compute_dtype.itemsize
            layers = [layers[index] for index in self.stand_ins]
            self._traces[key] = Trace(embedding, layers, head, boundary)
        return self._traces[key]

    def shortened(self, spec: TrainSpec) -> TrainSpec:
        """The traced layers in one stage, on the fewest ranks that have the same tp, ep and etp."""
        dims, options = spec.dims, spec.options
        # On separate stages, a tied embedding and head are separate tensors.
        is_tied = spec.config.tie_word_embeddings and dims.pp == 1
        if (key := (is_tied, options.lora)) not in self._short:
            config = make_config(self._values | {"tie_word_embeddings": is_tied}, "the model")
            alone = dataclasses.replace(options, pp=1, stage_layers=())
            self._short[key] = TrainSpec.of(config, alone, spec.seq_len)
        short, group = self._short[key], dims.ep * dims.etp
        dims = dataclasses.replace(
            dims,
            dp=group // math.gcd(group, dims.tp),
            stages=short.dims.stages,
            micro_batches=1,
        )
        return dataclasses.replace(short, options=options, dims=dims, seq_len=spec.seq_len)


def record(
    spec: TrainSpec, skew: float, prepare: Callable[[Stage], object] = lambda stage: None
) -> tuple[Stage, list[Block]]:
    """The embedding, each layer and the head of a model of one stage, as its first rank runs it."""
    stage, rows = build_stage(spec, 0, _META), spec.dims.micro_batch
    routing = AssumedRouting(spec.sizes, spec.dims, skew)
    data = RandomRows(rows, spec.seq_len, spec.sizes.vocabulary, ragged=False)
    micro_batch = MicroBatch(data.batch(range(rows)), _META)
    # Neighbours of equal length attend in one call, so this keeps the trace of many rows short.
    micro_batch.lengths.sort()
    stage.begin_step([micro_batch], 1.0)
    _fuse_attention(stage, on_gpu=spec.options.device != "cpu")
    prepare(stage)
    embedding = stage.get_parameter(f"{stage.family.embedding}.weight")
    meter = Meter(routing.slots(spec.seq_len), embedding.shape)
    number = torch.zeros(1, dtype=torch.int64)
    with _assuming(routing), record_collectives() as log, torch.enable_grad():
        recorder = _Recorder(stage, meter, log)
        with meter:
            loss = stage(number, number=number)
            recorder.begin(recorder.blocks[-1].backward)
            loss.backward()
        recorder.begin(Pass())
    return stage, recorder.blocks


@contextlib.contextmanager
def _assuming(routing: AssumedRouting) -> Iterator[None]:
    token = assumed_counts.set(routing.counts)
    try:
        yield
    finally:
        assumed_counts.reset(token)


def _fuse_attention(stage: Stage, *, on_gpu: bool) -> None:
    from transformers import AttentionInterface

    config: Any = stage.get_submodule(stage.family.decoder).config
    attend = AttentionInterface()[config._attn_implementation]

    def on_meta(*args: Any, **kwargs: Any) -> Any:
        with FusedAttention(on_gpu=on_gpu):
            return attend(*args, planned_device=torch.device("cuda" if on_gpu else "cpu"), **kwargs)

    name = f"{config._attn_implementation}_on_meta"
    AttentionInterface.register(name, on_meta)
    config._attn_implementation = name


class _Recorder:
    """Hooks that file what happens under its block. They sit where FSDP2 puts its own."""

    def __init__(self, stage: Stage, meter: Meter, log: list[Collective]) -> None:
        family, self._meter, self._log = stage.family, meter, log
        layers = list(stage.get_submodule(family.layers).children())
        self.blocks = [Block() for _ in range(len(layers) + 2)]
        self._pass = self.blocks[0].forward
        experts: set[Tensor] = set()
        for layer in layers:
            if family.experts and (
                module := dict(layer.named_modules()).get(family.experts.module)
            ):
                module.register_forward_pre_hook(self._entering_experts)
                module.register_forward_hook(self._leaving_experts)
                experts.update(module.parameters())
        for index, module in enumerate([*layers, stage.get_submodule(family.final_norm)], 1):
            module.register_forward_pre_hook(functools.partial(self._entering_block, index))
        owners = [stage.get_submodule(family.embedding), *layers]
        places = {p: index for index, owner in enumerate(owners) for p in owner.parameters()}
        for parameter in stage.parameters():
            weight = Weight(parameter.data, parameter.requires_grad, parameter in experts)
            self.blocks[places.get(parameter, -1)].weights.append(weight)
            parameter.data = parameter.data.to(stage.compute_dtype)
            if weight.trains:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._take, weight))

    def begin(self, following: Pass) -> None:
        self._pass.events.append(self._meter.lap())
        self._pass.collectives += self._log
        self._pass.flops += self._meter.flops
        self._log.clear()
        self._pass, self._meter.flops = following, 0.0

    def _note(self, event: Gradient | Experts) -> None:
        self._pass.events += [self._meter.lap(), event]

    def _entering_block(self, index: int, _module: nn.Module, args: tuple[Tensor, ...]) -> None:
        self.begin(self.blocks[index].forward)
        _in_backward(args[0], functools.partial(self.begin, self.blocks[index - 1].backward))

    def _entering_experts(self, _module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if not compat.in_backward():
            self._note(Experts.ENTERED)
            _in_backward(args[-1], functools.partial(self._note, Experts.LEFT))

    def _leaving_experts(self, _module: nn.Module, _args: Any, output: Tensor) -> None:
        if not compat.in_backward():
            self._note(Experts.LEFT)
            _in_backward(output, functools.partial(self._note, Experts.ENTERED))

    def _take(self, weight: Weight, parameter: Tensor) -> None:
        parameter.grad = None
        self._note(Gradient(weight, parameter.nbytes))


def _in_backward(tensor: Tensor, action: Callable[[], None]) -> None:
    if tensor.requires_grad:
        tensor.register_hook(lambda _: action())
