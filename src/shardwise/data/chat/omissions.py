"""Refusing a chat of which the template would leave something out."""

import contextlib
from collections.abc import Collection
from functools import partial
from typing import Any, NoReturn

from shardwise.data.chat.marking import Marked, MarkedChat, each_shown
from shardwise.data.records import BadRow, brief
from shardwise.data.rows.messages import REASONING_KEYS
from shardwise.data.rows.tools import name_of, with_functions
from shardwise.data.samples import Message

# Digits, which no template escapes, whether it prints JSON, XML or Python.
_ARGUMENT = "5820394716{:06d}"
_NAMES = {"content": "content", "tool_calls": "a tool call"}
# Fields in which one tool or another keeps a message's words, and which few templates know.
_REASONING_FORMS = ("reasoning_details", "thinking_blocks")
_OTHER_FIELDS = ("refusal", "tool_plan", "function_calls", "tools", "functions", *_REASONING_FORMS)


class Omissions:
    """Leaving out an earlier reply's reasoning is by design: the model never sees it again.

    The turns in `elsewhere` are trained in other documents. With `has_own_prompt`, the last reply
    will follow the prompt that the messages before it make, so what that prompt shows counts too.
    """

    def __init__(
        self, marked: MarkedChat, elsewhere: Collection[int], *, has_own_prompt: bool = False
    ) -> None:
        self._marked, self._chat = marked, marked.chat
        self._elsewhere, self._has_own_prompt = elsewhere, has_own_prompt
        self._is_rewritten = False

    def check(self) -> bool:
        """Raises BadRow, or says whether a part of an earlier reply is left out."""
        self._check_variables()
        self._check_pieces()
        self._check_other_fields()
        self._check_arguments()
        return self._is_rewritten

    def _render(self, messages: list[Message], **variables: Any) -> str:
        render = partial(self._marked.template.render, variables=self._chat.variables | variables)
        prompt = render(messages[:-1], prompt=True) if self._has_own_prompt else ""
        return prompt + render(messages)

    def _check_variables(self) -> None:
        for name in filter(self._chat.variables.get, ("tools", "documents")):
            text, without = self._render(self._chat.messages), None
            with contextlib.suppress(BadRow):
                without = self._render(self._chat.messages, **{name: None})
            if text == without:
                _refuse(repr(name))
            for tool in map(name_of, self._chat.variables[name]) if name == "tools" else ():
                if tool and not all(each_shown(str(tool), text)):
                    _refuse(f"{brief(tool)} of 'tools'")

    def _check_pieces(self) -> None:
        marked, messages = self._marked, self._marked.with_all_marks
        whole = marked.whole_with_all_marks
        if self._has_own_prompt:
            whole = Marked.parse(self._render(messages))
        for number, (turn, fields) in enumerate(marked.pieces):
            if turn in self._elsewhere or self._shows(whole, number):
                continue
            role = messages[turn]["role"]
            later = (
                reply for reply in sorted(self._elsewhere) if reply > turn and role != "assistant"
            )
            if any(self._shows(marked.render(messages[:at], prompt=True), number) for at in later):
                continue
            if role != "assistant" or not self._shows(marked.render(messages[: turn + 1]), number):
                what = _NAMES.get(fields[0], "the reasoning")
                _refuse(f"{what} of message {turn + 1} (role {brief(role)})")
            self._is_rewritten = True

    def _shows(self, rendering: Marked, number: int) -> bool:
        turn, fields = self._marked.pieces[number]
        message = self._chat.messages[turn]
        if number not in rendering.places:
            return False
        if message["role"] != "assistant" or fields != ("content",):
            return True
        content, end = message["content"], rendering.places[number][-1]
        is_whole = rendering.text.endswith(content.strip(), 0, end)
        return is_whole or all(each_shown(content, rendering.text[:end]))

    def _check_other_fields(self) -> None:
        messages, variables = self._chat.messages, self._chat.variables
        render = partial(self._marked.template.render, variables=variables)
        for turn, message in enumerate(messages):
            for key in filter(message.get, _OTHER_FIELDS):
                if key in _REASONING_FORMS and any(map(message.get, REASONING_KEYS)):
                    continue
                without = {name: value for name, value in message.items() if name != key}
                if render([*messages[:turn], without]) == render(messages[: turn + 1]):
                    _refuse(f"{key!r} of message {turn + 1}")

    def _check_arguments(self) -> None:
        """A mark cannot be put in a number, so each argument is swapped for a stand-in."""
        stand_ins: dict[str, tuple[int, str]] = {}

        def stand_in(turn: int, what: str) -> str:
            text = _ARGUMENT.format(len(stand_ins))
            stand_ins[text] = turn, what
            return text

        def swap(turn: int, function: dict[str, Any]) -> dict[str, Any]:
            if not isinstance(given := function["arguments"], dict):
                return function | {"arguments": stand_in(turn, "the arguments")}
            swapped = {key: stand_in(turn, f"the argument {brief(key)}") for key in given}
            return function | {"arguments": swapped}

        messages = [
            with_functions(message, partial(swap, turn))
            for turn, message in enumerate(self._chat.messages)
        ]
        whole = self._render(messages) if stand_ins else ""
        for text, (turn, what) in stand_ins.items():
            if text in whole or turn in self._elsewhere:
                continue
            if text not in self._marked.render(messages[: turn + 1]).text:
                _refuse(f"{what} of a tool call in message {turn + 1}")
            self._is_rewritten = True


def _refuse(what: str) -> NoReturn:
    raise BadRow(
        f"the chat template would drop {what}. Give a --chat-template that shows it, or change "
        "the data."
    )
