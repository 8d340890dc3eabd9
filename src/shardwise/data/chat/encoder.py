"""Turning samples into documents: at most a row of tokens, and which of them carry loss."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.data.chat.masks import Masker, Rendered
from shardwise.data.chat.offsets import trained_tokens
from shardwise.data.chat.probes import any_of
from shardwise.data.chat.stops import Stops
from shardwise.data.chat.template import Template
from shardwise.data.chat.tokenizer import find_template
from shardwise.data.options import DataOptions
from shardwise.data.read.plain_file import BLOCK, blocks
from shardwise.data.records import BadRow
from shardwise.data.report import Report
from shardwise.data.rows.marks import MARK_KEYS
from shardwise.data.rows.messages import REASONING_KEYS, is_blank
from shardwise.data.samples import Chat, Span, Text
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Enough for the tokenizer's threads to share, and little enough to hold.
_BATCH_CHARS = 1 << 19
# The last tokens of a text that was cut short may not be those of the whole.
_SPARE_TOKENS = 1000
_USUAL_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS, *MARK_KEYS}


class Document(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # never the first token, which nothing predicts


class _Pending(NamedTuple):
    place: str
    text: str
    spans: Sequence[Span] | None  # None for plain text, which is all trained and may be split
    add_start: bool
    add_end: bool
    holes: Sequence[Span] = ()


class Encoder:
    """Takes samples one by one, and tokenizes them in batches."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: DataOptions, report: Report
    ) -> None:
        self._seq_len = options.seq_len
        self._report = report
        self._backend = _backend_of(tokenizer)
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        probe = self._backend.encode("a")
        self._start_ids: list[int] = probe.ids[: probe.sequence_ids.index(0)]
        added = tokenizer.added_tokens_decoder.values()
        self._special_text = any_of([token.content for token in added if token.special])
        source = find_template(tokenizer, options.chat_template)
        self._template = Template(tokenizer, source, options) if source else None
        self._masker = Masker(self._template, self._chars_in_row) if self._template else None
        self._special_tokens = tokenizer.special_tokens_map
        self._added_ids = sorted(tokenizer.added_tokens_decoder)
        self._stops = Stops(tokenizer, self._masker, report.stop_ids)
        self._pending: list[_Pending] = []
        self._pending_chars = 0
        self.has_rendered = False
        self._is_seen = np.zeros(max(self._backend.get_vocab().values()) + 1, np.bool_)

    def identity(self) -> str:
        """All that decides the tokens, beside the data and the options."""
        template = self._template and (self._template.text, self._template.date)
        return json.dumps([self._backend.to_str(), self._special_tokens, template], default=str)

    @property
    def is_full(self) -> bool:
        return self._pending_chars >= _BATCH_CHARS

    def add(self, sample: Text | Chat, place: str) -> None:
        """Raises BadRow, and then keeps nothing of the sample."""
        if isinstance(sample, Chat):
            self._add_chat(sample, place)
        elif not sample.text.strip() and sample.opens and sample.closes:
            self._report.count("empty", place)
        elif len(sample.text) <= 2 * BLOCK or not (sample.opens and sample.closes):
            self._add_text(sample, place)
        else:
            _check_unicode(sample.text)
            chunks = (sample.text[at : at + BLOCK] for at in range(0, len(sample.text), BLOCK))
            for block in blocks(chunks):
                self._add_text(block, place)

    def documents(self) -> Iterator[Document]:
        """Those of the samples that were added since the last call."""
        pending, self._pending, self._pending_chars = self._pending, [], 0
        for batch in _batches(pending):
            texts = [item.text for item in batch if item.spans is None]
            chats = [item.text for item in batch if item.spans is not None]
            # Only masks need the tokens' offsets, which take much of the time.
            of_texts = iter(self._backend.encode_batch_fast(texts, add_special_tokens=False))
            of_chats = iter(self._backend.encode_batch(chats, add_special_tokens=False))
            for item in batch:
                if item.spans is None:
                    yield from self._split(self._document(item, next(of_texts)), item)
                else:
                    yield from self._cut(self._document(item, next(of_chats)), item)
        self._report.added_ids = [id_ for id_ in self._added_ids if self._is_seen[id_]]

    def _add_text(self, block: Text, place: str) -> None:
        # Only a long run of white space makes a block this large.
        starts = range(0, max(len(block.text), 1), 4 * BLOCK)
        for start in starts:
            opens, closes = block.opens and not start, block.closes and start == starts[-1]
            self._queue(
                _Pending(place, block.text[start : start + starts.step], None, opens, closes)
            )

    def _add_chat(self, chat: Chat, place: str) -> None:
        masker, has_loss = self._masker, bool(chat.trained or chat.stretches)
        if has_loss and masker is None and not chat.is_pair:
            raise UsageError(
                f"{place} is a chat, but the model has no chat template. Give --chat-template a "
                "Jinja file, or the name or folder of a model whose template to use."
            )
        chat = masker.template_for(chat).adapted(chat) if masker else chat
        if not chat.stretches and all(is_blank(chat.messages[turn]) for turn in chat.trained):
            is_empty = has_loss or all(map(is_blank, chat.messages))
            self._report.count("empty" if is_empty else "nothing_to_learn", place)
            return
        texts = masker.render(chat) if masker else [_joined(chat)]
        closers = masker.template_for(chat).end_of_turn if masker else []
        for rendered in texts:
            _check_unicode(rendered.text)
        for rendered in texts:
            self._queue_chat(rendered, place, is_bare=masker is None)
        is_plain = closers and not self._stops.add_end_of_turn(closers[0])
        events = {
            "no_template": masker is None,
            "spelled": chat.is_spelled,
            "no_end_of_turn": masker and not closers,
            "plain_end_of_turn": is_plain,
            "no_prompt": all(map(is_blank, chat.messages[: min(chat.trained, default=None)])),
            "special_text": any(self._special_text.search(m["content"]) for m in chat.messages),
        }
        for event in {*filter(events.get, events), *(x for each in texts for x in each.events)}:
            self._report.count(event, place)
        for rendered in texts if any("tool_calls" in each for each in chat.messages) else ():
            self._stops.add_ends_of_calls(rendered, closers)
        if self._template:
            self._note_template(self._template, chat)

    def _note_template(self, template: Template, chat: Chat) -> None:
        # A label is a mark only if it is true or false.
        pairs = (pair for message in chat.messages for pair in message.items())
        fields = {k for k, v in pairs if k != "label" or not isinstance(v, bool)} - _USUAL_FIELDS
        for column, names in (("messages", fields), ("chat_template_kwargs", {*chat.variables})):
            self._report.note_unused(f"{column}.{name}" for name in sorted(names - template.words))
        self._report.date = template.date.isoformat() if template.date else None
        self.has_rendered = True

    def _queue_chat(self, rendered: Rendered, place: str, is_bare: bool) -> None:
        """Of a long text, only the tokens that will be kept get offsets. The rest are counted."""
        text = rendered.text
        size = len(text) if len(text) <= 2 * BLOCK else self._enough_for_a_row(text)
        for block in blocks(text[at : at + BLOCK] for at in range(size, len(text), BLOCK)):
            for at in range(0, len(block.text), 4 * BLOCK):
                self._report.cut_tokens += self._count(block.text[at : at + 4 * BLOCK])
        add_end = is_bare and size >= len(text)
        self._queue(_Pending(place, text[:size], rendered.spans, is_bare, add_end, rendered.holes))

    def _enough_for_a_row(self, text: str) -> int:
        wanted = self._seq_len + _SPARE_TOKENS
        size = 8 * wanted
        while size < len(text) and self._count(text[:size]) < wanted:
            size *= 2
        return size

    def _count(self, text: str) -> int:
        return len(self._backend.encode_batch_fast([text], add_special_tokens=False)[0])

    def _chars_in_row(self, text: str) -> int:
        _check_unicode(text)
        head = text[: self._enough_for_a_row(text)]
        encoding = self._backend.encode(head, add_special_tokens=False)
        beyond = encoding.token_to_chars(self._seq_len + 1)
        return beyond[1] if beyond else len(text)

    def _queue(self, item: _Pending) -> None:
        _check_unicode(item.text)
        self._pending.append(item)
        # A short sample costs more memory than its characters do.
        self._pending_chars += len(item.text) + 50

    def _document(self, item: _Pending, encoding: Any) -> Document:
        ids: list[int] = encoding.ids
        has_start = ids[: len(self._start_ids)] == self._start_ids
        start = self._start_ids if item.add_start and not has_start else []
        ending = self._stops.ending_of(item.text) if item.add_end else None
        has_end = ending is not None or self._eos in (None, *ids[-1:])
        end = [self._eos] if item.add_end and not has_end else []
        document = np.array(start + ids + end, dtype=np.int32)
        self._is_seen[document] = True
        if item.add_end:
            self._stops.add(self._eos if ending is None else ending)
        trained = np.ones(len(document), dtype=np.bool_)
        if item.spans is not None:
            own = trained_tokens(item.text, encoding.offsets, item.spans, item.holes)
            trained[: len(start)], trained[len(start) : len(start) + len(ids)] = False, own
        # The template printed a BOS, and the sample began with one too.
        doubled = int(len(document) > 2 and document[0] == document[1] == self._bos)
        return Document(document[doubled:], trained[doubled:])

    def _split(self, whole: Document, item: _Pending) -> Iterator[Document]:
        size = len(whole.ids)
        if item.add_start and (size > self._seq_len or not item.add_end):
            self._report.count("split", item.place)
        if size == 1 and item.add_start and item.add_end:
            self._report.count("nothing_to_learn", item.place)
        starts = list(range(0, size, self._seq_len))
        # A last piece of one token would have nothing to learn.
        if len(starts) > 1 and starts[-1] == size - 1 and self._seq_len > 2:
            starts[-1] -= 1
        for start, stop in zip(starts, [*starts[1:], size], strict=False):
            if stop - start > 1:
                whole.trained[start] = False
                yield Document(whole.ids[start:stop], whole.trained[start:stop])

    def _cut(self, whole: Document, item: _Pending) -> Iterator[Document]:
        whole.trained[:1] = False
        kept = Document(whole.ids[: self._seq_len], whole.trained[: self._seq_len])
        if len(whole.ids) > self._seq_len:
            self._report.count("cut", item.place)
            self._report.cut_tokens += len(whole.ids) - self._seq_len
        if kept.trained.any():
            yield kept
        else:
            self._report.count("nothing_to_learn", item.place)


