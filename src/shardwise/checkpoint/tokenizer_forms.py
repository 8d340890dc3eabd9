"""GPT-2's, Llama 3's and SentencePiece's tokenizer files, as tokenizers of that library.

Each function raises whatever a file of another form leads to.
"""

import base64
import json
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Converted(NamedTuple):
    tokenizer: Any
    roles: Mapping[str, str]
    """Such as `eos_token`, to the token's text."""


def gpt2(vocabulary: bytes, merges: bytes) -> Converted:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    ids = json.loads(vocabulary)
    lines = (line.rstrip("\r") for line in merges.decode("utf-8-sig").split("\n"))
    words = (line.split() for line in lines if line and not line.startswith("#version"))
    tokenizer = Tokenizer(models.BPE(ids, [(left, right) for left, right in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    end = "<|endoftext|>"
    return Converted(tokenizer, {"bos_token": end, "eos_token": end} if end in ids else {})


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


def llama3(data: bytes) -> Converted:
    """A line for each token: its bytes in base64, and its rank."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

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
    return Converted(tokenizer, {"bos_token": begin, "eos_token": end})


# Field numbers and enum values of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK, _BOS, _EOS, _PAD = 3, 24, 35, 41, 42, 43
_UNIGRAM, _BPE = 1, 2
_CHARACTER_MAP, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES = 2, 3, 4


def sentencepiece(data: bytes) -> Converted:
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
    return Converted(tokenizer, {role: texts[n] for role, n in numbers.items() if n < len(texts)})


def _normalize_as_sentencepiece(tokenizer: Any, spec: Mapping[int, Any], whole: list[str]) -> None:
    """`whole` are the pieces that are never cut or joined."""
    from tokenizers import Regex, normalizers, pre_tokenizers

    steps: list[Any] = (
        [normalizers.Precompiled(spec[_CHARACTER_MAP])] if spec.get(_CHARACTER_MAP) else []
    )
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
