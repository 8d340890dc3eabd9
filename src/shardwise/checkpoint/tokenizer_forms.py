"""GPT-2's, Llama 3's and SentencePiece's tokenizer files, as tokenizers of that library.

Each function raises whatever a file of another form leads to.
"""

import base64
import json
import re
from collections.abc import Mapping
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


def sentencepiece(data: bytes) -> Converted:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    from tokenizers import Tokenizer, decoders, models

    model = ModelProto.FromString(data)
    trainer, kinds = model.trainer_spec, ModelProto.SentencePiece
    texts = [piece.piece for piece in model.pieces]

    def scores(kind: int) -> dict[str, float]:
        return {piece.piece: piece.score for piece in model.pieces if piece.type == kind}

    (unknown,), fallback = scores(kinds.UNKNOWN), trainer.byte_fallback
    if (
        trainer.model_type not in (trainer.UNIGRAM, trainer.BPE)
        or trainer.treat_whitespace_as_suffix
    ):
        raise ValueError("the tokenizers library has no such model")
    if trainer.model_type == trainer.BPE:
        ranks = {text: -score for text, score in scores(kinds.NORMAL).items()}
        ids = {text: number for number, text in enumerate(texts)}
        options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": fallback}
        tokenizer = Tokenizer(models.BPE(ids, _merges(ranks), **options))
    else:
        scored = [(piece.piece, piece.score) for piece in model.pieces]
        tokenizer = Tokenizer(models.Unigram(scored, texts.index(unknown), fallback))
    _normalize_as_sentencepiece(tokenizer, model.normalizer_spec, list(scores(kinds.USER_DEFINED)))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", 1)] if model.normalizer_spec.add_dummy_prefix else []
    tokenizer.decoder = decoders.Sequence(steps + strip)
    tokenizer.add_special_tokens(list(scores(kinds.CONTROL)))
    numbers = {
        "bos_token": trainer.bos_id,
        "eos_token": trainer.eos_id,
        "pad_token": trainer.pad_id,
    }
    roles = {role: texts[number] for role, number in numbers.items() if 0 <= number < len(texts)}
    return Converted(tokenizer, {"unk_token": unknown, **roles})


def _normalize_as_sentencepiece(tokenizer: Any, spec: Any, whole: list[str]) -> None:
    """`whole` are the pieces that are never cut or joined."""
    from tokenizers import Regex, normalizers, pre_tokenizers

    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z| (?= )"), "")]
    if spec.add_dummy_prefix:
        steps += [normalizers.Prepend(" ")]
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    if whole:
        pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
        if hasattr(tokenizer.model, "ignore_merges"):
            tokenizer.model.ignore_merges = True
