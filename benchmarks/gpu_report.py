"""How the GPU benchmarks report: each figure as soon as it is measured."""

import json
from importlib.metadata import version

import torch

from benchmarks import harness

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def report(tables, options):
    """{title: an iterable of rows}. A later failure or time limit loses no row that is done."""
    card = "A rehearsal: no figure counts" if options.tiny else torch.cuda.get_device_name()
    libraries = (f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    description, done = ", ".join((card, *libraries)), {}
    try:
        for title, rows in tables.items():
            for row in rows:
                done.setdefault(title, []).append(row)
                if options.json:
                    results = {"machine": description, "tables": done}
                    options.json.write_text(json.dumps(results, indent=2))
    finally:
        harness.report(done, options, description)
