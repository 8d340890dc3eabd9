"""Which characters of a rendered chat carry loss: the replies, each with its end-of-turn token."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from shardwise.data.chat.marking import Marked, MarkedChat
from shardwise.data.chat.template import BLOCK_END, BLOCK_START, Template
from shardwise.data.read.messages import with_arguments
from shardwise.data.read.records import BadRow, brief
from shardwise.data.read.samples import Chat, Message
from shardwise.errors import did_you_mean

Span = tuple[int, int]
_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython", "tool_response")
# Stand-ins that no template trims, escapes or prints of itself.
_REPLY = "7310582946"
_QUESTION: Message = {"role": "user", "content": "6492850137"}
_ANSWER: Message = {"role": "assistant", "content": _REPLY}


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    is_rewritten: bool = False


class Masker:
    def __init__(self, template: Template, chars_in_row: Callable[[str], int]) -> None:
        """`chars_in_row` says how much of a text is kept when it is cut to a row."""
        self._template = template
        self._chars_in_row = chars_in_row

    def render(self, chat: Chat) -> Rendered:
        """The text is exactly the template's. If a reply's place is in doubt, this raises."""
        if any("tool_calls" in message for message in chat.messages) and self._wants_json_text:
            dumps = partial(json.dumps, ensure_ascii=False)
            chat = chat._replace(messages=[with_arguments(each, dumps) for each in chat.messages])
        marked = MarkedChat(self._template, chat)
        spans = self._declared_spans(marked) or list(self._inferred_spans(marked))
        return Rendered(marked.text, spans, marked.is_rewritten)

    @cached_property
    def end_of_turn(self) -> re.Pattern[str] | None:
        """What the template closes replies with, which may differ for the last one."""
        _, earlier, last = self._probe([_QUESTION, _ANSWER] * 2)
        if not last.strip():
            return None
        tokenizer = self._template.tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        special = any_of([token for token in added if token.strip()])
        # Where the vocabulary has no token for the template's ending, it is plain text.
        if not (found := special.search(last)):
            return any_of([last.strip()])
        # Some close with several tokens in a row, of which it is the last that stops generation.
        run = re.compile(f"(?:{special.pattern})+").match(last, found.start())
        before, eos, _ = (run or found)[0].partition(str(tokenizer.eos_token))
        if (eos or before == last.strip()) and earlier.lstrip().startswith(before + eos):
            return any_of([before + eos])
        closers = [found[0]]
        if found := special.search(earlier.partition(_QUESTION["content"])[0]):
            closers.append(found[0])
        return any_of(closers)

    @cached_property
    def _prompt_opens_reply(self) -> bool:
        """False for a template that heads its replies, but ignores `add_generation_prompt`."""
        prompt = self._template.render([_QUESTION], {}, prompt=True)
        if prompt != self._template.render([_QUESTION], {}):
            return True
        return prompt.rstrip() == self._probe([_QUESTION, _ANSWER])[0].rstrip()

    @cached_property
    def _wants_json_text(self) -> bool:
        """Whether a call's arguments come out as JSON only if they go in as JSON, in a string."""

        def rendered(arguments: object) -> str:
            function = {"name": "f", "arguments": arguments}
            calls = [{"id": _REPLY[:9], "type": "function", "function": function}]
            reply = {"role": "assistant", "content": "", "tool_calls": calls}
            try:
                return self._template.render([_QUESTION, reply], {})
            except BadRow:
                return ""

        arguments = {"a": _REPLY}
        text, from_object = json.dumps(arguments), rendered(arguments)
        # Such a template fails on an object, or prints it as Python does.
        return (not from_object or str(arguments) in from_object) and text in rendered(text)

    def _probe(self, messages: list[Message]) -> list[str]:
        """What the template prints before, between and after the replies."""
        replies = sum(message is _ANSWER for message in messages)
        try:
            parts = self._template.render(messages, {}).split(_REPLY)
        except BadRow:
            system = {"role": "system", "content": "-"}
            parts = self._template.render([system, *messages], {}).split(_REPLY)
        if len(parts) != replies + 1:
            raise BadRow("the chat template does not print each reply once. Give another.")
        return parts

    def check_roles(self, chat: Chat) -> None:
        """Many templates print any role, so a misspelt "assistant" would silently lose its loss."""
        for number, message in enumerate(chat.messages, 1):
            role = message["role"]
            if role not in _ROLES and not re.search(
                f"==\\s*['\"]{re.escape(role)}['\"]", self._template.text
            ):
                raise BadRow(
                    f"message {number} has the role {brief(role)}. Expected system, user, "
                    f"assistant or tool.{did_you_mean(role, _ROLES)}"
                )

    def _declared_spans(self, marked: MarkedChat) -> list[Span] | None:
        """The template's own `{% generation %}` blocks, if it has one for each reply."""
        if not self._template.has_blocks:
            return None
        chat = marked.chat
        shown = self._template.render(chat.messages, chat.variables, show_blocks=True)
        parts = re.split(f"[{BLOCK_START}{BLOCK_END}]", shown)
        replies = [turn for turn, item in enumerate(chat.messages) if item["role"] == "assistant"]
        if "".join(parts) != marked.text or len(parts) != 2 * len(replies) + 1:
            return None
        spans, end = {}, 0
        for turn, before, block in zip(replies, parts[::2], parts[1::2], strict=False):
            start = end + len(before)
            end = start + len(block)
            spans[turn] = start, self._with_end_of_turn(marked.text, end)
        return [spans[turn] for turn in chat.trained]

    def _with_end_of_turn(self, text: str, end: int) -> int:
        """Some templates close their block just before the end-of-turn token."""
        found = self.end_of_turn.search(text, end) if self.end_of_turn else None
        return found.end() if found and not text[end : found.start()].strip() else end

    def _inferred_spans(self, marked: MarkedChat) -> Iterator[Span]:
        # Each reply costs a rendering of all before it, so stop where a long chat will be cut.
        is_long = len(marked.chat.trained) > 16
        kept = self._chars_in_row(marked.text) if is_long else len(marked.text)
        previous_end = 0
        for turn in marked.chat.trained:
            if previous_end > kept:
                return
            start = self._start(marked, turn)
            end = None if start is None else self._end(marked, turn, start)
            if (
                start is None
                or end is None
                or not previous_end <= start <= end
                or not _holds_only(marked, turn, start, end)
            ):
                raise BadRow(
                    f"cannot tell where the chat template puts message {turn + 1}. Give a "
                    "--chat-template with {% generation %} and {% endgeneration %} around replies."
                )
            yield start, end
            previous_end = end

    def _start(self, marked: MarkedChat, turn: int) -> int | None:
        """Where the model would take over: after the prompt that the earlier messages make."""
        before = marked.messages[:turn]
        if before and self._prompt_opens_reply:
            start = marked.whole.end_of(marked.render(before, prompt=True))
            if start is not None:
                return start
        # The prompt holds something that finished replies do not, such as an opened <think>.
        rendering = marked.render([*before, _ANSWER, _QUESTION])
        header, found, _ = rendering.text.partition(_REPLY)
        return marked.whole.end_of(Marked(header, rendering.places)) if found else None

    def _end(self, marked: MarkedChat, turn: int, start: int) -> int | None:
        message = marked.chat.messages[turn]
        own = [
            next((place for place in places if place >= start), start)
            for number, places in marked.whole.places.items()
            if marked.pieces[number].turn == turn
        ]
        # A mark says where text ends, but not where a tool call's arguments do.
        if "tool_calls" in message or not self.end_of_turn or (message["content"] and not own):
            through = marked.render(marked.messages[: turn + 1])
            end = marked.whole.end_of(through._replace(text=through.text.rstrip()))
            if end is not None:
                return max(start, end)
        found = self.end_of_turn and self.end_of_turn.search(marked.text, max([start, *own]))
        return found.end() if found else None


def _holds_only(marked: MarkedChat, turn: int, start: int, end: int) -> bool:
    """Whether the span takes in all of this message's pieces, and no other message's."""
    return all(
        any(start < place <= end for place in places) == (marked.pieces[number].turn == turn)
        for number, places in marked.whole.places.items()
    )


def any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
