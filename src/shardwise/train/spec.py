"""All that decides a rank's share of the model, with no weights, data or processes behind it."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.errors import UsageError
from shardwise.layout import Placement
from shardwise.model.configs import build_model, text_config
from shardwise.model.experts import factor_names
from shardwise.model.meta import watch_layers
from shardwise.model.quantized import Quantized, part_names
from shardwise.model.structure import Sizes, Structure, aliases, kept_in_fp32, within
from shardwise.model.survey import Router, Survey
from shardwise.model.table import sharding_table
from shardwise.parallel.dims import ParallelDims
from shardwise.rules import operands_of
from shardwise.train.degrees import arrange
from shardwise.train.freezing import frozen_weights, named_by
from shardwise.train.lora import Lora, Projection, choose_lora
from shardwise.train.options import DTYPES, TrainOptions
from shardwise.train.quantized import candidates, in_whole_blocks, planned, stored_alike

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class FastPaths:
    """Where code of ours runs in place of the model's."""

    attention: bool = True
    experts: bool = True
    head: Literal["fused", "chunks", "whole"] = "fused"
    """Our loss, the model's head on chunks of tokens, or the model's logits."""
    packing: Literal["together", "apart", "off"] = "together"
    """Whether attention modules take a row's documents in one call, in one each, or get one."""
    fusion: bool = True
    """Of norms, rotary embeddings and gates."""


OWN_CODE = FastPaths(attention=False, experts=False, head="whole", packing="off", fusion=False)


@dataclass(frozen=True)
class Findings:
    """What the trial showed of an architecture."""

    survey: Survey
    paths: FastPaths
    notes: tuple[str, ...] = ()
    """What is slower than it could be, and why."""
    depth: int = 0
    """Which of `shrink.shallow`'s configurations ran."""


