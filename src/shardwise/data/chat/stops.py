"""The tokens that end what is trained, at which generation must later stop."""

from __future__ import annotations

import contextlib
from functools import cached_property
from typing import TYPE_CHECKING

from shardwise.data.chat.masks import Masker, Rendered
from shardwise.data.chat.probes import any_of
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Stops:
    """Adds each to `ids` as it is met."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, masker: Masker | None, ids: list[int]
    ) -> None:
        self._tokenizer, self._masker, self._ids = tokenizer, masker, ids
        added = tokenizer.added_tokens_decoder
        self._added = {token.content: id_ for id_, token in added.items()}
        self._any_added = any_of(list(self._added))
        self._special = {token.content for token in added.values() if token.special}

    def add(self, id_: int | None) -> None:
        if id_ is not None and id_ not in self._ids:
            self._ids.append(id_)

    def add_end_of_turn(self, closer: str) -> bool:
        """False if it is plain text."""
        self.add(self._added.get(token := self._last_added(closer)))
        return bool(token)

    def add_ends_of_calls(self, rendered: Rendered, closers: list[str]) -> None:
        """Some templates end a tool call with a token of its own."""
        for reply in (rendered.text[start:end] for start, end in rendered.spans):
            token = self._last_added(reply)
            if token in self._special and token not in closers and reply.endswith(token):
                self.add(self._added[token])

    def ending_of(self, text: str) -> int | None:
        """The EOS or the end of turn that a text has already, if only white space follows it."""
        return next((self._added[x] for x in self._endings if text.rstrip().endswith(x)), None)

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        closers = [str(self._tokenizer.eos_token or "")]
        with contextlib.suppress(UsageError):
            closers += self._masker.template_for(None).end_of_turn if self._masker else []
        return tuple(filter(None, map(self._last_added, closers)))

    def _last_added(self, text: str) -> str:
        return next(reversed(self._any_added.findall(text)), "")
