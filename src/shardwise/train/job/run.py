"""A run with everything looked up and checked: all that its ranks are given."""

import functools
import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from shardwise.checkpoint import Adapter
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.data import Dataset
from shardwise.model.experts import factor_names
from shardwise.train.job.folder import RunFolder
from shardwise.train.job.inputs.source import Source
from shardwise.train.options import TrainOptions
from shardwise.train.quantized import parts
from shardwise.train.spec import TrainSpec
from shardwise.train.start.initial import initial_tensors


@dataclass(frozen=True)
class Run:
    spec: TrainSpec
    source: Source
    reference: Source | None
    """The model whose log-probabilities the objective gets. It may be `source` itself."""
    dataset: Dataset
    validation: dict[str, Dataset]
    folder: RunFolder
    device_type: str
    date: str
    """What chat templates take for today, through every resume."""
    steps: int
    token_names: tuple[str, ...]
    """Of the tokens that train beside LoRA."""
    objective_code: str | None
    """A fingerprint of an objective of the user's own."""

    @property
    def options(self) -> TrainOptions:
        return self.spec.options

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """One for the whole run, as it keeps the frozen weights' checksums between saves."""
        lora, weights = self.spec.lora, self.source.weights
        if lora is None:
            return None
        factors = {
            name: factor_names(name) for name in (*lora.targets, *self.spec.trained_token_weights)
        }
        transposed = tuple(name for name, its in lora.targets.items() if its.is_transposed)
        encoded = {} if _has_stored_codes(self.spec, self.source) else self.spec.quantized
        return Adapter(
            None if weights is None else str(weights), lora.scale, factors, transposed, encoded
        )

    @functools.cached_property
    def _initial(self) -> tuple[dict[str, LazyTensor], set[str]]:
        return starting_tensors(self.spec, self.source)

    @property
    def initial(self) -> dict[str, LazyTensor]:
        """For the ranks alone to ask: it holds open files, so it cannot be sent to them."""
        return self._initial[0]

    @property
    def changed(self) -> set[str]:
        """Those of the `initial` tensors that an adapter or added tokens give."""
        return self._initial[1]

    def settings(self) -> dict[str, Any]:
        """What the trajectory depends on, by option name. A resume must find the same."""
        spec = self.spec
        # Whichever patterns chose them. LoRA's are those of its targets and of what trains whole.
        chosen = (
            [*sorted(spec.shapes.keys() - spec.frozen), *spec.lora.targets] if spec.lora else []
        )
        is_narrowed = self.options.freeze or self.options.unfreeze
        return {
            "model": self.source.fingerprint,
            "seq_len": spec.seq_len // (1 + spec.pairs),
            "data": self.dataset.fingerprint,
            **self.options.result_settings(),
            **({"lora_tokens": list(spec.lora.tokens)} if spec.lora else {}),
            "own_objective": self.objective_code,
            "reference": self.reference and self.reference.fingerprint,
            "freeze": _hash(chosen or sorted(spec.frozen)) if is_narrowed else None,
        }

    def validation_key(self) -> str:
        """Validation losses can be compared only if this is the same."""
        settings = self.settings()
        of_loss = [settings[key] for key in ("objective", "dpo_beta", "own_objective", "reference")]
        return _hash([*of_loss, *sorted(each.fingerprint for each in self.validation.values())])


def starting_tensors(spec: TrainSpec, source: Source) -> tuple[dict[str, LazyTensor], set[str]]:
    """With the names of those that the source's changes give."""
    tensors = initial_tensors(spec, source.weights)
    changed = source.changes.tensors(spec, tensors)
    tensors |= changed
    held = parts(spec.quantized, tensors, are_stored=_has_stored_codes(spec, source))
    return tensors | held, set(changed)


def as_stored(spec: TrainSpec, source: Source) -> TrainSpec:
    """With what a quantized release holds in place of what its configuration says."""
    if not (spec.options.held_encoding and _has_stored_codes(spec, source)):
        return spec
    return spec.as_stored_in(starting_tensors(replace(spec, quantized={}), source)[0])


def _has_stored_codes(spec: TrainSpec, source: Source) -> bool:
    return bool(spec.options.stored_quantization and source.weights)


def _hash(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
