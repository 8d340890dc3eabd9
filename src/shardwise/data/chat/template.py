"""Rendering chats with a model's template, on a fixed date."""

from __future__ import annotations

import datetime
import inspect
import json
import re
import string
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateSyntaxError

from shardwise.data.options import DataOptions
from shardwise.data.records import BadRow
from shardwise.data.samples import Message
from shardwise.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode sets these noncharacters aside for a program's internal use.
BLOCK_START, BLOCK_END = "\ufdd2", "\ufdd3"
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")


class Template:
    """One Jinja template, or several by name, of which transformers picks by `tools`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: str | dict[str, str], options: DataOptions
    ) -> None:
        self.tokenizer = tokenizer
        sources = source if isinstance(source, dict) else {"default": source}
        if "default" not in sources:
            raise UsageError(
                f"The model has the chat templates {sorted(sources)}, but no default. Give one "
                "as a file with --chat-template."
            )
        self.text = "\n".join(sources[name] for name in sorted(sources))
        self.date = options.today() if "strftime_now" in self.text else None
        self.has_blocks = bool(_GENERATION_TAG.search(self.text))
        clock = _stopped_clock(self.date) if self.date else ""
        self._sources = {name: clock + text for name, text in sources.items()}
        self._variables = options.template_variables()
        # These would reach apply_chat_template as its own arguments, not the template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {"messages", "conversations", *arguments} - {"tools", "documents"}
        self.words = set(re.findall(r"\w+", self.text))
        self._check_variables()

    def render(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        *,
        prompt: bool = False,
        show_blocks: bool = False,
    ) -> str:
        """`prompt` opens a reply at the end. `show_blocks` prints where generation markers are."""
        if clash := self._reserved & variables.keys():
            raise BadRow(f"{min(clash)!r} cannot be set in 'chat_template_kwargs'.")
        variables = self._variables | variables
        source = self._sources["default"]
        if variables.get("tools"):
            source = self._sources.get("tool_use", source)
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=_GENERATION_TAG.sub(_print_tag, source) if show_blocks else source,
                add_generation_prompt=prompt,
                tokenize=False,
                **variables,
            )
        except TemplateSyntaxError as error:
            raise UsageError(
                f"The chat template is not valid Jinja, on line {error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            reason = str(error)[:300]
            raise BadRow(f"the chat template refuses this sample: {reason}") from None
        return str(text)

    def _check_variables(self) -> None:
        words = self.words - self._reserved
        for name in self._variables:
            if name not in words:
                raise UsageError(
                    f"--template-option sets {name!r}, which is no option of this chat template."
                    + did_you_mean(name, words)
                )


def _print_tag(tag: re.Match[str]) -> str:
    """Still a block at both ends, so that white space around it is trimmed as before."""
    mark = BLOCK_END if tag[2] else BLOCK_START
    return f"{tag[1]} if true %}}{mark}{{% endif {tag[3]}"


def _stopped_clock(date: datetime.date) -> str:
    """A macro that hides transformers' `strftime_now`; templates cannot be passed a function."""
    codes = [flag + letter for flag in ("", "-") for letter in string.ascii_letters]
    table = json.dumps({code: date.strftime(f"%{code}") for code in codes}, ensure_ascii=False)
    return (
        f"{{% macro strftime_now(format) %}}{{% set table = {table} %}}"
        "{% for run in format.split('%%') %}{{ '' if loop.first else '%' }}"
        "{% for part in run.split('%') %}{% set size = 2 if part[:1] == '-' else 1 %}"
        "{{ part if loop.first else table.get(part[:size], '%' ~ part[:size]) ~ part[size:] }}"
        "{% endfor %}{% endfor %}{% endmacro %}{{ '' }}"
    )
