"""What a `config.json` says of how its model is quantized, and which methods can be read."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardwise.checkpoint.settings import Settings
from shardwise.errors import UsageError
from shardwise.model.configs import QUANTIZATION, quantization_of
from shardwise.ops.quantized import ENCODINGS, Encoding
from shardwise.ops.quantized.encodings import LEAST_BLOCK


@dataclass(frozen=True)
class Quantization:
    """Enough to plan with before the weights are fetched. They have the last word."""

    encoding: Encoding
    scale_blocks: frozenset[tuple[int, ...]] = frozenset()
    """The rows and columns that share a scale, where the shapes alone would not tell."""
    linear: bool = True
    experts: bool = True
    only: tuple[str, ...] = ()
    """Patterns of modules. None of them means all."""
    skipped: tuple[str, ...] = ()

    def covers(self, module: str, is_experts: bool) -> bool:
        is_named = not self.only or _matches(module, self.only)
        is_kind = self.experts if is_experts else self.linear
        return is_kind and is_named and not _matches(module, self.skipped)


def declared(config: Mapping[str, Any], label: str) -> Quantization | None:
    """Refuses a method that cannot be read."""
    if not (values := quantization_of(config)):
        return None
    given = Settings({QUANTIZATION: values}, label).section(QUANTIZATION)
    is_older = given.get("load_in_4bit") or given.get("load_in_8bit")
    method = given.text("quant_method", "bitsandbytes" if is_older else "a method with no name")
    try:
        if method.lower() not in _METHODS:
            raise _Unreadable("")
        return _METHODS[method.lower()](given)
    except _Unreadable as detail:
        raise UsageError(
            f"{label} is quantized with {method}{detail}, which Shardwise cannot decode. It reads "
            "MXFP4, FP8, compressed-tensors' symmetric int4 and bitsandbytes' NF4. Take the "
            "model's 16-bit release: --quantize trains on it in as little memory."
        ) from None


class _Unreadable(Exception):
    """Says what about the method is."""


def _mxfp4(given: Settings) -> Quantization:
    skipped = _texts(given, "modules_to_not_convert")
    return Quantization(ENCODINGS["mxfp4"], linear=False, skipped=skipped)


def _fp8(given: Settings) -> Quantization:
    _require(given, fmt=(None, "e4m3"), expert_dtype=(None, "fp8"))
    # transformers takes an absent key for 128 by 128, and a null for one scale in all.
    blocks = (
        _blocks(given, "weight_block_size") if "weight_block_size" in given.values else {(128, 128)}
    )
    skipped = (*_texts(given, "modules_to_not_convert"), *_texts(given, "ignored_layers"))
    return Quantization(ENCODINGS["fp8"], frozenset(blocks), skipped=skipped)


def _bitsandbytes(given: Settings) -> Quantization:
    _require(given, load_in_8bit=(None, False), bnb_4bit_quant_type=("nf4",))
    skipped = _texts(given, "llm_int8_skip_modules")
    return Quantization(ENCODINGS["nf4"], experts=False, skipped=skipped)


def _compressed_tensors(given: Settings) -> Quantization:
    _require(given, format=("pack-quantized", "float-quantized"))
    _require(given.section("sparsity_config"), format=(None, "dense"))
    if given.section("transform_config").get("config_groups"):
        raise _Unreadable(" and rotated by a transform_config")
    is_packed, groups = given.get("format") == "pack-quantized", given.section("config_groups")
    encoding, blocks, targets = ENCODINGS["int4" if is_packed else "fp8"], set(), list[str]()
    for group in map(groups.section, groups.values):
        weights = group.section("weights")
        _require(weights, num_bits=(encoding.bits,), type=("int" if is_packed else "float",))
        _require(weights, symmetric=(None, True), actorder=(None, False, "weight", "static"))
        _require(weights, strategy=(None, "tensor", "channel", "group", "block"))
        blocks |= _blocks(weights, "block_structure")
        targets += _texts(group, "targets")
        if weights.get("group_size", -1) != -1:
            blocks.add((1, size := weights.size("group_size")))
            encoding = replace(encoding, block=max(size & -size, LEAST_BLOCK))
    only = () if "Linear" in targets else tuple(targets)
    return Quantization(encoding, frozenset(blocks), only=only, skipped=_texts(given, "ignore"))


_METHODS = {
    "mxfp4": _mxfp4,
    "fp8": _fp8,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
}


def _require(given: Settings, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if str(given.get(key)).strip().lower() not in (str(x).lower() for x in values):
            raise _Unreadable(f" and {given.quote(key) or f'no {key}'}")


def _blocks(given: Settings, key: str) -> set[tuple[int, ...]]:
    if (block := given.get(key)) is None:
        return set()
    if not isinstance(block, list) or [type(x) is int and x > 0 for x in block] != [True, True]:
        raise given.refusal(key, "two sizes, as in [128, 128]")
    return {tuple(block)}


def _texts(given: Settings, key: str) -> tuple[str, ...]:
    listed = given.get(key, [])
    return tuple(map(str, listed if isinstance(listed, list) else [listed]))


def _matches(module: str, patterns: tuple[str, ...]) -> bool:
    """Each library spells its patterns otherwise, but all read as regular expressions."""
    for pattern in patterns:
        with contextlib.suppress(re.error):
            if re.search(rf"(^|\.)({pattern.removeprefix('re:')})(\.|$)", module):
                return True
    return False
