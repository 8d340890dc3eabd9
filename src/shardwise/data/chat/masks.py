"""A chat as text, and which of its characters carry loss.

Each trained reply follows the very prompt that inference would give it. For most templates the
whole chat's rendering has that property. A reply for which it does not becomes a text of its own.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardwise.data.chat.marking import Marked, MarkedChat
from shardwise.data.chat.omissions import Omissions
from shardwise.data.chat.probes import ProbedTemplate
from shardwise.data.chat.spans import declared_spans, inferred_span
from shardwise.data.chat.template import Template
from shardwise.data.records import BadRow
from shardwise.data.rows.messages import REASONING_KEYS
from shardwise.data.samples import Chat, Message, Span

MOST_REPLIES = 2000
"""In one row. Each costs a rendering of all that comes before it."""
_FEW_MESSAGES = 32
_REASONING_TAG = re.compile(r"<(/?)([\w:]*(?:think|thought|reason)\w*)>\s*\Z")


class Rendered(NamedTuple):
    text: str
    spans: Sequence[Span]
    holes: Sequence[Span] = ()  # in the spans, without loss
    events: Sequence[str] = ()  # for the report


class Masker:
    def __init__(self, template: Template, chars_in_row: Callable[[str], int]) -> None:
        """`chars_in_row` says how much of a text is kept when it is cut to a row."""
        self._probed = {has: ProbedTemplate(template, has) for has in (False, True)}
        self._chars_in_row = chars_in_row

    def template_for(self, chat: Chat | None) -> ProbedTemplate:
        return self._probed[bool(chat and chat.variables.get("tools"))]

    def render(self, chat: Chat) -> list[Rendered]:
        """Of an adapted chat. If a reply's place is in doubt, this raises."""
        template = self.template_for(chat)
        text = template.render(chat.messages, chat.variables)
        kept = self._up_to_cut(template, chat, text)
        if len(kept.trained) > MOST_REPLIES:
            raise BadRow(f"the chat is over the limit of {MOST_REPLIES:,} replies in a row.")
        marked = MarkedChat(template, kept, text if kept is chat else None)
        declared, spans, apart = declared_spans(marked), dict[int, Span](), list[int]()
        for turn in kept.trained:
            prompt = _prompt(marked, turn)
            if prompt and not marked.text.startswith(prompt.text):
                apart.append(turn)
            else:
                _, after = next(reversed(spans.values()), (0, 0))
                spans[turn] = declared.get(turn) or inferred_span(marked, turn, prompt, after)
        if apart:
            # A later prompt shows what the whole leaves out of these, so it must be learned too.
            lost = (x for n, x in enumerate(marked.pieces) if n not in marked.whole.places)
            apart = sorted({*apart, *(piece.turn for piece in lost if piece.turn in spans)})
            spans = {turn: span for turn, span in spans.items() if turn not in apart}
        texts = [_on_its_own(template, kept.through(turn), apart) for turn in apart]
        prompts = sorted({x.turn for x in kept.stretches if x.turn not in kept.trained})
        if spans or prompts or not apart:
            is_rewritten = Omissions(marked, set(apart)).check()
            holes = [
                x for turn, span in spans.items() for x in marked.locate(turn, marked.text, span)
            ]
            more = [x for turn in prompts for x in marked.locate(turn, marked.text, (0, len(text)))]
            events = ["rewritten"] * is_rewritten + ["trained_prompt"] * bool(more)
            texts.append(Rendered(text, [*spans.values(), *more], holes, events))
        return texts

    def _up_to_cut(self, template: ProbedTemplate, chat: Chat, text: str) -> Chat:
        """A long chat, without the messages that make no difference to its row."""
        if len(chat.messages) <= _FEW_MESSAGES or (size := self._chars_in_row(text)) == len(text):
            return chat

        def fills_row(turn: int) -> bool:
            return template.render(chat.messages[: turn + 1], chat.variables).startswith(
                text[:size]
            )

        replies = [turn for turn, each in enumerate(chat.messages) if each["role"] == "assistant"]
        enough = 8
        while enough < len(replies) and not fills_row(replies[enough]):
            enough *= 2
        last = bisect_left(replies[:enough], True, key=fills_row)
        return chat.through(replies[last]) if last < len(replies) else chat


def _prompt(marked: MarkedChat, turn: int) -> Marked | None:
    if turn and marked.template.prompt_opens_reply:
        return marked.render(marked.messages[:turn], prompt=True)
    return None


def _on_its_own(template: ProbedTemplate, chat: Chat, apart: list[int]) -> Rendered:
    """The prompt that the earlier messages make, and then the last one as the template has it."""
    *before, reply = chat.messages
    turn, marked = len(before), MarkedChat(template, chat)
    prompt, marked_prompt = (
        template.render(before, chat.variables, prompt=True),
        _prompt(marked, turn),
    )
    start, end = inferred_span(marked, turn, marked_prompt)
    body, checked = marked.text[start:end], marked
    tag = _REASONING_TAG.search(prompt[-100:])
    if tag and marked_prompt and marked.whole.end_of(marked_prompt) is None:
        body, rest = _after_reasoning_tag(tag, body, reply, turn)
        checked = MarkedChat(template, chat._replace(messages=[*before, rest]))
    Omissions(checked, set(apart) - {turn}, has_own_prompt=True).check()
    text, span = prompt + body, (len(prompt), len(prompt) + len(body))
    holes = list(marked.locate(turn, text, span, len(text) - end))
    return Rendered(text, [span], holes, ["apart"])


def _after_reasoning_tag(
    tag: re.Match[str], body: str, reply: Message, turn: int
) -> tuple[str, Message]:
    """What the model writes after a prompt that ends in `tag`, and the template's share of it.

    Such templates often print no reasoning at all, not even the last reply's.
    """
    opener, closer = f"<{tag[2]}>", f"</{tag[2]}>"
    thought, has_closer, answer = reply["content"].rpartition(closer)
    thought = thought.lstrip().removeprefix(opener).lstrip()
    in_field = next(filter(None, map(reply.get, REASONING_KEYS)), "")
    if tag[1] and (thought or in_field):
        raise BadRow(
            f"message {turn + 1} has reasoning, but the chat template's prompt closes {opener} "
            "before it. Turn that off, as with --template-option enable_thinking=true."
        )
    if closer in body:
        left = body.partition(closer)[2] if tag[1] else body.lstrip().removeprefix(opener)
        return left.lstrip(), reply
    if tag[1]:
        return body, reply
    if has_closer:
        gap = answer[: len(answer) - len(answer.lstrip())]
        return thought + closer + gap + body.lstrip(), reply | {"content": answer}
    same = {key for key in REASONING_KEYS if reply.get(key) == in_field}
    rest = {key: value for key, value in reply.items() if key not in same}
    return f"{str(in_field).strip()}\n{closer}\n\n{body}", rest
