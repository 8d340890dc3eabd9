"""A picture of a run's loss and expert load."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.train.job.metrics import as_points


def draw(records: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    # The last tenth of the run shows the routing that the exported model has.
    recent = records[-max(len(records) // 10, 1) :]
    loads = [record["expert_load"] for record in recent if record.get("expert_load")]
    figure = Figure(figsize=(11 if loads else 6, 4), dpi=120, layout="constrained")
    panels = figure.subplots(1, 2 if loads else 1, squeeze=False)[0]

    curve = panels[0]
    steps = [point for record in records for point in as_points(record)]
    for key, label, marker in (("loss", "training", ""), ("eval_loss", "validation", "o")):
        if points := [(step, numbers[key]) for step, numbers in steps if key in numbers]:
            curve.plot(*zip(*points, strict=True), label=label, marker=marker, markersize=4)
    curve.set(title="Loss", xlabel="step")
    curve.xaxis.set_major_locator(MaxNLocator(integer=True))
    curve.grid(alpha=0.3)
    curve.legend()

    if loads:
        layers = list(loads[-1])
        counts = np.sum([[load[layer] for layer in layers] for load in loads], axis=0)
        relative = counts / np.maximum(counts.mean(axis=1, keepdims=True), 1e-9)
        image = panels[1].imshow(relative, aspect="auto", vmin=0, interpolation="nearest")
        title = f"Expert load, steps {recent[0]['step']} to {recent[-1]['step']}"
        panels[1].set(title=title, xlabel="expert", ylabel="layer")
        shown = range(0, len(layers), max(len(layers) // 12, 1))
        panels[1].set_yticks(shown, [layers[row] for row in shown])
        panels[1].xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(image, label="tokens, relative to an even share")
    figure.savefig(path)
