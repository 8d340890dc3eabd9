"""Preference pairs, as TRL, LLaMA-Factory, ms-swift and OpenAI write them."""

import os
from typing import Any

from shardwise.data.columns import Columns
from shardwise.data.options import SIDES
from shardwise.data.records import BadRow
from shardwise.data.rows.chats import chat_of, messages_of, prompt_of, spells_messages, turns_of
from shardwise.data.rows.messages import Turn, read_turns
from shardwise.data.rows.values import unpacked
from shardwise.data.samples import Chat, Pair

_NO_PROMPT = "Name its column with --prompt-column."


def read_pair(cells: dict[str, Any], columns: Columns) -> Pair:
    prompt = _prompt(cells, columns)
    chosen, rejected = (_side(cells, columns, side) for side in SIDES)
    if not prompt and not _is_whole(chosen):
        return _from_transcripts(chosen, rejected, cells, columns)
    if _is_whole(chosen) and not _is_whole(rejected):
        rejected = [*chosen[:-1], *rejected]
    elif _is_whole(rejected) and not _is_whole(chosen):
        chosen = [*rejected[:-1], *chosen]
    if _is_whole(chosen):
        shared = _shared_turns(chosen, rejected)
        prompt = _not_repeated(prompt, chosen[:shared], columns) + chosen[:shared]
        chosen, rejected = chosen[shared:], rejected[shared:]
    pair = Pair(*(chat_of(prompt, side, cells, columns) for side in (chosen, rejected)))
    for side, turns, chat in zip(SIDES, (chosen, rejected), pair, strict=True):
        if not turns or _role(turns[0]) != "assistant" or not chat.trained:
            raise BadRow(
                f"expected {columns.used[side]!r} to go on from the pair's prompt with a reply. "
                "The two sides may differ only from an assistant's message on."
            )
    if "repeated" in cells:
        _check_repeats(pair.chosen, cells["repeated"], columns)
    return pair


def _check_repeats(chosen: Chat, cell: Any, columns: Columns) -> None:
    """A chat beside the prompt must not hold a system prompt or turns that would be dropped."""
    name, prompt = columns.used["repeated"], columns.used["prompt"]
    known = {(message["role"], message["content"].strip()) for message in chosen.messages}
    turns = read_turns(cell, repr(name))[:-1] if cell else []
    if any((_role(turn), turn.message["content"].strip()) not in known for turn in turns):
        raise BadRow(
            f"{name!r} has messages that {prompt!r} lacks. Choose one as the prompt, with "
            f"--messages-column {name} or --prompt-column {prompt}."
        )


def _prompt(cells: dict[str, Any], columns: Columns) -> list[Turn]:
    if "messages" in cells:
        turns = messages_of(cells, columns)
        is_answered = turns and _role(turns[-1]) == "assistant"
        # Some sets repeat the chosen side there, for plain fine-tuning.
        if is_answered and turns[-1].message != _side(cells, columns, "chosen")[-1].message:
            raise BadRow(
                f"{columns.used['messages']!r} ends in a reply that is not the chosen one. Let it "
                "end in the prompt."
            )
        return turns[:-1] if is_answered else turns
    if "prompt" not in cells:
        return []
    # OpenAI's prompt is a whole request.
    request = cells["prompt"]
    request = unpacked(request, "the prompt") if spells_messages(request) else request
    if isinstance(request, dict) and request.get("tools") and not cells.get("tools"):
        cells["tools"] = request["tools"]
    turns = prompt_of(cells, columns)
    if turns and _role(turns[-1]) == "assistant" and not _is_whole(_side(cells, columns, "chosen")):
        raise BadRow(
            f"{columns.used['prompt']!r} ends in a reply, so each side would be a second one. To "
            "have it continued, move its text to the start of both sides."
        )
    return turns


def _side(cells: dict[str, Any], columns: Columns, side: str) -> list[Turn]:
    if cells[side] == []:
        raise BadRow(f"{columns.used[side]!r} is an empty list.")
    return turns_of(cells, columns, side, "assistant")


def _role(turn: Turn) -> str:
    return turn.message["role"]


def _is_whole(side: list[Turn]) -> bool:
    return _role(side[0]) != "assistant"


def _shared_turns(chosen: list[Turn], rejected: list[Turn]) -> int:
    """Each side keeps its last message, even if the two are the same."""
    pairs = list(zip(chosen[:-1], rejected[:-1], strict=False))
    return next((n for n, (a, b) in enumerate(pairs) if a.message != b.message), len(pairs))


def _not_repeated(prompt: list[Turn], shared: list[Turn], columns: Columns) -> list[Turn]:
    """What a prompt column adds to sides that are whole chats, such as a system prompt."""
    known = {(_role(turn), turn.message["content"].strip()) for turn in shared}
    added = [turn for turn in prompt if (_role(turn), turn.message["content"].strip()) not in known]
    if added and _role(added[-1]) == "user":
        name = columns.used.get("prompt") or columns.used["messages"]
        raise BadRow(
            f"the two sides are whole chats, but {name!r} is not the prompt that they share. To "
            f"train on them as they are, give --ignore-column {name}."
        )
    return added


def _from_transcripts(
    chosen: list[Turn], rejected: list[Turn], cells: dict[str, Any], columns: Columns
) -> Pair:
    """With no prompt, two texts are whole transcripts, and the prompt is what both begin with."""
    is_text = all(isinstance(cells[side], str) for side in SIDES) and len(chosen + rejected) == 2
    texts = [side[0].message["content"] for side in (chosen, rejected)]
    prompt = os.path.commonprefix(texts).removesuffix(" ")  # noqa: RUF071 (It is text.)
    # Two mere answers may begin with the same letters.
    if not is_text or not prompt.strip() or prompt.strip().isalnum() or cells.get("system"):
        names = " and ".join(repr(columns.used[side]) for side in SIDES)
        raise BadRow(f"{names} have no prompt, in a column or at their start. {_NO_PROMPT}")

    def chat(text: str) -> Chat:
        turns = ("user", prompt), ("assistant", text[len(prompt) :])
        messages = [{"role": role, "content": content} for role, content in turns]
        return Chat(messages, [1], {}, may_be_bare=True, is_bare=True)

    return Pair(*map(chat, texts))
