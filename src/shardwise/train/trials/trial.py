"""The trial before a run: which fast paths give transformers' answer for this architecture.

A shrunken copy takes one step through the trainer's own stages, in this process. A path that
fails gives way to the model's own code. If that fails too, the model is refused.
"""

import contextlib
import copy
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from shardwise.data import NO_LOSS
from shardwise.errors import UsageError
from shardwise.model import reference
from shardwise.model.configs import brief, build_model, quietly
from shardwise.model.meta import AssumedValues
from shardwise.model.shrink import HEAD_SIZES, narrowed, shallow
from shardwise.model.structure import Structure, find_layers
from shardwise.model.survey import Survey, take_survey
from shardwise.options import flag
from shardwise.train.options import TrainOptions
from shardwise.train.spec import OWN_CODE, FastPaths, Findings, TrainSpec
from shardwise.train.stages.assembly import allocate, stage_shards
from shardwise.train.stages.micro_batch import MicroBatch
from shardwise.train.stages.stage import Stage
from shardwise.train.start.initial import fill_parameters, load_buffers
from shardwise.train.trials import cache
from shardwise.train.trials.comparison import Step, compare, expected_step, starting_tensors
from shardwise.train.trials.rows import RandomRows
from shardwise.train.trials.shards import in_turn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

MOST_PARAMETERS = 40_000_000
"""Of a model that the trial will run."""
_CPU = torch.device("cpu")
_ROWS, _SEQ_LEN, _LORA_RANK, _SHARDS = 2, 43, 3, 5
_SECOND_SEED = 1000


def tried_spec(
    config: "PreTrainedConfig", options: TrainOptions, seq_len: int, world_size: int | None = None
) -> TrainSpec:
    """Refuses a model or an option for which the trainer does not give transformers' answer."""
    trial = _Trial(config)
    try:
        findings = cache.remembered(config, "paths", trial.find)
        spec = TrainSpec.of(config, findings, options, seq_len, world_size)
        _verify(trial, spec)
    finally:
        trial.close()
    return spec


def tried_with_tokens(spec: TrainSpec, tokens: Sequence[int]) -> TrainSpec:
    """Raises UsageError if this model's embedding or head does not let their rows train."""
    spec = spec.with_tokens(tokens)
    with contextlib.closing(_Trial(spec.config)) as trial:
        _verify(trial, spec)
    return spec


def _verify(trial: "_Trial", spec: TrainSpec) -> None:
    options = spec.options
    asked = {"lora": bool(options.lora), "recompute": options.recompute, "pp": options.pp > 1}
    asked["lora_tokens"] = bool(spec.trained_token_weights)
    if features := [name for name, is_asked in asked.items() if is_asked]:
        verify = functools.partial(trial.verify, spec.findings, features)
        cache.remembered(spec.config, str(features), verify)
    if options.cp > 1:  # Alone, since shards that run in turn cannot be recomputed.
        cache.remembered(spec.config, "cp", functools.partial(trial.verify, spec.findings, ["cp"]))


