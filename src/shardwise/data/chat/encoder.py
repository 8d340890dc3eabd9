"""Turning samples into documents: at most a row of tokens, and which of them carry loss."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardwise.data.chat.documents import cut_to_a_row, key_of, pieces_of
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
from shardwise.data.samples import Chat, Document, Pair, Sample, Span, Text, Tokens
from shardwise.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Enough for the tokenizer's threads to share, and little enough to hold.
_BATCH_CHARS = 1 << 19
# The last tokens of a text that was cut short may not be those of the whole.
_SPARE_TOKENS = 1000
_USUAL_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS, *MARK_KEYS}


class _Pending(NamedTuple):
    place: str
    text: str
    spans: Sequence[Span] | None  # None for plain text, which is all trained and may be split
    add_start: bool
    add_end: bool
    holes: Sequence[Span] = ()
    tokens: Tokens | None = None  # in place of the text
    key: int = 0
    columns: bytes = b""


class Encoder:
    """Takes samples one by one, and tokenizes them in batches."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: DataOptions, report: Report
    ) -> None:
        self._seq_len = options.seq_len
        self._has_samples = False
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

    def add(self, sample: Sample, place: str, columns: bytes = b"") -> None:
        """Raises BadRow, and then keeps nothing of the sample. Its documents get `columns`."""
        is_pair, first = isinstance(sample, Pair), len(self._pending)
        if self._has_samples and is_pair != self._report.pairs:
            raise BadRow("preference pairs and single examples cannot be trained on together.")
        if isinstance(sample, Pair):
            self._add_pair(sample, place)
        elif isinstance(sample, Chat):
            self._add_chat(sample, place)
        elif isinstance(sample, Tokens):
            self._pending.append(_Pending(place, "", None, True, True, tokens=sample))
            self._pending_chars += len(sample.ids) + 50
        else:
            self._add_texts(sample, place)
        self._has_samples, self._report.pairs = True, is_pair
        # A long text's blocks can be held out one by one.
        whole = None if isinstance(sample, Text) else key_of(sample)
        self._pending[first:] = [
            item._replace(key=whole or key_of(item.text), columns=columns)
            for item in self._pending[first:]
        ]

    def documents(self) -> Iterator[Document]:
        """Those of the samples that were added since the last call."""
        encoded = self._encoded()
        for item, whole in encoded:
            if self._report.pairs:
                yield from cut_to_a_row([whole, next(encoded)[1]], self._report, item.place)
            elif item.spans is None and whole.trained[1:].all():
                self._note_text(len(whole.ids), item)
                yield from pieces_of(whole, self._seq_len)
            else:
                yield from cut_to_a_row([whole], self._report, item.place)
        self._report.added_ids = [id_ for id_ in self._added_ids if self._is_seen[id_]]

    def _note_text(self, size: int, item: _Pending) -> None:
        if item.add_start and (size > self._seq_len or not item.add_end):
            self._report.count("split", item.place)
        if size <= 1 and item.add_start and item.add_end:
            self._report.count("nothing_to_learn", item.place)

    def _encoded(self) -> Iterator[tuple[_Pending, Document]]:
        pending, self._pending, self._pending_chars = self._pending, [], 0
        for batch in _batches(pending):
            texts = [item.text for item in batch if item.spans is None]
            chats = [item.text for item in batch if item.spans is not None]
            # Only masks need the tokens' offsets, which take much of the time.
            of_texts = iter(self._backend.encode_batch_fast(texts, add_special_tokens=False))
            of_chats = iter(self._backend.encode_batch(chats, add_special_tokens=False))
            for item in batch:
                encoding = next(of_texts if item.spans is None else of_chats)
                ids, trained = item.tokens or self._tokens(item, encoding)
                self._is_seen[ids[ids < len(self._is_seen)]] = True
                yield item, Document(ids, trained, item.key, item.columns)

    def _add_texts(self, sample: Text, place: str) -> None:
        if not sample.text.strip() and sample.opens and sample.closes:
            self._report.count("empty", place)
        elif len(sample.text) <= 2 * BLOCK or not (sample.opens and sample.closes):
            self._add_text(sample, place)
        else:
            _check_unicode(sample.text)
            chunks = (sample.text[at : at + BLOCK] for at in range(0, len(sample.text), BLOCK))
            for block in blocks(chunks):
                self._add_text(block, place)

    def _add_text(self, block: Text, place: str) -> None:
        # Only a long run of white space makes a block this large.
        starts = range(0, max(len(block.text), 1), 4 * BLOCK)
        for start in starts:
            opens, closes = block.opens and not start, block.closes and start == starts[-1]
            self._queue(
                _Pending(place, block.text[start : start + starts.step], None, opens, closes)
            )

    def _add_chat(self, chat: Chat, place: str) -> None:
        has_loss = bool(chat.trained or chat.stretches)
        chat = self._adapted(chat, place)
        if not chat.stretches and all(is_blank(chat.messages[turn]) for turn in chat.trained):
            is_empty = has_loss or all(map(is_blank, chat.messages))
            self._report.count("empty" if is_empty else "nothing_to_learn", place)
            return
        for event in self._queue_texts(chat, self._render(chat), place):
            self._report.count(event, place)

    def _add_pair(self, pair: Pair, place: str) -> None:
        chats = [self._adapted(chat, place) for chat in pair]
        sides = [self._render(chat) for chat in chats]
        if any(len(texts) > 1 for texts in sides):
            raise BadRow(
                "the chat template would train an answer's replies apart, but a side of a pair "
                "is one text. End the prompt before the last reply."
            )
        events = set()
        for chat, (rendered,) in zip(chats, sides, strict=True):
            # As in TRL, what the template prints after the last reply is scored too.
            if chat.trained[-1] == len(chat.messages) - 1:
                tail = max(rendered.spans)[0], len(rendered.text)
                rendered = rendered._replace(spans=[*rendered.spans, tail])
            events |= self._queue_texts(chat, [rendered], place)
        for event in events:
            self._report.count(event, place)

    def _masker_for(self, chat: Chat) -> Masker | None:
        return None if chat.is_bare else self._masker

    def _adapted(self, chat: Chat, place: str) -> Chat:
        if masker := self._masker_for(chat):
            return masker.template_for(chat).adapted(chat)
        if (chat.trained or chat.stretches) and not chat.may_be_bare:
            raise UsageError(
                f"{place} is a chat, but the model has no chat template. Give --chat-template a "
                "Jinja file, or the name or folder of a model whose template to use."
            )
        return chat

    def _render(self, chat: Chat) -> list[Rendered]:
        masker = self._masker_for(chat)
        texts = masker.render(chat) if masker else [_joined(chat)]
        for rendered in texts:
            _check_unicode(rendered.text)
        return texts

    def _queue_texts(self, chat: Chat, texts: list[Rendered], place: str) -> set[str]:
        """Returns the events to report."""
        masker = self._masker_for(chat)
        closers = masker.template_for(chat).end_of_turn if masker else []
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
        for rendered in texts if any("tool_calls" in each for each in chat.messages) else ():
            self._stops.add_ends_of_calls(rendered, closers)
        if masker and self._template:
            self._note_template(self._template, chat)
        return {*filter(events.get, events), *(x for each in texts for x in each.events)}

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

    def _tokens(self, item: _Pending, encoding: Any) -> Tokens:
        ids: list[int] = encoding.ids
        has_start = ids[: len(self._start_ids)] == self._start_ids
        start = self._start_ids if item.add_start and not has_start else []
        ending = self._stops.ending_of(item.text) if item.add_end else None
        has_end = ending is not None or self._eos in (None, *ids[-1:])
        end = [self._eos] if item.add_end and not has_end else []
        document = np.array(start + ids + end, dtype=np.int32)
        if item.add_end:
            self._stops.add(self._eos if ending is None else ending)
        trained = np.ones(len(document), dtype=np.bool_)
        if item.spans is not None:
            own = trained_tokens(item.text, encoding.offsets, item.spans, item.holes)
            trained[: len(start)], trained[len(start) : len(start) + len(ids)] = False, own
        # The template printed a BOS, and the sample began with one too.
        doubled = int(len(document) > 2 and document[0] == document[1] == self._bos)
        return Tokens(document[doubled:], trained[doubled:])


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
