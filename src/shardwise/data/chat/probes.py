"""What a template does and what it expects, found by rendering stand-ins with it."""

import json
import re
from functools import cached_property
from typing import Any

from shardwise.data.chat.template import Template
from shardwise.data.records import BadRow, brief
from shardwise.data.rows.messages import REASONING_KEYS
from shardwise.data.rows.tools import with_functions
from shardwise.data.samples import Chat, Message
from shardwise.errors import did_you_mean

_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
# Stand-ins that no template trims, escapes or prints of itself.
REPLY, _NAME = "7310582946", "f4086291753"
QUESTION: Message = {"role": "user", "content": "6492850137"}
ANSWER: Message = {"role": "assistant", "content": REPLY}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_FUNCTION = {"name": "f", "description": "F.", "parameters": _SCHEMA | {"required": ["a"]}}


class ProbedTemplate:
    """A template for chats with tools, or for those without: it may be another for each."""

    def __init__(self, template: Template, has_tools: bool) -> None:
        self.template, self._has_tools = template, has_tools
        self._variables: dict[str, Any] = {}

    def adapted(self, chat: Chat) -> Chat:
        """With the roles and the key for reasoning that this template knows."""
        # A template may fail without the variables that its chats have.
        self._variables = {k: v for k, v in chat.variables.items() if k != "tools"}
        messages = [self._adapted(each, number) for number, each in enumerate(chat.messages, 1)]
        given = [key for key in REASONING_KEYS if key not in self._reasoning_keys]
        stretches = tuple(
            each._replace(field=self._reasoning_keys[0]) if each.field in given else each
            for each in chat.stretches
        )
        return chat._replace(messages=messages, stretches=stretches)

    def _adapted(self, message: Message, number: int) -> Message:
        role, known = message["role"], self._reasoning_keys
        if role not in _ROLES and not re.search(
            f"==\\s*['\"]{re.escape(role)}['\"]", self.template.text
        ):
            # Many templates print any role, so a misspelt "assistant" would silently lose its loss.
            if role != "tool_response":
                raise BadRow(
                    f"message {number} has the role {brief(role)}. Expected system, user, "
                    f"assistant or tool.{did_you_mean(role, _ROLES)}"
                )
            message = {**message, "role": "tool"}
        given = next((key for key in REASONING_KEYS if message.get(key)), None)
        if given and isinstance(message[given], str) and not any(map(message.get, known)):
            message = {**message, known[0]: message[given]}
        return message

    @cached_property
    def _reasoning_keys(self) -> tuple[str, ...]:
        read = (key for key in REASONING_KEYS if re.search(rf"[.'\"]{key}\b", self.template.text))
        return tuple(read) or REASONING_KEYS

    def render(self, messages: list[Message], variables: dict[str, Any], **how: bool) -> str:
        """As `Template.render`, with tools and their calls in the form that it prints properly."""
        if any("tool_calls" in message for message in messages):
            messages = [_in_form(message, *self._form_of_calls) for message in messages]
        if variables.get("tools") and self._wants_flat_tools:
            variables = {**variables, "tools": [x.get("function", x) for x in variables["tools"]]}
        return self.template.render(messages, variables, **how)

    @cached_property
    def end_of_turn(self) -> list[str]:
        """What the template closes the last reply with, and then any other closer of replies."""
        _, earlier, last = self._around_replies([QUESTION, ANSWER] * 2)
        tokenizer = self.template.tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        special = any_of([token for token in added if token.strip()])
        # Where the vocabulary has no token for the template's ending, it is plain text.
        if not (found := special.search(last)):
            return [last.strip()] if last.strip() else []
        # Some close with several tokens in a row, of which it is the last that stops generation.
        run = re.compile(f"(?:{special.pattern})+").match(last, found.start())
        before, eos, _ = (run or found)[0].partition(str(tokenizer.eos_token))
        if (eos or before == last.strip()) and earlier.lstrip().startswith(before + eos):
            return [before + eos]
        other = special.search(earlier.partition(QUESTION["content"])[0])
        return [found[0], *([other[0]] if other else [])]

    def find_end_of_turn(self, text: str, start: int) -> re.Match[str] | None:
        return any_of(self.end_of_turn).search(text, start)

    @cached_property
    def prompt_opens_reply(self) -> bool:
        """False for a template that heads its replies, but ignores `add_generation_prompt`."""
        prompt = self._probe([QUESTION], prompt=True)
        if prompt != self._probe([QUESTION]):
            return True
        return prompt.rstrip() == self._around_replies([QUESTION, ANSWER])[0].rstrip()

    @cached_property
    def _wants_flat_tools(self) -> bool:
        function = _FUNCTION | {"name": _NAME}
        wrapped, flat = (
            _NAME in self._attempt([QUESTION], self._variables | {"tools": [tool]})
            for tool in ({"type": "function", "function": function}, function)
        )
        return flat and not wrapped

    @cached_property
    def _form_of_calls(self) -> tuple[bool, bool]:
        """Whether calls must go in without their wrapper, and their arguments as JSON text."""
        arguments = {"a": REPLY}
        function = {"name": _NAME, "arguments": arguments}
        calls = [{"id": REPLY[:9], "type": "function", "function": function}]
        reply = {"role": "assistant", "content": "", "tool_calls": calls}
        for is_flat in (False, True):
            from_object, from_text = (
                self._attempt([QUESTION, _in_form(reply, is_flat, as_text)], self._stand_ins)
                for as_text in (False, True)
            )
            if _NAME in from_object + from_text:
                # A template that needs text fails on an object, or prints it as Python does.
                is_wrong = not from_object or str(arguments) in from_object
                return is_flat, is_wrong and json.dumps(arguments) in from_text
        return False, False

    @property
    def _stand_ins(self) -> dict[str, Any]:
        if not self._has_tools:
            return self._variables
        tool = _FUNCTION if self._wants_flat_tools else {"type": "function", "function": _FUNCTION}
        return self._variables | {"tools": [tool]}

    def _attempt(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return self.template.render(messages, variables)
        except BadRow:
            return ""

    def _probe(self, messages: list[Message], *, prompt: bool = False) -> str:
        try:
            return self.template.render(messages, self._stand_ins, prompt=prompt)
        except BadRow:
            system = {"role": "system", "content": "-"}
            return self.template.render([system, *messages], self._stand_ins, prompt=prompt)

    def _around_replies(self, messages: list[Message]) -> list[str]:
        """What the template prints before, between and after the replies."""
        parts = self._probe(messages).split(REPLY)
        if len(parts) != sum(message is ANSWER for message in messages) + 1:
            raise BadRow("the chat template does not print each reply once. Give another.")
        return parts


def _in_form(message: Message, is_flat: bool, as_text: bool) -> Message:
    if as_text:
        message = with_functions(
            message, lambda f: f | {"arguments": json.dumps(f["arguments"], ensure_ascii=False)}
        )
    if is_flat and "tool_calls" in message:
        return {**message, "tool_calls": [x | x["function"] for x in message["tool_calls"]]}
    return message


def any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
