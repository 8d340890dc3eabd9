"""Trains a small Mixtral on two processes, talks to it, and resumes a run on another layout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

OUT = Path("runs/demo")
CONFIG = "examples/tiny-mixtral.toml"


def train(name, *flags):
    # Two processes need two GPUs, and layouts agree this closely only in fp32.
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    arguments = ["train", CONFIG, "--out", str(OUT / name), *flags]
    arguments += ["--device", device, "--dtype", "fp32"]
    print("\n$ shardwise", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "shardwise", *arguments], check=True)
    lines = (OUT / name / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def ask(folder, question):
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=80)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    os.chdir(Path(__file__).resolve().parent.parent)
    shutil.rmtree(OUT, ignore_errors=True)
    whole = train("whole", "--ep", "2")
    train("resumed", "--ep", "2", "--stop-at", "5")
    resumed = train("resumed", "--tp", "2", "--stop-at", "10")

    print("\nstep  --ep 2 throughout  --ep 2, then --tp 2 from step 6")
    pairs = list(zip(whole, resumed, strict=False))
    for step, (expected, loss) in enumerate(pairs, 1):
        print(f"{step:4}  {expected:17.6f}  {loss:.6f}")
    worst = max(abs(loss / expected - 1) for expected, loss in pairs)
    print(f"The largest relative difference is {worst:.1e}.")
    print(f"\nThe loss went from {whole[0]:.2f} to {whole[-1]:.2f}. The export, in transformers:")
    print("> Who are you?", ask(OUT / "whole" / "model", "Who are you?"), sep="\n")
    if worst > 1e-4 or whole[-1] > whole[0] / 2:
        sys.exit("The layouts disagree, or the loss did not fall.")


if __name__ == "__main__":
    main()
