"""Following a chat's messages through a template that we cannot see into.

Searching the rendered text for a message goes wrong when messages repeat, quote the template's own
words or are trimmed. So the chat is rendered a second time with a numbered mark at the end of each
piece of content. A mark's place is its content's place; a missing mark is dropped content. Marks
count only if the text without them equals the real rendering, which is what gets tokenized.
"""

import json
import re
from collections.abc import Container, Iterator
from functools import cached_property
from itertools import starmap, takewhile
from operator import eq
from typing import Any, NamedTuple

from shardwise.data.chat.probes import ProbedTemplate
from shardwise.data.records import BadRow
from shardwise.data.rows.messages import REASONING_KEYS
from shardwise.data.rows.tools import with_functions
from shardwise.data.samples import Chat, Message, Span

# A template that prints content as JSON or Python may escape the marks.
_MARK = re.compile(r"(?:\ufdd0|\\ufdd0)(\d+)(?:\ufdd1|\\ufdd1)")


class Piece(NamedTuple):
    turn: int
    fields: tuple[str, ...]  # several if they hold the same reasoning


class Marked(NamedTuple):
    """A rendering with its marks taken out."""

    text: str
    places: dict[int, list[int]]  # from a piece's number to where in `text` it ends

    @classmethod
    def parse(cls, rendering: str) -> "Marked":
        parts = _MARK.split(rendering)
        places: dict[int, list[int]] = {}
        at = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            at += len(before)
            places.setdefault(int(number), []).append(at)
        return cls("".join(parts[::2]), places)

    def end_of(self, beginning: "Marked") -> int | None:
        """Where a rendering of the chat's beginning ends in this one, or None if they differ.

        Only what follows the last mark is compared, as templates may rewrite what comes before.
        """
        here = there = 0
        if beginning.places:
            number, places = max(beginning.places.items(), key=lambda item: item[1][-1])
            if len(self.places.get(number, ())) < len(places):
                return None
            here, there = self.places[number][len(places) - 1], places[-1]
        tail = beginning.text[there:]
        return here + len(tail) if self.text.startswith(tail, here) else None


class MarkedChat:
    """A chat's rendering, `text`, and where its pieces lie in it."""

    def __init__(self, template: ProbedTemplate, chat: Chat, text: str | None = None) -> None:
        self.template, self.chat = template, chat
        self.text = template.render(chat.messages, chat.variables) if text is None else text
        self.with_all_marks, self.pieces = _mark(chat.messages)
        self.messages = self.with_all_marks
        self.whole = self.whole_with_all_marks = self.render(self.messages)
        if self.whole.text != self.text:
            self._keep_harmless_marks()

    def render(self, messages: list[Message], *, prompt: bool = False) -> Marked:
        return Marked.parse(self.template.render(messages, self.chat.variables, prompt=prompt))

    def _keep_harmless_marks(self) -> None:
        """A mark can change a rendering, as when a template asks how a message ends."""
        harmless = {
            number
            for number in range(len(self.pieces))
            if self.render(_mark(self.chat.messages, {number})[0]).text == self.text
        }
        self.messages, _ = _mark(self.chat.messages, harmless)
        self.whole = self.render(self.messages)
        if self.whole.text != self.text:
            raise BadRow("the sample holds U+FDD0 or U+FDD1, which are not text. Remove them.")

    def locate(self, turn: int, text: str, within: Span, shift: int = 0) -> Iterator[Span]:
        """A message's stretches in `text`, which has it `within` a span, and `shift` later."""
        own, region = self._stretches.get(turn, {}), text[slice(*within)]
        for field, stretches in own.items():
            value = self.chat.messages[turn][field]
            numbers = (n for n, x in enumerate(self.pieces) if x.turn == turn and field in x.fields)
            size = len(value.rstrip())
            for place in self.whole.places.get(next(numbers, -1), [None]):
                end = 0 if place is None else max(place + shift, 0)
                shown = text[max(end - size, 0) : end]
                backwards = zip(reversed(shown), reversed(value[:size]), strict=False)
                first = size - sum(takewhile(bool, starmap(eq, backwards)))
                last = len(value) if text.startswith(value[size:], end) else size
                for start, stop in stretches:
                    # What comes before the part that is printed as it stands must not be printed.
                    if any(each_shown(value[start : min(stop, first)], region)):
                        raise BadRow(
                            f"cannot tell where the chat template puts the marked part of message "
                            f"{turn + 1}. Mark the message as a whole."
                        )
                    if first < size and max(start, first) < min(stop, last):
                        yield end - size + max(start, first), end - size + min(stop, last)

    @cached_property
    def _stretches(self) -> dict[int, dict[str, list[Span]]]:
        found: dict[int, dict[str, list[Span]]] = {}
        for turn, field, start, stop in self.chat.stretches:
            found.setdefault(turn, {}).setdefault(field, []).append((start, stop))
        return found


def each_shown(content: str, text: str) -> Iterator[bool]:
    """For each part of it, as templates may take content apart at its tags and lines."""
    for part in filter(None, map(str.strip, re.split(r"<[^<>]*>|[\r\n]", content))):
        yield part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text


def _mark(
    messages: list[Message], only: Container[int] | None = None
) -> tuple[list[Message], list[Piece]]:
    pieces: list[Piece] = []

    def mark(text: Any, turn: int, *fields: str) -> Any:
        # Templates test for empty content and trim the rest; a mark must disturb neither.
        if not isinstance(text, str) or not text.strip():
            return text
        number, end = len(pieces), len(text.rstrip())
        pieces.append(Piece(turn, fields))
        if only is not None and number not in only:
            return text
        return f"{text[:end]}\ufdd0{number}\ufdd1{text[end:]}"

    def marked(turn: int, message: Message) -> Message:
        changed = {"content": mark(message["content"], turn, "content")}
        for key in REASONING_KEYS:
            if message.get(key) and key not in changed:
                alike = [other for other in REASONING_KEYS if message.get(other) == message[key]]
                changed |= dict.fromkeys(alike, mark(message[key], turn, *alike))
        return with_functions(
            message | changed, lambda f: f | {"name": mark(f["name"], turn, "tool_calls")}
        )

    return [marked(turn, message) for turn, message in enumerate(messages)], pieces
