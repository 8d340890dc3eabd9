"""What a run changes in its stored model before step 1: an adapter, and added tokens."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from shardwise.checkpoint.engine.computed import Patched
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.console import warn
from shardwise.errors import UsageError
from shardwise.model.configs import build_model, setting, text_config
from shardwise.model.structure import Structure, within
from shardwise.train.spec import TrainSpec
from shardwise.train.start.adapter import PeftAdapter

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Changes:
    adapter: PeftAdapter | None = None
    new_tokens: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Each added token's id, with the ids that spelled it before."""

    @property
    def tokens(self) -> list[int]:
        """Those whose rows are not the stored model's."""
        return sorted({*self.new_tokens, *(self.adapter.tokens if self.adapter else ())})

    def settings(self, config: "PreTrainedConfig") -> dict[str, int]:
        """The keys of the stored model's configuration that get another value."""
        adapter, changed = self.adapter, dict[str, int]()
        stored = setting(config, ["vocab_size"])
        needed = max(
            [(adapter and adapter.vocabulary) or stored, *(x + 1 for x in self.new_tokens)]
        )
        if needed != stored:
            changed["vocab_size"] = needed
        if adapter and adapter.untied:
            changed["tie_word_embeddings"] = False
        return changed

    def config(self, stored: "PreTrainedConfig") -> "PreTrainedConfig":
        config = copy.deepcopy(stored)
        for key, value in self.settings(stored).items():
            setattr(text_config(config), key, value)
            if key in vars(config):
                setattr(config, key, value)
        return config

    def check_resizable(self, stored: "PreTrainedConfig") -> None:
        """Only an embedding and a head with one row a token can change their size."""
        if "vocab_size" not in self.settings(stored):
            return
        model = build_model(stored)
        structure, before = Structure.of(model), model.state_dict()
        after, own = build_model(self.config(stored)).state_dict(), _token_modules(structure)
        others = [x for x in after if after[x].shape != before[x].shape and not within(x, own)]
        sizes = (key for key, value in text_config(stored).to_dict().items() if value)
        others += [key for key in sizes if "vocab_size" in key and key != "vocab_size"]
        if len(model.get_input_embeddings().weight) != structure.sizes.vocabulary:
            others.append(f"{structure.embedding}, which has rows of other uses")
        if others:
            raise UsageError(
                f"This model's vocabulary cannot be resized, because of its {others[0]}. "
                "In place of new tokens, use some that its tokenizer reserves."
            )

    def tensors(self, spec: TrainSpec, base: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Those that differ from the stored model's, and an adapter's factors."""
        changed = self.adapter.tensors(spec, base) if self.adapter else {}
        for name in _by_token(spec) if self.new_tokens else ():
            before, ids = changed.get(name, base.get(name)), list(self.new_tokens)
            assert before
            # The mean of its pieces is a row of the usual size, and no two tokens start alike.
            means = [before.rows(pieces).mean(0) for pieces in self.new_tokens.values()]
            changed[name] = Patched(before, spec.shapes[name][0], ids, torch.stack(means))
        for name, shape in spec.shapes.items():
            if (found := (changed.get(name) or base[name]).shape) != tuple(shape):
                raise UsageError(
                    f"With the adapter or the added tokens, the model needs {name} with shape "
                    f"{list(shape)}, but there is one of {list(found)}."
                )
        return changed


def add_tokens(
    tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str], vocabulary: int
) -> dict[int, list[int]]:
    """Adds those that the tokenizer lacks, and returns `Changes.new_tokens`."""
    from tokenizers import AddedToken

    known, spelled = tokenizer.get_vocab(), copy.deepcopy(tokenizer)
    # Adding one that it has would cut every word that holds it.
    for text in (x for x in texts if x in known and x not in tokenizer.get_added_vocab()):
        warn(f"{text!r} is in the tokenizer's vocabulary already, so it is not added.")
    lacking = dict.fromkeys(text for text in texts if text not in known)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in lacking])
    new = {id_: x for x, id_ in tokenizer.get_vocab().items() if x not in known}
    for id_, text in new.items():
        if "\ufffd" in (decoded := tokenizer.decode([id_])) and "\ufffd" not in text:
            raise UsageError(
                f"--add-tokens {text!r} would be decoded as {decoded!r}: this tokenizer reads its "
                "accented letters as bytes. Spell it without them."
            )
    # Some tokenizers have a token or two past the model's rows already.
    for id_ in range(vocabulary, max(new, default=0)):
        new.setdefault(id_, "")
    pieces = {id_: spelled.encode(text, add_special_tokens=False) for id_, text in new.items()}
    return {id_: [x for x in its if x < vocabulary] or [0] for id_, its in sorted(pieces.items())}


def _token_modules(structure: Structure) -> list[str]:
    return list(filter(None, (structure.embedding, structure.head)))


def _by_token(spec: TrainSpec) -> list[str]:
    """The weights and biases of the embedding and the head."""
    modules = _token_modules(spec.structure)
    shapes = {name: shape for name, shape in spec.shapes.items() if within(name, modules)}
    return [name for name, shape in shapes.items() if shape and shape[0] >= spec.sizes.vocabulary]
