"""The small files beside a trained model: its source's, changed only where they must be.

transformers would write them anew in a form that its earlier versions cannot read.
"""

import contextlib
import copy
import fnmatch
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint import open_model, sources
from shardwise.checkpoint.assets import collect, read_asset
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.hf.folder import CONFIG
from shardwise.checkpoint.settings import read_json
from shardwise.console import warn
from shardwise.data import load_tokenizer
from shardwise.errors import UsageError
from shardwise.model.configs import model_class, quietly, text_config
from shardwise.train.job.inputs.model import StartingModel
from shardwise.train.spec import TrainSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

GENERATION = "generation_config.json"
_SETTINGS, _SPECIAL = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_OF_A_TOKENIZER = (
    *("tokenizer*", _SPECIAL, "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("*.tiktoken", "tekken.json", "chat_template.*", f"{_MORE_TEMPLATES}/*"),
)


def is_of_tokenizer(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in _OF_A_TOKENIZER)


def make_assets(
    model: StartingModel, spec: TrainSpec, template: Any, stop_ids: Sequence[int]
) -> dict[str, bytes]:
    """`template` is given if it replaces the model's own."""
    origin, tokenizer, tokenizer_place = model.origin, model.tokenizer, model.options.tokenizer
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        folder = Path(scratch)
        if origin.config_file:
            _write_fresh(folder, spec.config, origin.config_file.parent, tokenizer)
            tokenizer_place = tokenizer_place or origin.tokenizer_place
        else:
            origin.stored.write_assets(folder)
            _change_config(folder, spec.config, model.changes.settings(model.stored_config))
        if (adapter := model.changes.adapter) and (adapter.folder / GENERATION).is_file():
            shutil.copyfile(adapter.folder / GENERATION, folder / GENERATION)
        if tokenizer_place:
            for name in filter(is_of_tokenizer, _read_files(folder)):
                (folder / name).unlink()
            write_files(folder, _tokenizer_files(tokenizer_place))
        elif origin.config_file:
            tokenizer.save_pretrained(folder)
        pin_tokenizer(folder, tokenizer, spec.sizes.vocabulary)
        if template:
            _set_template(folder, template)
        _set_stops(folder, spec.config, tokenizer, template or tokenizer.chat_template, stop_ids)
        return _read_files(folder)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _read_files(folder: Path) -> dict[str, bytes]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _change_config(folder: Path, config: "PreTrainedConfig", changed: Mapping[str, Any]) -> None:
    text = text_config(config)
    section = next((key for key in config.sub_configs if getattr(config, key) is text), "")
    changed = {text.attribute_map.get(key, key): value for key, value in changed.items()}
    with _editing(folder / CONFIG) as values:
        if changed and section in values:
            values[section] = values[section] | changed
        values |= {k: v for k, v in changed.items() if k in vars(config) or section not in values}


def _tokenizer_files(place: str) -> dict[str, bytes]:
    path = sources.locate(place, only=list(_OF_A_TOKENIZER), bare_names=True)
    if sources.has_other_settings(path):
        files = open_model(path).assets()
    else:
        files = dict(collect(path.parent if path.is_file() else path, ())[0])
    return {name: read_asset(data) for name, data in files.items() if is_of_tokenizer(name)}


def _write_fresh(
    folder: Path, config: "PreTrainedConfig", beside: Path, tokenizer: "PreTrainedTokenizerBase"
) -> None:
    from transformers import GenerationConfig

    config = copy.deepcopy(config)
    config.architectures = [model_class(config).__name__]
    config.save_pretrained(folder)
    if (own := beside / GENERATION).is_file():
        shutil.copyfile(own, folder / GENERATION)
    else:
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        GenerationConfig(**{key: getattr(tokenizer, key) for key in keys}).save_pretrained(folder)


def pin_tokenizer(folder: Path, tokenizer: "PreTrainedTokenizerBase", rows: int) -> None:
    """Makes the folder load as this tokenizer, as far as the model's `rows` go.

    transformers rebuilds one in the way of a class, which it picks by the model's name and type.
    """

    def roles(each: "PreTrainedTokenizerBase") -> dict[str, Any]:
        ids = {role: getattr(each, f"{role}_id") for role in each.special_tokens_map}
        return {role: text for role, text in each.special_tokens_map.items() if ids[role] < rows}

    def backend(each: "PreTrainedTokenizerBase") -> dict[str, Any]:
        parts = json.loads(each.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        return parts | {"added_tokens": [x for x in parts["added_tokens"] if x["id"] < rows]}

    def behaviour(each: "PreTrainedTokenizerBase") -> Any:
        return backend(each) | {"post_processor": each.encode("a")}, roles(each)

    def is_pinned() -> bool:
        with contextlib.suppress(UsageError, AttributeError), quietly():
            return behaviour(load_tokenizer(folder)) == wanted
        return False

    wanted, whole = behaviour(tokenizer), folder / "tokenizer.json"
    if is_pinned():
        return
    with _editing(folder / _SETTINGS) as settings:
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", **roles(tokenizer)}
    if whole.exists() and is_pinned():
        return
    whole.write_text(json.dumps(backend(tokenizer), ensure_ascii=False), encoding="utf-8")
    if not is_pinned():
        warn(
            "AutoTokenizer will build another tokenizer for this type of model than the one that "
            "it trains with. Load the result's with PreTrainedTokenizerFast.from_pretrained."
        )


def _set_template(folder: Path, template: str | dict[str, str]) -> None:
    named = template if isinstance(template, dict) else {"default": template}
    shutil.rmtree(folder / _MORE_TEMPLATES, ignore_errors=True)
    names = {name: f"{_MORE_TEMPLATES}/{name}.jinja" for name in named} | {"default": _TEMPLATE}
    write_files(folder, {names[name]: text.encode() for name, text in named.items()})
    # Readers differ in which copy they prefer, so none may stay behind.
    listed = [{"name": name, "template": text} for name, text in named.items()]
    for name, value in (
        (_SETTINGS, listed if len(named) > 1 else named["default"]),
        ("chat_template.json", named["default"]),
    ):
        with _editing(folder / name) as settings:
            settings |= {"chat_template": value} if "chat_template" in settings else {}


def _set_stops(
    folder: Path,
    config: "PreTrainedConfig",
    tokenizer: "PreTrainedTokenizerBase",
    template: Any,
    stop_ids: Sequence[int],
) -> None:
    """Generation stops at the tokens that end what was trained, and wherever it did before."""
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    defaults = {key: getattr(text_config(config), key, None) for key in keys}
    with _editing(folder / GENERATION) as generation:
        # transformers takes these from config.json only if there is no file for generation.
        settings = generation or {k: v for k, v in defaults.items() if v is not None}
        before = settings.get("eos_token_id")
        before = before if isinstance(before, list) else [before] * (before is not None)
        if not (new := [each for each in stop_ids if each not in before]):
            return
        generation |= settings | {"eos_token_id": new + before}
    # Servers stop at the tokenizer's EOS too, and that is all that an adapter can tell them.
    is_printed = "eos_token" in str(template) or tokenizer.eos_token_id in tokenizer.encode("a")
    if tokenizer.eos_token_id not in stop_ids and not is_printed:
        for name in filter(lambda name: (folder / name).exists(), (_SETTINGS, _SPECIAL)):
            with _editing(folder / name) as roles:
                roles["eos_token"] = tokenizer.convert_ids_to_tokens(new[0])


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's object, which is written back only if it was changed."""
    before = read_json(Extent.of(path)) if path.exists() else {}
    values = dict(before)
    yield values
    if values != before:
        path.write_text(json.dumps(values, indent=2) + "\n")
