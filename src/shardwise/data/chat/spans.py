"""Where the replies lie in a rendered chat, each with its end-of-turn token."""

import re

from shardwise.data.chat.marking import Marked, MarkedChat
from shardwise.data.chat.probes import ANSWER, QUESTION, REPLY
from shardwise.data.chat.template import BLOCK_END, BLOCK_START
from shardwise.data.records import BadRow
from shardwise.data.samples import Span


def declared_spans(marked: MarkedChat) -> dict[int, Span]:
    """By turn, the template's own `{% generation %}` blocks, if it has one for each reply."""
    template, chat = marked.template, marked.chat
    if not template.template.has_blocks:
        return {}
    shown = template.render(chat.messages, chat.variables, show_blocks=True)
    parts = re.split(f"[{BLOCK_START}{BLOCK_END}]", shown)
    replies = [turn for turn, item in enumerate(chat.messages) if item["role"] == "assistant"]
    if "".join(parts) != marked.text or len(parts) != 2 * len(replies) + 1:
        return {}
    spans, end = {}, 0
    for turn, before, block in zip(replies, parts[::2], parts[1::2], strict=False):
        start = end + len(before)
        end = start + len(block)
        # Some templates close their block just before the end-of-turn token.
        found = template.find_end_of_turn(marked.text, end)
        is_next = found and not marked.text[end : found.start()].strip()
        spans[turn] = start, found.end() if found and is_next else end
    return spans


def inferred_span(marked: MarkedChat, turn: int, prompt: Marked | None, after: int = 0) -> Span:
    """From where the model would take over, which is after `prompt` if the chat goes on from it."""
    start = marked.whole.end_of(prompt) if prompt else None
    if start is None:
        # The prompt holds something that finished replies do not, such as an opened <think>.
        rendering = marked.render([*marked.messages[:turn], ANSWER, QUESTION])
        header, found, _ = rendering.text.partition(REPLY)
        start = marked.whole.end_of(Marked(header, rendering.places)) if found else None
    end = None if start is None else _end(marked, turn, start)
    if start is None or end is None or not after <= start <= end:
        raise _in_doubt(turn)
    # The span takes in all of this message's pieces, and no other message's.
    for number, places in marked.whole.places.items():
        if any(start < place <= end for place in places) != (marked.pieces[number].turn == turn):
            raise _in_doubt(turn)
    return start, end


def _end(marked: MarkedChat, turn: int, start: int) -> int | None:
    template, message = marked.template, marked.chat.messages[turn]
    own = [
        next((place for place in places if place >= start), start)
        for number, places in marked.whole.places.items()
        if marked.pieces[number].turn == turn
    ]
    # A mark says where text ends, but not where a tool call's arguments do.
    if "tool_calls" in message or not template.end_of_turn or (message["content"] and not own):
        through = marked.render(marked.messages[: turn + 1])
        end = marked.whole.end_of(through._replace(text=through.text.rstrip()))
        if end is not None:
            return max(start, end)
    found = template.find_end_of_turn(marked.text, max([start, *own]))
    return found.end() if found else None


def _in_doubt(turn: int) -> BadRow:
    return BadRow(
        f"cannot tell where the chat template puts message {turn + 1}. Give a --chat-template "
        "with {% generation %} and {% endgeneration %} around replies."
    )
