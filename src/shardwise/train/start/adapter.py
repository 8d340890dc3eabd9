"""Reading a PEFT adapter, to go on from it. All of it is honoured, or it is refused."""

import collections
import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.engine.computed import Patched, Permuted, Viewed
from shardwise.checkpoint.engine.files import Extent, crc32
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.hf.folder import read_file
from shardwise.checkpoint.settings import Settings, read_json
from shardwise.errors import UsageError
from shardwise.model.patterns import matches
from shardwise.model.structure import Structure, aliases, within
from shardwise.train.spec import TrainSpec

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PEFT_PREFIX = "base_model.model."

# Any other key must be unset, so that an option which PEFT adds later is refused too.
_UNDERSTOOD = (
    *("base_model_name_or_path", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "lora_dropout"),
    # The tensors show what these chose.
    *("target_modules", "target_parameters", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern"),
    # These have no effect on a trained adapter, or none without a key that is refused.
    *("inference_mode", "auto_mapping", "peft_version", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
)
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "revision": ("main",),
    # The others change the base model's weights as the adapter is loaded.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_([AB])\.weight")
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# The text model's and the head's paths in a class of their own, and in transformers' wrappers.
_TEXT_MODEL = re.compile(r"(model\.language_model|language_model\.model|model)(?=\.)")
_HEAD = re.compile(r"(language_model\.)?lm_head(?=\.)")
_ONE_EXPERT = re.compile(r"experts\.\d+\.")
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer)(?=\.)")


def read_settings(folder: Path) -> Settings:
    file = Extent.of(folder / ADAPTER_CONFIG)
    settings = Settings(read_json(file), file.label)
    settings.text("peft_type")
    for key, value in sorted(settings.values.items(), key=lambda item: item[0] not in _CHOICES):
        if value and key not in _UNDERSTOOD and value not in _CHOICES.get(key, ()):
            raise UsageError(
                f"{settings.label} has {key}={value!r}, which Shardwise cannot train. Merge the "
                "adapter into its base with PEFT, and start from that model."
            )
    return settings


@dataclass
class PeftAdapter:
    """Tensors are named as the model has them, and the values are their keys in the file."""

    folder: Path
    settings: Settings
    factors: dict[str, dict[str, str]] = field(default_factory=dict)
    """Of each target, "A" and "B"."""
    replaced: dict[str, str] = field(default_factory=dict)
    """Whole tensors that it has in place of the base model's."""
    token_rows: dict[str, tuple[list[int], str]] = field(default_factory=dict)
    trained_modules: list[str] = field(default_factory=list)
    """PEFT's `modules_to_save`."""
    untied: dict[str, str] = field(default_factory=dict)
    """Weights that the base ties to another, and that the adapter tells apart."""
    vocabulary: int = 0
    """The size to which it has resized the base's, or else 0."""

    @staticmethod
    def of(folder: Path, settings: Settings, model: Any) -> "PeftAdapter":
        """`model` is the base, on the meta device."""
        adapter, state = PeftAdapter(folder, settings), model.state_dict()
        structure, stored = Structure.of(model), adapter.stored()
        layered = collections.defaultdict[str, dict[int, dict[str, str]]](dict)
        for key in stored:
            name = _in_model(key.removeprefix(PEFT_PREFIX), model, structure)
            if factor := _FACTOR.fullmatch(name):
                layered[factor[1]].setdefault(factor[2].count("."), {})[factor[3]] = key
            elif (weight := f"{name.removesuffix(TOKEN_ROWS)}.weight") in state:
                adapter.token_rows[weight] = adapter._token_ids(weight, stored[key]), key
            elif (name := _WRAPPERS.sub("", name)) in state and not within(name, structure.towers):
                adapter.replaced[name] = key
            else:
                raise adapter._unfit(f"{key}, for which Shardwise has no place in that model")
        for module, by_depth in layered.items():
            adapter._add_factors(module, by_depth, state)
        saved = settings.get("modules_to_save", [])
        paths = (path for path, _ in model.named_modules() if path.endswith(tuple(saved)))
        adapter.trained_modules = [
            path for path in paths if any(within(name, [path]) for name in adapter.replaced)
        ]
        adapter._resolve_ties(aliases(model), stored)
        embedding = adapter.replaced.get(f"{structure.embedding}.weight")
        before = len(state[f"{structure.embedding}.weight"])
        rows = stored[embedding].shape[0] if embedding else before
        rows = max([rows, *(id_ + 1 for id_ in adapter.tokens)])
        adapter.vocabulary = rows if rows != before else 0
        return adapter

    @property
    def rank(self) -> int:
        return self.settings.size("r", 8)

    @property
    def alpha(self) -> float:
        """That which gives the adapter's scale as alpha / rank."""
        scales = {self._scale(name) for name in self.factors}
        if not scales:
            raise self._unfit("no LoRA factors")
        if not math.isclose(min(scales), max(scales)):
            raise UsageError(
                f"rank_pattern and alpha_pattern in {self.settings.label} give its modules "
                f"different scales, from {min(scales):g} to {max(scales):g}. Shardwise trains one."
            )
        return max(scales) * self.rank

    @property
    def tokens(self) -> list[int]:
        return sorted({id_ for ids, _ in self.token_rows.values() for id_ in ids})

    def stored(self) -> dict[str, LazyTensor]:
        for path in filter(Path.exists, map(self.folder.joinpath, ADAPTER_WEIGHTS)):
            return read_file(path)
        raise UsageError(f"{self.folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}.")

    def fingerprint(self) -> str:
        sums = sorted((key, crc32(tensor.stream())) for key, tensor in self.stored().items())
        return hashlib.sha256(repr([sums, self.tokens]).encode()).hexdigest()

    def applied_to(self, spec: TrainSpec) -> TrainSpec:
        """With the adapter's own targets, which must be among the spec's."""
        assert spec.lora
        for name in sorted(self.factors.keys() - spec.lora.targets.keys()):
            options = spec.options
            is_narrowed = options.lora_targets or options.freeze
            narrowed = ", or that --lora-targets, --freeze or --unfreeze leaves out"
            raise self._unfit(
                f"LoRA on {name}, a weight that Shardwise cannot adapt"
                + narrowed * bool(is_narrowed or len(options.unfreeze) > len(self.trained_modules))
            )
        targets = {name: its for name, its in spec.lora.targets.items() if name in self.factors}
        wanted, own = ({p.name for p in each.values()} for each in (spec.lora.targets, targets))
        if spec.options.lora_targets and wanted != own:
            raise self._unfit(f"no LoRA on {min(wanted - own)}, which --lora-targets asks for")
        ranks = {name: self._of("rank_pattern", name, self.rank) for name in targets}
        others = {name: rank for name, rank in ranks.items() if rank != self.rank}
        return replace(spec, lora=replace(spec.lora, targets=targets, ranks=others))

    def tensors(self, spec: TrainSpec, base: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Its factors, and all that it changes of the base's tensors."""
        assert spec.lora
        stored, tensors = self.stored(), {name: base[first] for name, first in self.untied.items()}
        tensors |= {name: stored[key] for name, key in self.replaced.items()}
        for name, (ids, key) in self.token_rows.items():
            values, whole = (
                stored[key].load(stored[key].box, torch.float32),
                {**base, **tensors}[name],
            )
            if missing := {*range(whole.shape[0], self.vocabulary)} - {*ids}:
                raise self._unfit(f"no row of {name} for token {min(missing)}, nor has its base")
            tensors[name] = Patched(whole, max(whole.shape[0], self.vocabulary), ids, values)
        for name, keys in self.factors.items():
            (a, a_shape), (b, b_shape) = spec.lora.factor_shapes(name, spec.shapes[name]).items()
            *experts, outputs, rank = b_shape
            count = math.prod(experts)
            for letter, shape in {
                "A": (count * rank, a_shape[-1]),
                "B": (outputs, rank * count),
            }.items():
                if letter not in keys or stored[keys[letter]].shape != shape:
                    raise self._unfit(f"no lora_{letter} of shape {list(shape)} for {name}")
            # PEFT stacks the experts' A in blocks, but interleaves their B.
            tensors[a], tensors[b] = Viewed.of(stored[keys["A"]], a_shape), stored[keys["B"]]
            if experts:
                tensors[b] = Permuted(Viewed(tensors[b], (outputs, rank, count)), (2, 0, 1))
        return tensors

    def _add_factors(
        self, module: str, by_depth: dict[int, dict[str, str]], state: Mapping[str, Any]
    ) -> None:
        """PEFT wraps a module once for each of its targets, the last one outermost."""
        weights = [n for n, x in state.items() if n.rpartition(".")[0] == module and x.ndim > 1]
        if len(weights) > len(by_depth):
            named = self.settings.get("target_parameters", [])
            weights = [name for name in weights if any(matches(name, each) for each in named)]
        if not weights and _ONE_EXPERT.search(module):
            raise UsageError(
                f"The adapter in {self.folder} has LoRA on {module}, one expert, as transformers 4 "
                "held them. Load it with PEFT and save it again, which stacks the experts."
            )
        if sorted(by_depth) != list(range(len(weights))):
            raise self._unfit(f"LoRA on {module}, which has no such weight in that model")
        self.factors |= {name: by_depth[depth] for depth, name in enumerate(reversed(weights))}

    def _token_ids(self, weight: str, rows: LazyTensor) -> list[int]:
        ids = self.settings.get("trainable_token_indices", [])
        if isinstance(ids, dict):
            module = weight.removesuffix(".weight")
            ids = next(
                (its for name, its in ids.items() if module.endswith(name)),
                next(iter(ids.values()), []),
            )
        if len(ids) != rows.shape[0] or not all(type(id_) is int and id_ >= 0 for id_ in ids):
            raise self._unfit(f"rows of {weight} that trainable_token_indices does not list")
        return ids

    def _resolve_ties(self, tied: Mapping[str, str], stored: Mapping[str, LazyTensor]) -> None:
        """PEFT trains a copy of each module to save, so a tied pair may have drifted apart."""
        # It ties the copies only if one has one of these names.
        names = {name.rpartition(".")[2] for name in self.settings.get("modules_to_save", [])}
        ties = self.settings.flag("ensure_weight_tying") and names & {"embed_tokens", "lm_head"}
        for alias, first in tied.items():
            keys = [self.replaced.get(name) for name in (first, alias)]
            sums = {key and crc32(stored[key].stream()) for key in keys}
            is_saved = within(alias, self.trained_modules) or within(first, self.trained_modules)
            own, other = (self.token_rows.get(name, ([],))[0] for name in (alias, first))
            if (is_saved and len(sums) > 1 and not ties) or (own and own != other):
                self.untied[alias] = first
                continue
            for table in (self.replaced, self.token_rows):
                if alias in table:
                    table.setdefault(first, table.pop(alias))  # type: ignore[arg-type]

    def _scale(self, name: str) -> float:
        rank = self._of("rank_pattern", name, self.rank)
        alpha = self._of("alpha_pattern", name, self.settings.number("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.flag("use_rslora") else rank)

    def _of(self, patterns: str, name: str, default: Any) -> Any:
        table, key = self.settings.section(patterns), min(self.factors[name].values())
        # As the adapter spells it, which may be for another class.
        path = _FACTOR.sub(r"\1", key.removeprefix(PEFT_PREFIX))
        path += "" if name.endswith(".weight") else "." + name.rpartition(".")[2]
        read = table.size if patterns == "rank_pattern" else table.number
        found = (each for each in table.values if re.match(rf"(.*\.)?({each})$", path))
        try:
            return next(map(read, found), default)
        except re.error as error:
            raise UsageError(f"{self.settings.label} has a bad {patterns}: {error}.") from None

    def _unfit(self, what: str) -> UsageError:
        return UsageError(
            f"The adapter in {self.folder} has {what}. If it was made for this base model, merge "
            "it in with PEFT and start from the result."
        )


def _in_model(name: str, model: Any, structure: Structure) -> str:
    """A wrapper's adapter may have been made on its text model, or under an earlier naming."""
    if not structure.towers or within(name, structure.towers):
        return name
    if _HEAD.match(name) and structure.head:
        return _HEAD.sub(structure.head, name, count=1)
    found = _TEXT_MODEL.match(name)
    text, rest = structure.embedding.rpartition(".")[0], name[found.end() :] if found else ""
    is_of_text = found and hasattr(model.get_submodule(text), rest.split(".")[1])
    return text + rest if is_of_text else name
