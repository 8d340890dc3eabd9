"""The memory that a long row takes on the fullest process, with and without `--cp`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

RUN = "--model HuggingFaceTB/SmolLM2-135M --batch 1 --steps 2 --device cpu"
SHORT, LONG = 64, 4096


def run(cp, seq_len):
    """The peak resident bytes, and the losses."""
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "data.jsonl"), Path(folder, "out")
        data.write_text(json.dumps({"text": " ".join(map(str, range(LONG)))}))
        flags = f"{RUN} --cp {cp} --seq-len {seq_len}".split()
        words = ["train", *flags, "--data", data, "--out", out]
        subprocess.run([sys.executable, "-m", "shardwise", *words], check=True, capture_output=True)
        steps = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    return steps[-1]["peak_memory_bytes"], [step["loss"] for step in steps]


def main():
    print(f"| `--cp` | Peak GB | Less that at {SHORT} tokens | Share | Difference in loss |")
    print("|--:" * 5 + "|")
    alone = None
    for cp in (1, 2, 4):
        peak, losses = run(cp, LONG)
        added = peak - run(cp, SHORT)[0]
        alone = alone or (added, losses)
        worst = max(abs(a / b - 1) for a, b in zip(losses, alone[1], strict=True))
        sizes = f"{peak / 1e9:.1f} | {added / 1e9:.2f} | {added / alone[0]:.2f}"
        print(f"| {cp} | {sizes} | {worst:.0e} |", flush=True)


if __name__ == "__main__":
    main()
