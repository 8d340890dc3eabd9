"""Copies of a configuration with fewer layers, or narrow enough to run in a moment.

A shrunken model proves something only if its windows, budgets and soft caps still bite.
"""

import contextlib
import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwise.model import facts
from shardwise.model.configs import build_model, quietly, setting, text_config
from shardwise.model.structure import find_layers, layer_kinds

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Values = dict[str, Any]
HEAD_SIZES = (8, 16)
"""To try in turn: some models need a multiple of 16."""
_SOFT_CAP = 1.5
# Among so few dimensions a vector is often near zero, where a norm magnifies rounding.
_NORM_EPSILON = 1e-2
_POSITIONS = 128


@dataclass(frozen=True)
class Degrees:
    """Of a layout to be rehearsed. Sizes keep what they leave over when they are split."""

    tp: int
    etp: int


def shallow(model: Any) -> Iterator["PreTrainedConfig"]:
    """Ever deeper configurations that have each kind of the model's layers after the first."""
    kinds = layer_kinds(model, find_layers(model), with_sizes=True)
    firsts = (0, *(kinds.index(kind, 1) for kind in dict.fromkeys(kinds[1:])))
    leading, everything = tuple(range(max(firsts) + 1)), tuple(range(len(kinds)))
    for kept in dict.fromkeys([firsts, leading, (), everything]):
        with contextlib.suppress(Exception):  # transformers' validators raise classes of their own.
            config = with_layers(model.config, len(kinds), kept)
            short = build_model(config)
            found = layer_kinds(short, find_layers(short), with_sizes=True)
            is_shorter = len(found) < len(kinds) or kept == everything
            if not (is_shorter and found[0] == kinds[0] and set(found[1:]) == set(kinds[1:])):
                continue
            yield config


def with_layers(config: "PreTrainedConfig", count: int, kept: Sequence[int]) -> "PreTrainedConfig":
    """With layers like the `kept` ones of its `count`. If none is named, two in every stack."""

    def edit(values: Values) -> None:
        for key, value in list(values.items()):
            if facts.LAYER_COUNT.fullmatch(key) and _is_size(value):
                values[key] = len(kept) if kept and value == count else min(value, 2)
            elif isinstance(value, dict) and key in text_config(config).sub_configs:
                _shorten(value)
            elif kept:
                values[key] = _of_layers(key, value, count, kept)

    return config if list(kept) == list(range(count)) else _edited(config, edit, _shorten)


def _of_layers(key: str, value: Any, count: int, kept: Sequence[int]) -> Any:
    if value is None:
        return None
    if key in facts.LAYER_INDICES:
        return [at for at, index in enumerate(kept) if index in value]
    if key in facts.LAYER_NUMBERS:
        return [at + 1 for at, index in enumerate(kept) if index + 1 in value]
    if key in facts.LAYER_SOURCES:
        return [kept.index(value[index]) for index in kept]
    if key in facts.FIRST_LAYERS:
        return sum(index < value for index in kept)
    if key in facts.LAST_LAYERS:
        return sum(index >= count - value for index in kept)
    if key == "per_layer_config":
        by_index = {int(index): its for index, its in value.items()}
        return {at: by_index[index] for at, index in enumerate(kept) if index in by_index}
    is_per_layer = isinstance(value, list) and len(value) == count and key not in facts.BOUNDS
    return [value[index] for index in kept] if is_per_layer else value


def _shorten(values: Values) -> None:
    for key, count in list(values.items()):
        if facts.LAYER_COUNT.fullmatch(key) and _is_size(count) and count > 2:
            of_layers = (name for name in values if "layer" in name)
            values |= {name: _of_layers(name, values[name], count, (0, 1)) for name in of_layers}
            values[key] = 2


def narrowed(
    config: "PreTrainedConfig", degrees: Degrees | None = None, head_size: int = HEAD_SIZES[0]
) -> "PreTrainedConfig":
    """With `degrees`, the counts of attention heads and of experts stay as they are."""
    narrower = _Narrower(config, degrees, head_size)
    for_towers = _Narrower(config, degrees, head_size, is_text=False)
    small = _edited(config, narrower.narrow, for_towers.narrow)
    for key, value in small.to_dict().items() if small is not text_config(small) else ():
        if re.fullmatch(r".*token_(id|index)", key) and _is_size(value):
            setattr(small, key, narrower.token(value))
    return small


