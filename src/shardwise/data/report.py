"""What was found in the data, and what became of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

# The events that are counted, and how each is told.
_EVENTS = {
    "skipped": "bad rows skipped",
    "not_example": "rows left out because their label or weight marks them as bad",
    "empty": "empty samples left out",
    "nothing_to_learn": "samples left out with nothing to learn",
    "equal_sides": "pairs whose two sides are the same tokens, and so teach nothing",
    "cut": "samples cut to --seq-len",
    "split": "long texts split",
    "no_prompt": "samples whose first reply answers an empty prompt",
    "rewritten": "chats of whose earlier replies the template leaves a part out",
    "apart": "chats trained a reply at a time, since the template's prompts depend on what follows",
    "trained_prompt": "chats with a mark that puts loss on a prompt",
    "spelled": "rows whose prompt or completion spells out messages, and is read as those",
    "quotes_as_text": "rows whose opening quote was read as text, since each line is a whole row",
    "special_text": "chats that spell out a special token, which is read as that token",
    "no_end_of_turn": "chats with no end-of-turn token, so the model will not learn to stop",
    "plain_end_of_turn": "chats whose end of turn is no token of this tokenizer, so generation "
    "will stop there only if it is given as a stop string",
    "no_template": "prompts joined to their completions with no chat template",
}
_LISTED = 5
_MOST_UNUSED = 100


@dataclass
class Report:
    """`str()` of it is a table for people."""

    seq_len: int
    packs: bool = True
    pairs: bool = False  # Then a row is one pair: two documents, each of at most `seq_len`.
    files: dict[str, str] = field(default_factory=dict)  # each file's type
    passed_over: list[str] = field(default_factory=list)
    shapes: dict[str, int] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    date: str | None = None  # only if the template prints one
    samples: int = 0  # all that were read, including those left out
    documents: int = 0
    rows: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    cut_tokens: int = 0
    lengths: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_EVENTS, 0))
    first_places: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # on files and options
    stop_ids: list[int] = field(default_factory=list)  # the tokens that end what is trained
    added_ids: list[int] = field(default_factory=list)  # the special tokens that occur

    def remark(self, text: str, files: Sequence[Path | str]) -> None:
        if files:
            self.remarks.append(f"{text}: {len(files):,} (first: {files[0]})")

    def note_unused(self, names: Iterable[str]) -> None:
        listed = self.unused_columns
        new = (name for name in names if name not in listed)
        listed += list(islice(new, _MOST_UNUSED - len(listed)))

    def count(self, event: str, place: str) -> None:
        self.counts[event] += 1
        self.first_places.setdefault(event, place)

    def notes(self) -> list[str]:
        """One line for each kind of sample that is not trained on just as it stands."""
        lost = {"cut": f", losing {self.cut_tokens:,} tokens"}
        return self.remarks + [
            f"{text}: {count:,}{lost.get(event, '')} (first: {self.first_places[event]})"
            for event, text in _EVENTS.items()
            if (count := self.counts[event])
        ]

    def __str__(self) -> str:
        filled = self.tokens / max(1, self.rows * self.seq_len)
        trained = self.trained_tokens / max(1, self.tokens)
        rows = f"of {self.seq_len:,} tokens, {filled:.1%} full"
        table = {
            "files": _some([f"{name} ({kind})" for name, kind in self.files.items()]),
            "not read": _some(self.passed_over),
            "shape": ", ".join(f"{shape} ({count:,})" for shape, count in self.shapes.items()),
            "unused": _some([f"column {name!r}" for name in self.unused_columns]),
            "date": self.date and f"{self.date}, which the chat template prints",
            "samples": f"{self.samples:,} read, giving {self.documents:,} documents",
            "tokens": f"{self.tokens:,}, of which {self.trained_tokens:,} ({trained:.0%}) trained",
            "lengths": ", ".join(f"{name} {length:,}" for name, length in self.lengths.items()),
            "rows": f"{self.rows:,} {'pairs' if self.pairs else rows}",
        }
        lines = [f"{name:<9} {value}" for name, value in table.items() if value]
        return "\n".join(lines + [f"{'note':<9} {note}" for note in self.notes()])


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more
