"""Tokenizers that NeMo, Megatron and Meta keep in other forms, as transformers loads them."""

import base64
import json
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.checkpoint.assets import read_asset
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.model import Assets
from shardwise.checkpoint.settings import json_bytes
from shardwise.errors import UsageError

MODEL, VOCABULARY, MERGES = "tokenizer.model", "vocab.json", "merges.txt"
_JSON, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"


@dataclass(frozen=True)
class _Converted:
    tokenizer: Any
    roles: Mapping[str, str]
    """Such as `eos_token`, to the token's text."""


def size(assets: Assets) -> int | None:
    """The number of token ids, if there is a tokenizer in a known form."""
    converted = _convert(assets)
    return max(converted.tokenizer.get_vocab().values(), default=-1) + 1 if converted else None


def for_transformers(assets: Assets) -> tuple[Assets, dict[str, int], tuple[str, ...]]:
    """The assets with what AutoTokenizer needs added, the special tokens' ids, and any remark."""
    if _CONFIG in assets:
        return assets, _declared_ids(assets), ()
    converted = _convert(assets)
    if converted is None:
        return assets, {}, ("The source has no tokenizer in a known form. --tokenizer adds one.",)
    tokenizer, roles = converted.tokenizer, converted.roles
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    files = {_JSON: tokenizer.to_str().encode(), _CONFIG: json_bytes(config)}
    ids = {f"{role}_id": tokenizer.token_to_id(token) for role, token in roles.items()}
    return {**files, **assets}, ids, ()


def replaced(assets: Assets, place: Path) -> Assets:
    """With the tokenizer in a folder or a file in place of the one in `assets`."""
    if place.is_file():
        given = {_usual_name(place.name) or MODEL: Extent.of(place)}
        if VOCABULARY in given:
            beside = [Extent.of(path) for path in sorted(place.parent.glob("*merge*.txt"))]
            given |= {MERGES: beside[0]} if beside else {}
    else:
        paths = sorted(path for path in place.glob("*") if path.is_file())
        given = {name: Extent.of(path) for path in paths if (name := _usual_name(path.name))}
    if not given.keys() & {_JSON, MODEL, VOCABULARY}:
        raise UsageError(
            f"--tokenizer {place} must be, or be a folder with, a tokenizer.json, a SentencePiece "
            "or tiktoken tokenizer.model, or a vocab.json beside its merges.txt."
        )
    stays = {_TEMPLATE, *([MERGES] if given.keys() == {VOCABULARY} else [])}
    return {k: v for k, v in assets.items() if k in stays or not _usual_name(k)} | given


def _usual_name(name: str) -> str | None:
    """The name under which a tokenizer's file is kept, or None for any other file."""
    if name in (_CONFIG, _TEMPLATE, "special_tokens_map.json", "added_tokens.json"):
        return name
    marks = {_JSON: _JSON, ".model": MODEL, "merge": MERGES, "vocab": VOCABULARY}
    return next(
        (usual for mark, usual in marks.items() if mark in name and not name.endswith(".vocab")),
        None,
    )


def _declared_ids(assets: Assets) -> dict[str, int]:
    try:
        config = json.loads(read_asset(assets[_CONFIG]))
        added = {
            token["content"]: token["id"]
            for token in json.loads(read_asset(assets[_JSON]))["added_tokens"]
        }
        roles = {role: config.get(role) for role in ("bos_token", "eos_token", "pad_token")}
        texts = {k: v["content"] if isinstance(v, dict) else v for k, v in roles.items()}
        return {f"{role}_id": added[text] for role, text in texts.items() if text in added}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _convert(assets: Assets) -> _Converted | None:
    from tokenizers import Tokenizer

    try:
        if _JSON in assets:
            return _Converted(Tokenizer.from_buffer(read_asset(assets[_JSON])), {})
        if MODEL in assets:
            data = read_asset(assets[MODEL])
            return _sentencepiece(data) if data.startswith(b"\n") else _llama3(data)
        if VOCABULARY in assets:
            return _gpt2(read_asset(assets[VOCABULARY]), read_asset(assets.get(MERGES, b"")))
    except Exception:  # The tokenizers library raises nothing more specific.
        pass  # An unknown tokenizer is carried as it is, and must not hold up the weights.
    return None