def _backend_of(tokenizer: PreTrainedTokenizerBase) -> Any:
    """A copy of the Rust tokenizer, without any truncation or padding that it was saved with."""
    from tokenizers import Tokenizer

    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"The tokenizer, a {type(tokenizer).__name__}, cannot say which characters each token "
            "stands for, which loss masks need. Use a model folder that has a tokenizer.json."
        )
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return backend


def _batches(pending: list[_Pending]) -> Iterator[list[_Pending]]:
    start = chars = 0
    for stop, item in enumerate(pending, 1):
        chars += len(item.text)
        if chars >= 2 * _BATCH_CHARS or stop == len(pending):
            yield pending[start:stop]
            start, chars = stop, 0


def _joined(chat: Chat) -> Rendered:
    prompt, completion = (message["content"] for message in chat.messages)
    others = (
        message.get(key) for message in chat.messages for key in ("tool_calls", *REASONING_KEYS)
    )
    if any(others) or any(map(chat.variables.get, ("tools", "documents"))):
        raise BadRow("with no chat template, its tools, calls or reasoning would be dropped.")
    size, text = len(prompt), prompt + completion
    spans = [(each.start, each.stop) for each in chat.stretches if each.turn == 0]
    holes = [(size + each.start, size + each.stop) for each in chat.stretches if each.turn]
    return Rendered(text, spans + [(size, len(text))] * bool(chat.trained), holes)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"the text holds {text[error.start]!a}, which is half of a character, as is left when "
            "an emoji is cut in two. Remove it."
        ) from None
