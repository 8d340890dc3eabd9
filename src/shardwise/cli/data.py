"""`shardwise data`: see what a model would be trained on."""

import json
import os
import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.options import with_options
from shardwise.data import NO_LOSS, DataOptions, Dataset, load_tokenizer, prepare
from shardwise.data.read.records import printable

_SHOWN_CHARS = 600


@with_options(DataOptions)
def data(
    files: Annotated[list[Path], typer.Argument(help="Data files or folders.")],
    model: Annotated[str, typer.Option(help="The hub name or folder of the model's tokenizer.")],
    show: Annotated[int, typer.Option(min=0, help="How many samples to show.")] = 3,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print input_ids and labels, one sample a line.")
    ] = False,
    **given: Any,
) -> None:
    """Show how data is read and which of its tokens are trained."""
    options = DataOptions(**given)
    tokenizer = load_tokenizer(model)
    dataset = prepare(files, tokenizer, options)
    if as_json:
        print(dataset.report, file=sys.stderr)
        _print_json(dataset)
        return
    _print(str(dataset.report))
    for index in range(min(show, dataset.report.documents)):
        _print_sample(dataset, index, tokenizer)


def _print_json(dataset: Dataset) -> None:
    for index in range(dataset.report.documents):
        ids, labels = dataset.document(index)
        print(json.dumps({"input_ids": ids.tolist(), "labels": labels.tolist()}))


def _print_sample(dataset: Dataset, index: int, tokenizer: Any) -> None:
    """Each run of tokens is labelled in the margin, which no text in the data can imitate."""
    ids, labels = dataset.document(index)
    trained = labels != NO_LOSS
    _print(f"\nSample {index + 1}: {len(ids):,} tokens, {trained.sum():,} trained")
    is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for is_trained, run in groupby(range(len(ids)), key=lambda at: bool(trained[at])):
        text = tokenizer.decode(ids[list(run)].tolist(), clean_up_tokenization_spaces=False)
        if len(text) > _SHOWN_CHARS:
            half, hidden = _SHOWN_CHARS // 2, len(text) - _SHOWN_CHARS
            text = f"{text[:half]} [... {hidden:,} more characters ...] {text[-half:]}"
        for line in printable(text).replace("\n", "\\n\n").removesuffix("\n").split("\n"):
            shown = f"{'trained' if is_trained else '':>9} | {line}"
            _print(typer.style(shown, fg="green") if is_trained and is_coloured else shown)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
