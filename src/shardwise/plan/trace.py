"""One micro-batch through the trainer's own stage, on meta tensors, recorded block by block.

Layers of one kind do the same, so the traced model has only one of each, after the first layer:
that one's input may need no gradient.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.model.configs import build_model, quietly, text_config
from shardwise.model.documents import WHOLE_ROWS
from shardwise.model.meta import AssumedValues
from shardwise.model.shrink import shallow
from shardwise.model.structure import find_layers, layer_kinds, within
from shardwise.model.survey import hidden_argument
from shardwise.parallel.context_parallel import ContextShard
from shardwise.parallel.token_dispatch import assumed_routing
from shardwise.plan.meter import Meter, Span, Work
from shardwise.plan.routing import AssumedRouting
from shardwise.rules import operands_of
from shardwise.tensor.comm.transport import Collective, record_collectives
from shardwise.train.optimizers.muon import muon_weights
from shardwise.train.spec import TrainSpec
from shardwise.train.stages.assembly import build_stage, outside_fsdp
from shardwise.train.stages.micro_batch import MicroBatch
from shardwise.train.stages.stage import Stage
from shardwise.train.trials.rows import FullRows

_META = torch.device("meta")


@dataclass(frozen=True, eq=False)
class Weight:
    """The first rank's part of a parameter, before FSDP2's cut. No rank has a larger one."""

    stored: Tensor
    trains: bool
    is_expert: bool
    is_cast: bool
    """Whether it computes in another dtype than it is stored in."""
    moments: int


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
    work: Work = field(default_factory=Work)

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
        return sum(block.forward.work.flops + block.backward.work.flops for block in blocks)


@dataclass(frozen=True)
class _Role:
    """Layers of one kind differ in what trains, if a pattern freezes some."""

    layer: int
    """The first in which the same weights train."""
    is_reached: bool
    """Whether its input needs a gradient."""


def _roles(spec: TrainSpec) -> Iterator[_Role]:
    structure, whole = spec.structure, spec.shapes.keys() - spec.frozen
    trained = collections.defaultdict[int | None, set[tuple[str, bool]]](set)
    for name in (*whole, *(spec.lora.targets if spec.lora else ())):
        if not within(name, spec.survey.after_layers):
            trained[structure.layer_of(name)].add((structure.key(name), name in whole))
    layers = [trained[index] for index in range(len(structure.layers))]
    for index, own in enumerate(layers):
        # A pipeline asks for the gradient of each later stage's input.
        is_reached = any([trained[None], *layers[:index]]) or index not in spec.dims.stages[0]
        yield _Role(layers.index(own), is_reached)


def _in_role(short: TrainSpec, role: _Role, stand_in: int) -> TrainSpec:
    """Backward runs as far as the first weight that trains, and there must be one."""
    structure, lora = short.structure, short.lora
    earlier = () if role.is_reached else structure.layers[:stand_in]
    end = (not role.is_reached and short.survey.after_layers) or [structure.embedding]
    frozen = short.frozen | {name for name in short.shapes if within(name, earlier)}
    if lora:
        targets = {name: its for name, its in lora.targets.items() if not within(name, earlier)}
        lora = dataclasses.replace(lora, targets=targets)
    frozen = frozenset(name for name in frozen if not within(name, end))
    return dataclasses.replace(short, frozen=frozen, lora=lora)


class Tracer:
    """Traces layouts of one model. A trace serves for any dp, replicas, pp and vp."""

    def __init__(self, spec: TrainSpec) -> None:
        whole = build_model(spec.config)
        self._config = next(itertools.islice(shallow(whole), max(spec.findings.depth, 0), None))
        kinds, traced = (
            layer_kinds(model, find_layers(model), with_sizes=True)
            for model in (whole, build_model(self._config))
        )
        self.stand_ins = [0, *(traced.index(kind, 1) for kind in kinds[1:])]
        """For each real layer, the traced one that is like it."""
        self._short: dict[object, TrainSpec] = {}
        self._traces: dict[object, Trace] = {}

    def trace(self, spec: TrainSpec, skew: float = 1.0) -> Trace:
        whole = self._trace(spec, skew, None)
        if not (spec.options.freeze or spec.options.unfreeze):
            return whole
        roles = enumerate(_roles(spec))
        layers = [self._trace(spec, skew, role).layers[index] for index, role in roles]
        return dataclasses.replace(whole, layers=layers)

    def _trace(self, spec: TrainSpec, skew: float, role: _Role | None) -> Trace:
        short = self.shortened(spec, role)
        options, skew = short.options, skew if short.dims.ep > 1 else 1.0
        key = (
            *(short.dims, short.seq_len, bool(short.aliases), skew, role),
            *(options.sequence_parallel, options.recompute, options.dtype, options.lora),
            options.quantize,
        )
        if key not in self._traces:
            stage, (embedding, *layers, head) = record(short, skew)
            boundary = math.prod(stage.boundary_shape) * short.hidden_state.itemsize
            layers = [layers[index] for index in self.stand_ins]
            self._traces[key] = Trace(embedding, layers, head, boundary)
        return self._traces[key]

    def shortened(self, spec: TrainSpec, role: _Role | None = None) -> TrainSpec:
        """The traced layers in one stage, on the fewest ranks with the same cp, tp, ep and etp.

        With a `role`, only the layers' blocks are of use.
        """
        dims, options = spec.dims, spec.options
        # On separate stages, a tied embedding and head are separate tensors.
        is_tied = bool(spec.aliases) and dims.pp == 1 and role is None
        if (key := (is_tied, options.lora, options.quantize, role)) not in self._short:
            config = copy.deepcopy(self._config)
            if not is_tied:
                config.tie_word_embeddings = text_config(config).tie_word_embeddings = False
            alone = dataclasses.replace(options, pp=1, vp=1, stage_layers=())
            short = spec.standing_in(config, alone, spec.seq_len, role.layer if role else None)
            self._short[key] = _in_role(short, role, self.stand_ins[role.layer]) if role else short
        short, group = self._short[key], dims.ep * dims.etp
        dims = dataclasses.replace(
            dims,
            dp=group // math.gcd(group, dims.cp * dims.tp),
            replicas=1,
            vp=1,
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
    data = FullRows(rows, spec.seq_len, spec.sizes.vocabulary, packed=spec.paths.packing != "off")
    objective = None if spec.options.is_sft else lambda logprobs, _ids: logprobs.sum()
    context = spec.dims.mesh_on("meta").submesh(0, "cp")
    shard = ContextShard(0, context.size, context) if context.size > 1 else WHOLE_ROWS
    micro_batch = MicroBatch(data.batch(range(rows)), _META, objective, shard)
    stage.begin_step([micro_batch], 1.0)
    prepare(stage)
    embedding = stage.get_parameter(f"{spec.structure.embedding}.weight")
    meter = Meter(embedding.shape, on_gpu=spec.options.device != "cpu")
    with _assuming(routing), record_collectives() as log, torch.enable_grad():
        recorder = _Recorder(stage, meter, log)
        with AssumedValues(), meter, quietly():
            loss = stage(micro_batch.input_ids)
            recorder.begin(recorder.blocks[-1].backward)
            loss.backward()
        recorder.begin(Pass())
    return stage, recorder.blocks


@contextlib.contextmanager
def _assuming(routing: AssumedRouting) -> Iterator[None]:
    token = assumed_routing.set(routing)
    try:
        yield
    finally:
        assumed_routing.reset(token)


class _Recorder:
    """Hooks that file what happens under its block. They sit where FSDP2 puts its own."""

    def __init__(self, stage: Stage, meter: Meter, log: list[Collective]) -> None:
        spec, self._meter, self._log = stage.spec, meter, log
        layers = [stage.get_submodule(path) for path in stage.layer_paths]
        self.blocks = [Block() for _ in range(len(layers) + 2)]
        self._pass, self._current = self.blocks[0].forward, 0
        meter.work = self._pass.work
        for module in map(stage.get_submodule, stage.experts):
            module.register_forward_pre_hook(self._entering_experts)
            module.register_forward_hook(self._leaving_experts)
        for index, layer in enumerate(layers, 1):
            enter = functools.partial(self._entering_layer, index)
            layer.register_forward_pre_hook(enter, with_kwargs=True)
        layers[-1].register_forward_hook(self._leaving_layers)
        uncast, with_muon = outside_fsdp(spec), muon_weights(spec)
        for name, parameter in stage.named_parameters():
            is_float = parameter.is_floating_point()
            is_cast = is_float and name not in uncast and parameter.dtype != spec.compute_dtype
            is_expert = within(name, stage.experts)
            moments = parameter.requires_grad * (1 if name in with_muon else 2)
            weight = Weight(parameter.data, parameter.requires_grad, is_expert, is_cast, moments)
            number, outside = spec.structure.layer_of(name), -within(name, spec.survey.after_layers)
            self.blocks[outside if number is None else number + 1].weights.append(weight)
            if is_cast:
                parameter.data = parameter.data.to(spec.compute_dtype)
            meter.leave_out(parameter)
            if weight.trains:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._take, weight))

    def begin(self, following: Pass) -> None:
        self._pass.events.append(self._meter.lap())
        self._pass.collectives += self._log
        self._log.clear()
        self._pass, self._meter.work = following, following.work

    def _note(self, event: Gradient | Experts) -> None:
        self._pass.events += [self._meter.lap(), event]

    def _entering_layer(self, index: int, _layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._switch(index, hidden_argument(args, kwargs))

    def _leaving_layers(self, _layer: nn.Module, _args: Any, output: Any) -> None:
        self._switch(len(self.blocks) - 1, operands_of([output], {})[0])

    def _switch(self, index: int, hidden: Tensor) -> None:
        if not compat.in_backward():
            self.begin(self.blocks[index].forward)
            _in_backward(hidden, functools.partial(self.begin, self.blocks[self._current].backward))
            self._current = index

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
        self._meter.work.bytes -= parameter.nbytes
        self._note(Gradient(weight, parameter.nbytes))


def _in_backward(tensor: Tensor, action: Callable[[], None]) -> None:
    if tensor.requires_grad:
        tensor.register_hook(lambda _: action())