def _gpt2(vocabulary: bytes, merges: bytes) -> _Converted:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    ids = json.loads(vocabulary)
    lines = (line.rstrip("\r") for line in merges.decode("utf-8-sig").split("\n"))
    pairs = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    tokenizer = Tokenizer(models.BPE(ids, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    end = "<|endoftext|>"
    return _Converted(tokenizer, {"bos_token": end, "eos_token": end} if end in ids else {})


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, by the third's rank."""
    joins = [
        (rank, ranks[token[:cut]], token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return [(left, right) for _, _, left, right in sorted(joins)]


_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIAL = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
    *("eom_id", "eot_id", "python_tag", *(f"reserved_special_token_{n}" for n in range(3, 248))),
)


def _llama3(data: bytes) -> _Converted:
    """A line for each token: its bytes in base64, and its rank."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

    # Byte-level BPE spells a printable byte as itself, and the others as the characters from 256.
    hidden = [*range(33), *range(127, 161), 173]
    spelling = {byte: 256 + index for index, byte in enumerate(hidden)}
    ids = {
        base64.b64decode(token, validate=True).decode("latin1").translate(spelling): int(rank)
        for token, rank in map(bytes.split, filter(None, data.splitlines()))
    }
    if len(ids) < 256:
        raise ValueError("too few tokens to hold every byte")
    tokenizer = Tokenizer(models.BPE(ids, _merges(ids), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(_LLAMA3_PATTERN), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    begin, end, *_ = special = [f"<|{name}|>" for name in _LLAMA3_SPECIAL]
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[begin, "$A"], pair=[begin, "$A", begin, "$B"], special_tokens=[(begin, len(ids))]
    )
    return _Converted(tokenizer, {"bos_token": begin, "eos_token": end})


# Field numbers and enum values of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK, _BOS, _EOS, _PAD = 3, 24, 35, 41, 42, 43
_UNIGRAM, _BPE = 1, 2
_CHARACTER_MAP, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES = 2, 3, 4


def _sentencepiece(data: bytes) -> _Converted:
    from tokenizers import Tokenizer, decoders, models

    message = list(_fields(data))
    trainer, normalizer = (
        dict(_fields(dict(message).get(n, b""))) for n in (_TRAINER, _NORMALIZER)
    )
    pieces = [dict(_fields(value)) for number, value in message if number == _PIECES]
    texts = [piece[_TEXT].decode() for piece in pieces]
    scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
    kinds = [piece.get(_KIND, _NORMAL) for piece in pieces]
    unknown, fallback = kinds.index(_UNKNOWN), bool(trainer.get(_BYTE_FALLBACK))
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    if algorithm not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX):
        raise ValueError("the tokenizers library has no such model")
    if algorithm == _BPE:
        ranks = {t: -s for t, s, kind in zip(texts, scores, kinds, strict=True) if kind == _NORMAL}
        ids = {text: number for number, text in enumerate(texts)}
        options = {"unk_token": texts[unknown], "fuse_unk": True, "byte_fallback": fallback}
        tokenizer = Tokenizer(models.BPE(ids, _merges(ranks), **options))
    else:
        tokenizer = Tokenizer(
            models.Unigram(list(zip(texts, scores, strict=True)), unknown, fallback)
        )
    _normalize_as_sentencepiece(
        tokenizer, normalizer, [t for t, k in zip(texts, kinds, strict=True) if k == _USER_DEFINED]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", 1)] if normalizer.get(_DUMMY_PREFIX, True) else []
    tokenizer.decoder = decoders.Sequence(steps + strip)
    tokenizer.add_special_tokens([t for t, k in zip(texts, kinds, strict=True) if k == _CONTROL])
    numbers = {
        "unk_token": unknown,
        "bos_token": trainer.get(_BOS, 1),
        "eos_token": trainer.get(_EOS, 2),
        "pad_token": trainer.get(_PAD, len(texts)),
    }
    # An unused role has the id -1, which the wire format spells as a huge number.
    return _Converted(tokenizer, {role: texts[n] for role, n in numbers.items() if n < len(texts)})


def _normalize_as_sentencepiece(tokenizer: Any, spec: Mapping[int, Any], whole: list[str]) -> None:
    """`whole` are the pieces that are never cut or joined."""
    from tokenizers import Regex, normalizers, pre_tokenizers

    steps = [normalizers.Precompiled(spec[_CHARACTER_MAP])] if spec.get(_CHARACTER_MAP) else []
    if spec.get(_REMOVE_EXTRA_SPACES, True):
        steps += [normalizers.Replace(Regex(r"\A +| +\z| (?= )"), "")]
    if spec.get(_DUMMY_PREFIX, True):
        steps += [normalizers.Prepend(" ")]
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    if whole:
        pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
        if hasattr(tokenizer.model, "ignore_merges"):
            tokenizer.model.ignore_merges = True


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's (field number, integer or bytes)."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = message[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            length = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            yield number, message[position : (position := position + length)]