class _Narrower:
    def __init__(
        self,
        config: "PreTrainedConfig",
        degrees: Degrees | None,
        head_size: int,
        *,
        is_text: bool = True,
    ) -> None:
        self._degrees, self._is_text, self._head_size = degrees, is_text, head_size
        self._heads, self._hidden = setting(config, facts.HEADS), setting(config, facts.HIDDEN_SIZE)
        self._new_hidden = 4 * head_size
        if degrees and self._heads:
            stated = setting(config, ["qk_head_dim", "head_dim"])
            is_derived = stated in (0, self._hidden // self._heads)
            per_head = head_size if is_derived else math.ceil(self._new_hidden / self._heads)
            self._new_hidden = self._heads * per_head
        self._vocabulary = setting(config, ["vocab_size"])
        self._new_vocabulary = smaller(self._vocabulary, 100, degrees.tp if degrees else 1)

    def narrow(self, values: Values) -> None:
        before = dict(values)
        for key, value in before.items():
            values[key] = self._narrowed(key, value, before)
        for heads, width, expand in facts.STATE_SPACE_HEADS:
            if all(_is_size(before.get(key)) for key in (heads, width, expand)):
                inner = values.get("mamba_d_ssm") or values[expand] * self._new_hidden
                values |= {heads: 4, width: inner // 4}
        if not self._degrees:
            self._fewer_experts(values)

    def token(self, token: int) -> int:
        """A special token becomes the last one, which rows of random tokens leave out."""
        return token if token < 3 else self._new_vocabulary - 1

    def _narrowed(self, key: str, value: Any, siblings: Values) -> Any:
        if key == "rope_parameters" and value:
            return _rope(value, self._head_size)
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            self.narrow(value := dict(value))
            return value
        if isinstance(value, list | tuple):
            return [self._narrowed(key, item, siblings) for item in value]
        if key == "partial_rotary_factor" and value:
            return value if value == 1 else 0.5
        if facts.NORM_EPSILON.fullmatch(str(key)) and value:
            return max(value, _NORM_EPSILON)
        if facts.SOFT_CAP.fullmatch(str(key)) and value:
            return _SOFT_CAP
        return self._size(key, value, siblings) if _is_size(value) else value

    def _size(self, key: str, value: int, siblings: Values) -> int:
        if key.endswith(("token_id", "token_ids")):
            return self.token(value)
        if key in facts.POSITIONS:
            return max(value, _POSITIONS)
        if "vocab_size" in key and value == self._vocabulary:
            return self._new_vocabulary
        if key == "unpadded_vocab_size":
            return self._new_vocabulary - 1
        for pattern, most in facts.SMALL_SIZES:
            if re.fullmatch(pattern, key):
                return value if most is None else min(value, most)
        if facts.HEAD_SIZE.fullmatch(key):
            # Latent attention may give the sum of its two parts under the plain name.
            is_latent = key == "head_dim" and value > siblings.get("qk_nope_head_dim", value)
            return self._head_size * (2 if is_latent or key in facts.DOUBLE_HEAD_SIZE else 1)
        if key in facts.DOUBLE_WIDTH and value != self._hidden:
            return 2 * self._new_hidden
        if facts.HEAD_COUNT.fullmatch(key):
            return self._head_count(key, value, siblings)
        is_as_hidden = value in (self._hidden, siblings.get("hidden_size"))
        if key in facts.HIDDEN_SIZE or (facts.WIDTH.fullmatch(key) and is_as_hidden):
            return self._new_hidden
        if facts.WIDTH.fullmatch(key):
            degrees = self._degrees or Degrees(1, 1)
            return smaller(value, 24, math.lcm(degrees.tp, degrees.etp))
        return value

    def _head_count(self, key: str, value: int, siblings: Values) -> int:
        if key.startswith("index") or (self._degrees and self._is_text):
            # With few heads an indexer's scores would tie at zero, and its choice be arbitrary.
            return value
        if not facts.KV_HEAD_COUNT.fullmatch(key):
            return 4
        queries = key.replace("key_value", "attention").replace("key", "value")
        return 4 if value == siblings.get(queries, self._heads) else min(value, 2)

    @staticmethod
    def _fewer_experts(values: Values) -> None:
        limits = dict.fromkeys(facts.TOP_K, 2) | dict.fromkeys(facts.EXPERTS, 6)
        limits |= facts.FEWER_EXPERTS
        if values.keys() & facts.SQUARE_OF_EXPERTS:
            limits["num_experts"] = 16
        values |= {k: min(values[k], most) for k, most in limits.items() if _is_size(values.get(k))}


def _rope(parameters: Values, head_size: int) -> Values:
    if "rope_type" not in parameters:
        return {kind: its and _rope(its, head_size) for kind, its in parameters.items()}
    parameters = dict(parameters)
    if parameters.get("partial_rotary_factor", 1) != 1:
        parameters["partial_rotary_factor"] = 0.5
    count = int(head_size * parameters.get("partial_rotary_factor", 1)) // 2
    for key, value in parameters.items():
        if key.endswith("_factor") and isinstance(value, list):
            parameters[key] = (value * count)[:count]
        elif key == "mrope_section":
            parameters[key] = [
                count - count // 4 * (len(value) - 1),
                *[count // 4] * (len(value) - 1),
            ]
        elif key == "original_max_position_embeddings":
            # Past it, longrope depends on the longest document in sight.
            parameters[key] = max(value, _POSITIONS) if parameters["rope_type"] == "longrope" else 8
    return parameters


def _edited(
    config: "PreTrainedConfig", text: Callable[[Values], None], tower: Callable[[Values], None]
) -> "PreTrainedConfig":
    values, inner = copy.deepcopy(config.to_dict()), text_config(config)
    if inner is config:
        text(values)
    for key in config.sub_configs if inner is not config else ():
        if values.get(key):
            (text if getattr(config, key) is inner else tower)(values[key])
    with quietly():
        return type(config).from_dict(values)


def smaller(size: int, about: int, parts: int) -> int:
    """A size near `about` that leaves the same remainder when it is cut into `parts`."""
    return min(size, math.ceil(about / parts) * parts + size % parts)


def _is_size(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
