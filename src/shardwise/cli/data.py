"""`shardwise data`: see what a model would be trained on."""

import json
from itertools import groupby
from typing import Annotated, Any, Literal

import typer

from shardwise.cli.options import with_options
from shardwise.console import remark, say
from shardwise.data import NO_LOSS, DataOptions, Dataset, load_tokenizer, prepare
from shardwise.data.options import SIDES

_SHOWN_CHARS = 600


@with_options(DataOptions)
def data(
    files: Annotated[list[str], typer.Argument(help="Files, folders or hub data sets.")],
    model: Annotated[str, typer.Option(help="The hub name or folder of the model's tokenizer.")],
    show: Annotated[int, typer.Option(min=0, help="How many samples to show.")] = 3,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print input_ids and labels, one sample a line.")
    ] = False,
    objective: Annotated[
        Literal["sft", "dpo"], typer.Option(help="dpo reads preference pairs.")
    ] = "sft",
    **given: Any,
) -> None:
    """Show how data is read and which of its tokens are trained."""
    options = DataOptions(**given, objective=objective)
    tokenizer = load_tokenizer(model)
    dataset = prepare(files, tokenizer, options)
    if as_json:
        remark(str(dataset.report))
        _print_json(dataset)
        return
    say(str(dataset.report))
    for index in range(min(show * (1 + dataset.pairs), dataset.report.documents)):
        _print_sample(dataset, index, tokenizer)


def _print_json(dataset: Dataset) -> None:
    for index in range(dataset.report.documents):
        ids, labels = dataset.document(index)
        print(json.dumps({"input_ids": ids.tolist(), "labels": labels.tolist()}))


def _print_sample(dataset: Dataset, index: int, tokenizer: Any) -> None:
    """Each run of tokens is labelled in the margin, which no text in the data can imitate."""
    ids, labels = dataset.document(index)
    trained = labels != NO_LOSS
    name = f"Pair {index // 2 + 1}, {SIDES[index % 2]}" if dataset.pairs else f"Sample {index + 1}"
    say(f"\n{name}: {len(ids):,} tokens, {trained.sum():,} trained")
    for is_trained, run in groupby(range(len(ids)), key=lambda at: bool(trained[at])):
        text = tokenizer.decode(ids[list(run)].tolist(), clean_up_tokenization_spaces=False)
        if len(text) > _SHOWN_CHARS:
            half, hidden = _SHOWN_CHARS // 2, len(text) - _SHOWN_CHARS
            text = f"{text[:half]} [... {hidden:,} more characters ...] {text[-half:]}"
        for line in text.replace("\n", "\\n\n").removesuffix("\n").split("\n"):
            say(f"{'trained' if is_trained else '':>9} | {line}", green=is_trained)