class _Trial:
    def __init__(self, config: "PreTrainedConfig") -> None:
        self._config = config
        self._folder = tempfile.TemporaryDirectory(prefix="shardwise-")
        self._obstacle = "it cannot be shrunk"
        self._expected: dict[Path, Step] = {}

    def close(self) -> None:
        self._folder.cleanup()

    def find(self) -> Findings:
        if self._small is None:
            return self._untried()
        depth, _, survey = self._small
        fault = functools.cache(functools.partial(self._fault, survey))
        if fault(FastPaths()) is None:
            return Findings(survey, FastPaths(), depth=depth)
        # Experts and head first, beside the model's own attention and with one document a row.
        plain = (
            replace(OWN_CODE, experts=experts, head=head)
            for experts in (True, False)
            for head in _HEADS
        )
        paths = next((each for each in plain if fault(each) is None), None)
        if paths is None:
            raise self._refusal(str(fault(OWN_CODE)))
        causes = {}
        if not paths.experts:
            causes["experts"] = fault(replace(paths, experts=True))
        if paths.head != "fused":
            causes[paths.head] = fault(replace(paths, head="fused"))
        causes["attention"] = fault(replace(paths, attention=True))
        paths = replace(paths, attention=causes["attention"] is None)
        together, apart = replace(paths, packing="together"), replace(paths, packing="apart")
        if paths.attention and fault(together) is None:
            paths = together
        elif fault(apart) is None:
            paths, causes["apart"] = apart, fault(together) if paths.attention else None
        else:
            causes["off"] = fault(apart)
        causes["fusion"] = fault(replace(paths, fusion=True))
        paths = replace(paths, fusion=causes["fusion"] is None)
        notes = tuple(f"{_SLOWER[name]}: {cause}." for name, cause in causes.items() if cause)
        return Findings(survey, paths, notes, depth)

    def _untried(self) -> Findings:
        """With no values, all that can be shown is that the model's own code takes a step."""
        model = build_model(self._config)
        ids = torch.zeros(1, _SEQ_LEN, dtype=torch.int64, device="meta")
        try:
            with quietly(), torch.enable_grad(), AssumedValues():
                model(input_ids=ids, use_cache=False).logits.sum().backward()
        except Exception as error:  # It is the model's own, of any class.
            raise UsageError(
                f"transformers cannot train this {self._config.model_type} on token ids alone, "
                f"with dropout off: {brief(error)}"
            ) from None
        note = f"{_SLOWER['untried']}: {self._obstacle}."
        return Findings(Survey(crossing="that could not be tried"), OWN_CODE, (note,), depth=-1)

    def verify(self, findings: Findings, features: list[str]) -> Findings:
        """Refuses options that change what runs, unless they too give transformers' answer."""
        if self._small is None:
            if "lora" in features:
                raise UsageError(f"--lora could not be tried on this model: {self._obstacle}.")
            return findings
        values = {"lora": _LORA_RANK, "recompute": True, "pp": len(find_layers(self._small[1]))}
        values |= {"lora_tokens": True, "cp": _SHARDS}

        def fault(names: list[str]) -> str | None:
            of = functools.partial(self._fault, findings.survey, findings.paths)
            chosen = {name: values[name] for name in names}
            cause = of(**chosen)
            # Shards sum in another order. A fault shows with any weights, and a draw that
            # magnifies such rounding does not recur.
            return of(**chosen, seed=_SECOND_SEED) if cause and names == ["cp"] else cause

        if cause := fault(features):
            guilty = next(([name] for name in features if fault([name])), features)
            raise UsageError(
                f"With {' and '.join(map(flag, guilty))}, the trainer does not give transformers' "
                f"answer for this {self._config.model_type}: {cause}. Leave it out."
            )
        return findings

    @functools.cached_property
    def _small(self) -> tuple[int, Any, Survey] | None:
        """The first shrunken model that transformers itself can run."""
        whole = build_model(self._config)
        kinds = set(Structure.of(whole).kinds)
        for depth, make in _candidates(whole):
            try:
                config = make()
                meta = build_model(config)
                structure = Structure.of(meta)
                if sum(p.numel() for p in meta.parameters()) > MOST_PARAMETERS:
                    continue
                if set(structure.kinds) != kinds:
                    continue
                model = reference.random_model(config)
                ids, _ = self._rows(structure.sizes.vocabulary, packed=False).documents()[0]
                with quietly(), torch.enable_grad():
                    return depth, model, take_survey(model, structure, ids[None])
            except Exception as error:  # It is the model's own, of any class.
                self._obstacle = f"transformers fails on a shrunken copy of it ({brief(error)})"
        return None

    def _rows(self, vocabulary: int, *, packed: bool) -> RandomRows:
        return RandomRows(_ROWS * (2 - packed), _SEQ_LEN, vocabulary, packed=packed)

    def _fault(self, survey: Survey, paths: FastPaths, **features: Any) -> str | None:
        """Why a step on these paths is not transformers' step, if it is not."""
        assert self._small
        model, packed = self._small[1], paths.packing != "off"
        rows = self._rows(Structure.of(model).sizes.vocabulary, packed=packed)
        options = TrainOptions(batch=len(rows), router_loss=0.0, **features)
        try:
            with quietly(), torch.enable_grad():
                spec = TrainSpec.of(model.config, Findings(survey, paths), options, _SEQ_LEN)
                if features.get("lora_tokens"):
                    spec = spec.with_tokens(sorted(set(rows.documents()[0][0][-3:].tolist())))
                name = f"{options.seed} {bool(spec.lora)} {spec.trained_token_weights}"
                folder = Path(self._folder.name, name)
                if folder not in self._expected:
                    self._expected[folder] = expected_step(spec, rows, folder)
                step = _our_step(spec, folder, rows)
        except Exception as error:  # It may be the model's own, of any class.
            return brief(error)
        verdict = compare([step], self._expected[folder])
        if not (wrong := verdict.wrong):
            return None
        worst = max(wrong, key=lambda each: each.error)
        what = worst.name if worst in verdict.numbers else f"gradient of {worst.name}"
        return f"in a trial, the {what} differed from transformers' by {worst.error:.0e}"

    def _refusal(self, fault: str) -> UsageError:
        assert self._small
        model, kind = self._small[1], self._config.model_type
        ids, _ = self._rows(Structure.of(model).sizes.vocabulary, packed=False).documents()[0]
        if reference.sees_later_tokens(model, ids):
            hint = " Its config.json may need is_decoder set to true."
            return UsageError(
                f"This {kind} is not causal: its logits for a token depend on later ones."
                + hint * (getattr(self._config, "is_decoder", None) is False)
            )
        return UsageError(
            f"The trainer does not give transformers' answer for this {kind}: {fault}."
        )


