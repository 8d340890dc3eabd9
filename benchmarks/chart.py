"""Draws docs/performance.png from the JSON files of the gmm and softmax benchmarks."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def bars(panel, title, labels, ratios):
    panel.bar_label(panel.barh(labels, ratios, color="#3b6ea5"), fmt="%.1f", padding=3)
    panel.axvline(1, color="black", linewidth=1)
    panel.set(title=title, xlabel="times as fast, forward plus backward")
    panel.invert_yaxis()
    panel.margins(x=0.1)
    panel.spines[["top", "right"]].set_visible(False)


def rows_with(column, path):
    tables = json.loads(path.read_text())["tables"]
    return [(title, row) for title, rows in tables.items() for row in rows if column in row]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gmm", type=Path)
    parser.add_argument("softmax", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/performance.png"))
    options = parser.parse_args()
    figure = Figure(figsize=(11, 4), dpi=100, layout="constrained")
    left, right = figure.subplots(1, 2)

    gmm = rows_with("vs best", options.gmm)
    labels = [f"{row['shape']}, {'bf16' if 'bf16' in title else 'fp32'}" for title, row in gmm]
    bars(left, "gmm against PyTorch at its best", labels, [row["vs best"] for _, row in gmm])

    softmax = [row for _, row in rows_with("vs compile", options.softmax)]
    labels = [f"{row['shape']} {row['dtype']}, {row['hiding']}" for row in softmax]
    bars(right, "Softmax against torch.compile", labels, [row["vs compile"] for row in softmax])
    figure.savefig(options.out)


if __name__ == "__main__":
    main()
