"""How far a layout's losses are from one process's, on a real model."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

RUN = "--model HuggingFaceTB/SmolLM2-135M-Instruct --seq-len 256 --batch 2 --steps 6"
DATA = Path(__file__).parents[1] / "examples/chat.jsonl"
LAYOUTS = ("--dp 2", "--tp 2", "--pp 2")


def losses(flags):
    with tempfile.TemporaryDirectory() as out:
        words = ["train", *RUN.split(), *flags.split(), "--data", DATA, "--out", out]
        subprocess.run([sys.executable, "-m", "shardwise", *words], check=True, capture_output=True)
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def main():
    print("| dtype | " + " | ".join(f"`{layout}`" for layout in LAYOUTS) + " |")
    print("|---" + "|--:" * len(LAYOUTS) + "|")
    for dtype in ("fp32", "bf16"):
        alone = losses(f"--dtype {dtype}")
        worst = (
            max(abs(a / b - 1) for a, b in zip(losses(f"--dtype {dtype} {x}"), alone, strict=True))
            for x in LAYOUTS
        )
        print(f"| {dtype} | " + " | ".join(f"{each:.0e}" for each in worst) + " |", flush=True)


if __name__ == "__main__":
    main()