_HEADS: tuple[Literal["fused", "chunks", "whole"], ...] = ("fused", "chunks", "whole")
_SLOWER = {
    "experts": "The model's own experts run, which is slower and rules out --ep",
    "chunks": "The model's own head runs twice, on chunks of tokens",
    "whole": "The loss takes a micro-batch's logits whole, which needs more memory",
    "attention": "The model's own attention runs, which is slower and holds each document's scores",
    "fusion": "The model's own norms, rotary embeddings and gates run, which is slower",
    "apart": "Attention modules take one document at a time, which is slower",
    "off": "Each row holds one document, as with --no-pack, because packed ones come out wrong",
    "untried": "There was no trial, so the model's own code runs throughout, one document a row",
}


def _candidates(whole: Any) -> Iterator[tuple[int, Callable[[], "PreTrainedConfig"]]]:
    """A model that is small to begin with may run as it is, if narrowing breaks it."""
    configs = []
    for depth, config in enumerate(shallow(whole)):
        configs.append(config)
        for head_size in HEAD_SIZES:
            yield depth, functools.partial(narrowed, config, None, head_size)
    for depth, config in enumerate(configs):
        yield depth, functools.partial(copy.deepcopy, config)


def _our_step(spec: TrainSpec, folder: Path, rows: RandomRows) -> Step:
    """The stages are chained by autograd, so a tied weight's two gradients are added here."""
    batch, tensors = rows.batch(range(len(rows))), starting_tensors(spec, folder)
    micro_batches = [MicroBatch(batch, _CPU, shard=shard) for shard in in_turn(spec.dims.cp)]
    spec, shards, buffers = replace(spec, dims=replace(spec.dims, micro_batch=len(rows))), [], []
    flowing = [torch.zeros(1, dtype=torch.int64) for _ in micro_batches]
    for index in range(spec.dims.pp):
        stage = Stage(spec, 0, _CPU, index)
        allocate(stage)
        shards += (own := stage_shards(stage, 0))
        fill_parameters(own, tensors)
        load_buffers([stage], tensors)
        buffers += [(name, x, x.clone()) for name, x in stage.state_dict().items()]
        stage.begin_step(micro_batches, 1 / int((batch.labels[:, 1:] != NO_LOSS).sum()))
        flowing = list(map(stage, flowing))
    loss = torch.stack(flowing).sum()
    loss.backward()
    for name in (name for name, now, before in buffers if not torch.equal(now, before)):
        raise UsageError(f"its forward pass changes {name}, in a way that depends on the layout")
    gradients: dict[str, Any] = {}
    for shard in shards:
        for name, (part, grad) in Step.of({}, [shard]).gradients.items():
            gradients[name] = part, grad + gradients.get(name, (None, 0))[1]
    norm = math.hypot(*(float(np.linalg.norm(grad)) for _, grad in gradients.values()))
    return Step({"loss": loss.item(), "gradient norm": norm}, gradients)
