"""Loading a model's tokenizer, and a tokenizer for models that have none."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint import open_model, sources
from shardwise.data.read.textfile import read_text
from shardwise.errors import UsageError
from shardwise.paths import expanded

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_TEMPLATE = "none"
_BYTE_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|' + message.role + '|>' + message.content + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def load_tokenizer(
    name_or_folder: str | Path, *, chat_template: str | None = None
) -> PreTrainedTokenizerBase:
    """The tokenizer of a hub model, a folder, or a checkpoint in any format.

    With `chat_template`, as in `DataOptions`, it carries that template, and so saves it.
    """
    from transformers import AutoTokenizer

    path = expanded(name_or_folder)
    if not path.exists() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(name_or_folder)):
        raise UsageError(f"The model folder {path} does not exist.")
    source = str(path.parent if path.is_file() else path) if path.exists() else str(name_or_folder)
    fix = "Give a hub name, or a folder that holds tokenizer.json."
    try:
        with _for_transformers(path, source) as place:
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load a tokenizer from {source!r}. {fix} ({reason})") from None
    # From a config alone, transformers builds a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UsageError(f"{source!r} has no tokenizer files. {fix}")
    if chat_template not in (None, NO_TEMPLATE):
        tokenizer.chat_template = find_template(tokenizer, chat_template)
    return tokenizer


@contextlib.contextmanager
def _for_transformers(path: Path, source: str) -> Iterator[str]:
    if not (path.exists() and sources.has_other_settings(path)):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="shardwise-") as folder:
        open_model(path).write_assets(folder)
        yield folder


def find_template(tokenizer: PreTrainedTokenizerBase, choice: str | None) -> Any:
    """The template that `DataOptions.chat_template` means: Jinja, several by name, or None."""
    if choice is None:
        return tokenizer.chat_template
    if choice == NO_TEMPLATE:
        return None
    if "{{" in choice or "{%" in choice:
        return choice
    path = expanded(choice)
    if path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".txt") or (
        path.is_file() and path.suffix.lower() != ".json"
    ):
        return read_text(path)
    if template := load_tokenizer(choice).chat_template:
        return template
    raise UsageError(f"--chat-template is {choice!r}, but that model has no chat template either.")


def byte_tokenizer() -> PreTrainedTokenizerBase:
    """Token n is byte n, followed by seven special tokens. It has a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # Byte-level BPE spells visible bytes as themselves, and the others in order from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (char for char in alphabet if ord(char) > 255)
    vocabulary = {chr(n) if chr(n) in alphabet else next(stand_ins): n for n in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    names = ("pad", "begin", "end", "system", "user", "assistant", "tool")
    backend.add_special_tokens([f"<|{name}|>" for name in names])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|pad|>",
        bos_token="<|begin|>",
        eos_token="<|end|>",
        chat_template=_BYTE_TEMPLATE,
    )
