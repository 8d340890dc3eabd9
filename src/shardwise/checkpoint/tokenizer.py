"""Tokenizers that NeMo, Megatron and Meta keep in other forms, as transformers loads them."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from shardwise.checkpoint.assets import read_asset
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.model import Assets
from shardwise.checkpoint.settings import json_bytes
from shardwise.checkpoint.tokenizer_forms import Converted, gpt2, llama3, sentencepiece
from shardwise.errors import UsageError

MODEL, VOCABULARY, MERGES = "tokenizer.model", "vocab.json", "merges.txt"
_JSON, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_ADDED = "added_tokens.json"
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")
_MERGES_NAME = re.compile(r".*merge[^.]*(\.txt)?")
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


def size(assets: Assets) -> int | None:
    """The number of token ids, if there is a tokenizer in a known form."""
    converted = _convert(assets)
    if converted is None:
        return None
    return max([-1, *converted.tokenizer.get_vocab().values(), *_added_ids(assets)]) + 1


def _added_ids(assets: Assets) -> list[int]:
    """transformers keeps added tokens beside the vocabulary's own file, in either of two forms."""
    ids: list[int] = []
    with contextlib.suppress(*_MALFORMED):
        ids += map(int, json.loads(read_asset(assets[_ADDED])).values())
    with contextlib.suppress(*_MALFORMED):
        ids += map(int, json.loads(read_asset(assets[_CONFIG]))["added_tokens_decoder"])
    return ids


def is_tiktoken(assets: Assets) -> bool:
    """Llama 3's file has the name of a SentencePiece model."""
    return MODEL in assets and bool(_TIKTOKEN_LINE.match(read_asset(assets[MODEL])))


def is_for_transformers(assets: Assets) -> bool:
    return _CONFIG in assets or _JSON in assets


def for_transformers(assets: Assets, *, begins: bool = False) -> Assets:
    """With what AutoTokenizer needs added. With `begins`, each text starts with its own token."""
    # A vocabulary without its merges tells the size, but would spell every word byte by byte.
    is_whole = MODEL in assets or MERGES in assets
    converted = _convert(assets) if is_whole and not is_for_transformers(assets) else None
    if converted is None:
        return assets
    from tokenizers.processors import TemplateProcessing

    tokenizer, roles = converted
    tokenizer.add_special_tokens(list(roles.values()))
    if begins and (first := roles.get("bos_token")):
        ids = [(first, tokenizer.token_to_id(first))]
        tokenizer.post_processor = TemplateProcessing(
            [first, "$A"], [first, "$A", first, "$B"], ids
        )
    return as_written({**assets, _JSON: tokenizer.to_str().encode()}, **roles)


def as_written(assets: Assets, **roles: str) -> Assets:
    """Without a config, transformers would rebuild `tokenizer.json` in the model class's way."""
    config = json_bytes({"tokenizer_class": "PreTrainedTokenizerFast", **roles})
    return {_CONFIG: config, **assets} if _JSON in assets else assets


def replaced(assets: Assets, place: Path) -> Assets:
    """With the tokenizer in a folder or a file in place of the one in `assets`."""
    if place.is_file():
        given = {_usual_name(place.name) or MODEL: Extent.of(place)}
        if VOCABULARY in given and (merges := _merges_beside(place)):
            given[MERGES] = Extent.of(merges)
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


def _merges_beside(vocabulary: Path) -> Path | None:
    """The one that is named like it, or else the only one. A folder may hold several."""
    files = (path for path in vocabulary.parent.glob("*merge*") if path.is_file())
    beside = [path for path in files if _MERGES_NAME.fullmatch(path.name)]
    stem = vocabulary.name.removesuffix(".json").replace("vocab", "merges")
    found = [path for path in beside if path.name.removesuffix(".txt") == stem] or beside
    return found[0] if len(found) == 1 else None


def named_elsewhere(assets: Assets, places: Iterable[Path], rows: int) -> Assets:
    """With the first of `places` that proves to be a tokenizer that fits, if `assets` has none."""
    if not assets.keys() & {_JSON, MODEL, VOCABULARY}:
        for place in places:
            with contextlib.suppress(OSError, ValueError):
                if 0 < (size(found := replaced(assets, place)) or 0) <= rows:
                    return found
    return assets


def _usual_name(name: str) -> str | None:
    """The name under which a tokenizer's file is kept, or None for any other file."""
    if name in (_CONFIG, _TEMPLATE, _ADDED, "special_tokens_map.json"):
        return name
    if _MERGES_NAME.fullmatch(name):
        return MERGES
    marks = {_JSON: _JSON, ".model": MODEL, "vocab": VOCABULARY}
    return next(
        (usual for mark, usual in marks.items() if mark in name and not name.endswith(".vocab")),
        None,
    )


def special_ids(assets: Assets) -> dict[str, int | None]:
    """The keys of `config.json` that name tokens. None, where unknown, stops a class's default."""
    roles = ("bos_token", "eos_token", "pad_token")
    try:
        config, whole = (json.loads(read_asset(assets[name])) for name in (_CONFIG, _JSON))
        added = {token["content"]: token["id"] for token in whole["added_tokens"]}
        texts = [v["content"] if isinstance(v, dict) else v for v in map(config.get, roles)]
        return {f"{role}_id": added.get(text) for role, text in zip(roles, texts, strict=True)}
    except _MALFORMED:
        return {f"{role}_id": None for role in roles}


def _convert(assets: Assets) -> Converted | None:
    try:
        if _JSON in assets:
            from tokenizers import Tokenizer

            return Converted(Tokenizer.from_buffer(read_asset(assets[_JSON])), {})
        if MODEL in assets:
            data = read_asset(assets[MODEL])
            return sentencepiece(data) if data.startswith(b"\n") else llama3(data)
        if VOCABULARY in assets:
            return gpt2(read_asset(assets[VOCABULARY]), read_asset(assets.get(MERGES, b"")))
    except Exception:  # The tokenizers library raises nothing more specific.
        pass  # An unknown tokenizer is carried as it is, and must not hold up the weights.
    return None