@dataclass(frozen=True)
class TrainSpec:
    config: "PreTrainedConfig"
    structure: Structure
    findings: Findings
    shapes: dict[str, torch.Size]
    """Of the text model's parameters. A tied one has its first name only."""
    aliases: dict[str, str]
    options: TrainOptions
    seq_len: int
    """Of a row, which holds both sides of a preference pair."""
    dims: ParallelDims
    lora: Lora | None
    frozen: frozenset[str]
    """Of the `shapes`, those that get no gradient of their own."""
    pairs: bool = False
    quantized: Mapping[str, Quantized] = dataclasses.field(default_factory=dict)
    """Of the `frozen`, those that are held as codes and scales."""

    @staticmethod
    def of(
        config: "PreTrainedConfig",
        findings: Findings,
        options: TrainOptions,
        seq_len: int,
        world_size: int | None = None,
    ) -> "TrainSpec":
        """Refuses an impossible layout and unknown LoRA targets."""
        model = build_model(config)
        structure = Structure.of(model)
        named = model.named_parameters()
        shapes = {name: p.shape for name, p in named if not within(name, structure.towers)}
        dims = _arrange(structure, findings, options, seq_len, world_size)
        lora = choose_lora(options, model, structure, findings.survey)
        frozen, tied = frozen_weights(options, model, structure), aliases(model)
        spec = TrainSpec(
            config, structure, findings, shapes, tied, options, seq_len, dims, lora, frozen
        )
        if not options.held_encoding:
            return spec
        return dataclasses.replace(spec, quantized=planned(options, model, spec.quantizable(model)))

    def quantizable(self, model: Any) -> dict[str, Projection]:
        """Without a trial, nothing is known to be a plain product."""
        if self.findings.depth < 0:
            return {}
        found = candidates(model, self.structure, self.survey, self.experts)
        # An evaluation freezes everything, even what its adapter trained whole.
        frozen = self.frozen - named_by("unfreeze", self.options, model, self.structure)
        return {name: projection for name, projection in found.items() if name in frozen}

    def as_stored_in(self, tensors: Mapping[str, LazyTensor]) -> "TrainSpec":
        """Holding quantized just what a quantized release stores so."""
        held = stored_alike(self.quantizable(self.meta_model()), tensors)
        return dataclasses.replace(self, quantized=held)

    def under(self, options: TrainOptions, world_size: int | None = None) -> "TrainSpec":
        """With another layout or batch."""
        dims = _arrange(self.structure, self.findings, options, self.seq_len, world_size)
        return dataclasses.replace(self, options=options, dims=dims)

    def with_pairs(self, world_size: int | None = None) -> "TrainSpec":
        wide = dataclasses.replace(self, seq_len=2 * self.seq_len, pairs=True)
        return wide.under(self.options, world_size)

    def standing_in(
        self,
        config: "PreTrainedConfig",
        options: TrainOptions,
        seq_len: int,
        layer: int | None = None,
    ) -> "TrainSpec":
        """Of a smaller model, whose weights train as those like them do here, or in that `layer`.

        What trains in only some layers here trains in the last there, so that both cases occur.
        """
        options = dataclasses.replace(options, freeze=(), unfreeze=())
        small = TrainSpec.of(config, self.findings, options, seq_len)

        def like(names: Iterable[str]) -> set[str]:
            own = {
                name
                for name in names
                if layer is None or self.structure.layer_of(name) in (None, layer)
            }
            own |= {alias for alias, name in self.aliases.items() if name in own}
            keys = set(map(self.structure.key, own))
            return {name for name in small.shapes if small.structure.key(name) in keys}

        last = {small.structure.key(name): name for name in small.shapes}.values()
        trained = like(self.shapes.keys() - self.frozen) - like(self.frozen).difference(last)
        frozen = small.shapes.keys() - trained if self.frozen else ()
        lora = small.lora
        if lora and self.lora:
            kept = like(self.lora.targets).intersection(frozen)
            targets = {name: its for name, its in lora.targets.items() if name in kept}
            lora = dataclasses.replace(lora, targets=targets)
        kept = like(self.quantized).intersection(frozen)
        held = {name: its for name, its in small.quantized.items() if name in kept}
        return dataclasses.replace(small, frozen=frozenset(frozen), lora=lora, quantized=held)

    def with_tokens(self, tokens: Sequence[int]) -> "TrainSpec":
        """With LoRA, also training these tokens' rows."""
        if not (self.lora and tokens):
            return self
        tied = {
            factor_names(f"{path}.weight")[0]: factor_names(name)[0]
            for path, name in self.token_modules.items()
            if name != f"{path}.weight"
        }
        lora = dataclasses.replace(self.lora, tokens=tuple(tokens))
        return dataclasses.replace(self, lora=lora, aliases=self.aliases | tied)

    @property
    def token_modules(self) -> dict[str, str]:
        """The embedding and the head if they are frozen, each with its weight's first name."""
        paths = filter(None, (self.structure.embedding, self.structure.head))
        names = {path: self.aliases.get(f"{path}.weight", f"{path}.weight") for path in paths}
        return {path: name for path, name in names.items() if name in self.frozen}

    @property
    def token_weights(self) -> list[str]:
        return list(dict.fromkeys(self.token_modules.values()))

    @property
    def trained_token_weights(self) -> list[str]:
        return self.token_weights if self.lora and self.lora.tokens else []

    @functools.cached_property
    def quantized_parts(self) -> frozenset[str]:
        """The names of the codes and scales."""
        return frozenset(part for name in self.quantized for part in part_names(name))

    @property
    def row_parts(self) -> int:
        """The rows that the model gets for one of the data's: a pair's sides may need one each."""
        return 2 if self.pairs and self.paths.packing == "off" else 1

    @property
    def sizes(self) -> Sizes:
        return self.structure.sizes

    @property
    def paths(self) -> FastPaths:
        return self.findings.paths

    @property
    def survey(self) -> Survey:
        return self.findings.survey

    @property
    def own_mixing(self) -> set[str]:
        """The modules that mix tokens and know nothing of documents, or of other ranks' tokens."""
        is_apart = self.paths.packing == "apart"
        return {*self.survey.mixers, *(self.survey.attention if is_apart else ())}

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES[self.options.dtype_name]

    @property
    def experts(self) -> tuple[str, ...]:
        """The experts modules that run on our kernels."""
        return self.structure.experts if self.paths.experts else ()

    @functools.cached_property
    def routed_layers(self) -> tuple[int, ...]:
        layers = map(self.structure.layer_of, self.experts)
        return tuple(layer for layer in layers if layer is not None)

    def router(self, experts: str) -> Router | None:
        return self.survey.routers.get(self.structure.key(experts))

    @property
    def router_loss(self) -> float:
        """A sigmoid router is balanced by its bias, so by default it gets no loss."""
        if self.options.router_loss is not None:
            return self.options.router_loss
        if any(not router.is_softmax for router in self.survey.routers.values()):
            return 0.0
        return getattr(text_config(self.config), "router_aux_loss_coef", None) or 0.0

    def meta_model(self, dtype: torch.dtype | None = None) -> Any:
        """The whole model with no storage. Frozen weights need no fp32 master copy."""
        model = build_model(
            self.config, dtype or (self.compute_dtype if self.frozen else torch.float32)
        )
        state = model.state_dict(keep_vars=True)
        masters = () if dtype else self.shapes.keys() - self.frozen
        for name in kept_in_fp32(model).union(masters):
            if state[name].is_floating_point():
                state[name].data = state[name].data.float()
        return model

    @functools.cached_property
    def table(self) -> dict[str, Placement]:
        return {} if self.dims.tp == 1 else self.table_at(self.dims.tp)

    def table_at(self, tp: int) -> dict[str, Placement]:
        table = _table(_Keyed(self.config.to_json_string(), self.config), tp)
        return in_whole_blocks(table, self.shapes, self.quantized, tp)

    @functools.cached_property
    def hidden_state(self) -> Tensor:
        """Like what a layer passes on for one token, on the meta device."""
        outputs = []

        def note(_path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            outputs.append(forward(*args, **kwargs))
            return outputs[-1]

        if self.dims.pp == 1:
            return torch.empty(self.sizes.hidden, dtype=self.compute_dtype, device="meta")
        watch_layers(self.meta_model(self.compute_dtype), note)
        return operands_of(outputs, {})[0][0, 0]


@dataclass(frozen=True)
class _Keyed:
    text: str
    config: "PreTrainedConfig" = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=16)
def _table(keyed: _Keyed, degree: int) -> dict[str, Placement]:
    return sharding_table(build_model(keyed.config), degree)


def _arrange(
    structure: Structure,
    findings: Findings,
    options: TrainOptions,
    seq_len: int,
    world_size: int | None,
) -> ParallelDims:
    sizes = structure.sizes
    if options.pp > 1 and (crossing := findings.survey.crossing):
        raise UsageError(
            f"--pp needs layers that pass on only their hidden states, but in this model "
            f"{crossing}. Use --dp or --tp."
        )
    if options.cp > 1 and not findings.paths.attention:
        raise UsageError(
            "--cp splits rows around Shardwise's attention, and this model runs its "
            "own. Use --tp with --sequence-parallel."
        )
    if options.sequence_parallel and options.tp > 1 and findings.survey.has_custom_function:
        raise UsageError(
            "--sequence-parallel would split the input of this model's own autograd.Function, "
            "which has no sharding rule. Leave it out."
        )
    if not findings.paths.experts:
        sizes = dataclasses.replace(sizes, experts=0)
    return arrange(options, sizes, seq_len, world_size)
