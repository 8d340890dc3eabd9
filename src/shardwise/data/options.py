"""The options that decide which tokens a set of files becomes."""

import datetime
import json
from dataclasses import dataclass
from typing import Any, Literal

from shardwise.errors import UsageError
from shardwise.options import check_ranges, option

FileType = Literal["json", "csv", "text", "parquet"]
SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class DataOptions:
    seq_len: int = option(
        1024, "Tokens in a row. Longer text is split; longer chats are cut.", least=2, most=1 << 24
    )
    pack: bool = option(True, "Put several documents in a row. They never see each other.")
    text_column: str | None = option(None, "The column of plain text.")
    messages_column: str | None = option(None, "The column of chat messages.")
    prompt_column: str | None = option(None, "The column of prompts, which carry no loss.")
    input_column: str | None = option(None, "A column to append to the prompt.")
    completion_column: str | None = option(None, "The column of answers to the prompts.")
    system_column: str | None = option(None, "The column of system prompts.")
    chosen_column: str | None = option(None, "The column of preferred answers.")
    rejected_column: str | None = option(None, "The column of the answers that they beat.")
    ignore_column: tuple[str, ...] = option(
        (), "A column to read as if it were absent, such as label or images. Repeatable."
    )
    chat_template: str | None = option(
        None,
        "A Jinja file, or a model whose chat template to use in place of the tokenizer's. "
        "'none' joins prompt and completion as they are.",
    )
    template_option: tuple[str, ...] = option(
        (), "NAME=VALUE for the chat template, such as enable_thinking=false. Repeatable."
    )
    date: str | None = option(None, "The YYYY-MM-DD that a template prints as today's date.")
    file_type: FileType | None = option(None, "How to read files, whatever their names end in.")
    encoding: str | None = option(None, "The encoding of files that are not Unicode, e.g. cp1252.")
    text_unit: Literal["file", "paragraph", "line"] = option(
        "file", "What one document of a plain text file is."
    )
    skip_bad_rows: bool = option(False, "Count and skip rows that cannot be used.")
    max_record_mb: int = option(
        16, "Refuse a record of more than this many million characters.", least=1, most=2000
    )
    objective: Literal["sft", "dpo", "own"] = "sft"
    """sft reads examples, and dpo pairs. One's own takes either, with the rows' other columns."""

    def __post_init__(self) -> None:
        check_ranges(self)
        self._check_columns()
        self._check_encoding()
        self.template_variables()
        self.today()

    @property
    def max_record_chars(self) -> int:
        return self.max_record_mb * 1_000_000

    @property
    def named_columns(self) -> dict[str, str]:
        """From the part of a sample to the column that a flag names for it."""
        parts = ("text", "messages", "prompt", "input", "completion", "system", *SIDES)
        return {part: name for part in parts if (name := getattr(self, f"{part}_column"))}

    def today(self) -> datetime.date:
        if self.date is None:
            return datetime.date.today()
        try:
            return datetime.date.fromisoformat(self.date)
        except ValueError:
            raise UsageError(f"--date is {self.date!r}, but must be like 2025-01-31.") from None

    def template_variables(self) -> dict[str, Any]:
        """`template_option`, parsed. A value is JSON where it can be, and otherwise a string."""
        variables = {}
        for given in self.template_option:
            name, equals, value = (part.strip() for part in given.partition("="))
            if not equals or not name.isidentifier():
                raise UsageError(f"--template-option is {given!r}, but must be NAME=VALUE.")
            variables[name] = _parse_value(name, value)
        return variables

    def _check_columns(self) -> None:
        pair = self.prompt_column or self.input_column or self.completion_column
        if sum(map(bool, (self.text_column, self.messages_column, pair))) > 1:
            raise UsageError(
                "The column options name more than one shape of data. Give only --text-column, "
                "only --messages-column, or only --prompt-column with --completion-column."
            )
        has_sides = self.chosen_column or self.rejected_column
        if has_sides and (self.text_column or self.completion_column):
            raise UsageError(
                "--chosen-column and --rejected-column are a pair's answers, so leave out "
                "--text-column and --completion-column."
            )

    def _check_encoding(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f"--encoding is {self.encoding!r}, but must be a name such as cp1252 or shift_jis."
            ) from None


def _parse_value(name: str, value: str) -> Any:
    # Left a string, "False" would be true.
    is_constant = value.lower() in ("true", "false", "null")
    try:
        return json.loads(value.lower() if is_constant else value)
    except (ValueError, RecursionError) as error:
        if value.startswith(("{", "[")):
            raise UsageError(f"--template-option {name} is not valid JSON: {error}.") from None
        return value
