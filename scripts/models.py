"""Takes a step of every causal language model on each layout, and writes docs/models.md.

It exits with 1 if any gives a wrong number, or fails without a refusal that names the cause.
"""

import argparse
import collections
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from tests import pool
from tests.model.zoo import LAYOUTS, TYPES, examine

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
COLUMNS = (*LAYOUTS, "packing")
INTRODUCTION = """\
# Models

Every causal language model type of transformers {transformers}, and two multimodal wrappers that
load under other names. `make models` writes this page. [Training](training.md#the-trial) says how a
run decides the same things for its own configuration.

A type's default configuration is shrunk, given random weights, saved by transformers and loaded by
the trainer, which takes one step in fp32 on real CPU processes. **yes** means that the loss, and
each rank's part of every gradient, is within 10⁻⁴ of transformers' with eager attention and experts
on each document alone, as a share of the largest element. **no** is a refusal before the first
step, or for packing a run with one document a row. Letters lead to [the causes](#causes).

| Column | Layout | Types with yes |
|---|---|--:|
| one process | | {counts[one process]} |
| dp | `--dp 2` | {counts[dp]} |
| tp | `--tp 2`, with the share of the shrunken layers' weights that is split | {counts[tp]} |
| ep | `--ep 2`, for the {with_experts} types in transformers' experts registry | {counts[ep]} |
| pp | `--pp 2` | {counts[pp]} |
| cp | `--cp 3` | {counts[cp]} |
| LoRA | `--lora 3 --tp 2 --recompute`, with `--sequence-parallel` if it can | {counts[LoRA]} |
| packing | Two documents a row, in all of the above | {counts[packing]} |

"Slower" lists where the model's own code runs in place of a fast path. Of the {total} types,
{refused} are [refused](#refused).
"""


def examined(model_type):
    try:
        return examine(model_type)
    finally:
        print(model_type, end=" ", flush=True)


def cause_of(text):
    """Without what varies from run to run, or says what to do."""
    text = re.sub(
        r"in a trial, the .* differed from transformers' by \S+\d", "a trial differed", text
    )
    text = re.sub(r"(\w+Error): .*", r"a trial raised \1", text)
    text = re.sub(
        r" (Use --dp or --tp|Use --tp with --sequence-parallel|Leave it out)\.$",
        "",
        text.removeprefix("no: "),
    )
    return re.sub(r"for this [\w-]+", "for it", text).rstrip(".") + "."


def page(rows):
    letters = {}

    def marked(cause):
        index = letters.setdefault(cause_of(cause), len(letters))
        return chr(ord("a") + index % 26) * (1 + index // 26)

    lines = ["| Type | " + " | ".join(COLUMNS) + " | Slower |", "|---" * (len(COLUMNS) + 2) + "|"]
    counts = collections.Counter(dict.fromkeys(COLUMNS, 0))
    for row in (row for row in rows if not row.refusal):
        unpacked = [note for note in row.notes if "--no-pack" in note or "no trial" in note]
        results = row.results | {"packing": "yes" if row.packs else unpacked[0]}
        counts.update(name for name, result in results.items() if result == "yes")
        cells = {n: r if r == "yes" else f"no ({marked(r)})" for n, r in results.items()}
        if cells["tp"] == "yes":
            cells["tp"] += f" {row.split_share:.0%}"
        slower = ", ".join(marked(note) for note in row.notes if note not in unpacked)
        lines.append(
            f"| {row.model_type} | {' | '.join(cells.get(n, '') for n in COLUMNS)} | {slower} |"
        )
    refused = [
        f"| {row.model_type} | {row.refusal.replace('|', '/')} |" for row in rows if row.refusal
    ]
    introduction = INTRODUCTION.format(
        transformers=version("transformers"),
        counts=counts,
        with_experts=sum("ep" in row.results for row in rows),
        total=len(rows),
        refused=len(refused),
    )
    causes = [f"| {marked(cause)} | {cause} |" for cause in list(letters)]
    sections = {
        "Types": lines,
        "Causes": ["| | Cause |", "|---|---|", *causes],
        "Refused": ["| Type | Cause |", "|---|---|", *refused],
    }
    return introduction + "".join(
        f"\n## {t}\n\n" + "\n".join(s) + "\n" for t, s in sections.items()
    )


def close_pool_at_exit():
    """A worker of an executor runs no atexit functions."""
    multiprocessing.util.Finalize(None, pool.close, exitpriority=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="print the rows of these, and write nothing")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, close_pool_at_exit) as executor:
        rows = list(executor.map(examined, options.types or TYPES))
    wrong = [
        f"{row.model_type}, {name}: {result}"
        for row in rows
        for name, result in row.results.items()
        if result.startswith("WRONG")
    ]
    if options.types:
        print("", *rows, sep="\n")
    else:
        PAGE.write_text(page(rows))
    sys.exit("\n".join(["", *wrong]) if wrong else 0)


if __name__ == "__main__":
    main()
