"""Following a chat's messages through a template that we cannot see into.

Searching the rendered text for a message goes wrong when messages repeat, quote the template's own
words or are trimmed. So the chat is rendered a second time with a numbered mark at the end of each
piece of content. A mark's place is its content's place; a missing mark is dropped content. Marks
count only if the text without them equals the real rendering, which is what gets tokenized.
"""

import json
import re
from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

from shardwise.data.chat.template import Template
from shardwise.data.read.messages import REASONING_KEYS, with_arguments
from shardwise.data.read.records import BadRow, brief
from shardwise.data.read.samples import Chat, Message

# A template that prints content as JSON or Python may escape the marks.
_MARK = re.compile(r"(?:\ufdd0|\\ufdd0)(\d+)(?:\ufdd1|\\ufdd1)")
# Digits, which no template escapes, whether it prints JSON, XML or Python.
_ARGUMENT = "5820394716{:06d}"
_OTHER_TEMPLATE = "Give a --chat-template that shows it, or change the data."


class Piece(NamedTuple):
    turn: int
    what: str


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
    """A rendered chat. Making one refuses a chat of which the template drops something."""

    def __init__(self, template: Template, chat: Chat) -> None:
        self._template = template
        self.chat = chat
        self.text = template.render(chat.messages, chat.variables)
        self.messages, self.pieces = _mark(chat.messages)
        self.whole = self.render(self.messages)
        self.is_rewritten = False
        self._check_nothing_is_dropped()
        self._check_arguments()
        if self.whole.text != self.text:
            self._keep_harmless_marks()

    def render(self, messages: list[Message], *, prompt: bool = False) -> Marked:
        return Marked.parse(self._template.render(messages, self.chat.variables, prompt=prompt))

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

    def _check_nothing_is_dropped(self) -> None:
        for name in ("tools", "documents"):
            if self.chat.variables.get(name):
                without = {**self.chat.variables, name: None}
                if self._renders_alike(without):
                    raise BadRow(f"the chat template would drop {name!r}. {_OTHER_TEMPLATE}")
        for number, piece in enumerate(self.pieces):
            if self._shows(self.whole, number):
                continue
            # Leaving out an earlier reply's reasoning is by design: the model never sees it again.
            role = self.messages[piece.turn]["role"]
            if role != "assistant" or not self._shows(
                self.render(self.messages[: piece.turn + 1]), number
            ):
                raise BadRow(
                    f"the chat template would drop {piece.what} of message {piece.turn + 1} "
                    f"(role {brief(role)}). {_OTHER_TEMPLATE}"
                )
            self.is_rewritten = True

    def _check_arguments(self) -> None:
        """A mark cannot be put in a number, so each argument is swapped for a stand-in."""
        stand_ins: dict[str, Piece] = {}

        def stand_in(turn: int, what: str) -> str:
            text = _ARGUMENT.format(len(stand_ins))
            stand_ins[text] = Piece(turn, what)
            return text

        def swap(turn: int, arguments: Any) -> Any:
            if isinstance(arguments, dict):
                return {key: stand_in(turn, f"the argument {brief(key)}") for key in arguments}
            return arguments if arguments == "{}" else stand_in(turn, "the arguments")

        messages = [
            with_arguments(message, partial(swap, turn))
            for turn, message in enumerate(self.chat.messages)
        ]
        whole = self.render(messages).text if stand_ins else ""
        for text, (turn, what) in stand_ins.items():
            if text in whole:
                continue
            if text not in self.render(messages[: turn + 1]).text:
                raise BadRow(
                    f"the chat template would drop {what} of a tool call in message {turn + 1}. "
                    + _OTHER_TEMPLATE
                )
            self.is_rewritten = True

    def _renders_alike(self, variables: dict[str, Any]) -> bool:
        try:
            return self._template.render(self.chat.messages, variables) == self.text
        except BadRow:
            return False

    def _shows(self, rendering: Marked, number: int) -> bool:
        piece = self.pieces[number]
        message = self.chat.messages[piece.turn]
        if number not in rendering.places:
            return False
        if message["role"] != "assistant" or piece.what != "content":
            return True
        return _holds_all_of(message["content"], rendering.text, rendering.places[number][-1])


def _holds_all_of(content: str, text: str, end: int) -> bool:
    """Templates may take a reply apart at its tags and lines, but not leave a part of it out."""
    if text.endswith(content.strip(), 0, end):
        return True
    text = text[:end]
    parts = (part.strip() for part in re.split(r"<[^<>]*>|[\r\n]", content))
    return all(part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text for part in parts)


def _mark(
    messages: list[Message], only: Container[int] | None = None
) -> tuple[list[Message], list[Piece]]:
    pieces: list[Piece] = []

    def mark(text: Any, turn: int, what: str) -> Any:
        # Templates test for empty content and trim the rest; a mark must disturb neither.
        if not isinstance(text, str) or not text.strip():
            return text
        number, end = len(pieces), len(text.rstrip())
        pieces.append(Piece(turn, what))
        if only is not None and number not in only:
            return text
        return f"{text[:end]}\ufdd0{number}\ufdd1{text[end:]}"

    return [_mark_message(message, turn, mark) for turn, message in enumerate(messages)], pieces


def _mark_message(message: Message, turn: int, mark: Callable[[Any, int, str], Any]) -> Message:
    def mark_call(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": mark_call(call["function"])}
        return {**call, "name": mark(call["name"], turn, "a tool call")}

    marked = {**message, "content": mark(message["content"], turn, "content")}
    if keys := [key for key in REASONING_KEYS if message.get(key)]:
        reasoning = mark(message[keys[0]], turn, "the reasoning")
        marked |= {key: reasoning for key in keys if message[key] == message[keys[0]]}
    if "tool_calls" in message:
        marked["tool_calls"] = [mark_call(call) for call in message["tool_calls"]]
    return marked
