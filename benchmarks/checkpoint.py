"""Time and peak memory of `shardwise reshard` against `cp -r`, on Mixtral-shaped checkpoints.

    python -m benchmarks.checkpoint [--size 1 10] [--files 1000] [--rounds 3] [--folder DIR]

Each command is a process of its own, so its time includes importing torch. A conversion ends with
its files on the disk and `cp -r` does not, so the copy is timed both without and with `sync`;
the ratio is to the time without. The 10 GB model has Mixtral-8x7B's widths, and its fused experts
are tensors of 1.9 GB. It needs 21 GB of disk.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = {
    1: {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 5,
        "vocab_size": 32000,
    },
    10: {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 3,
        "vocab_size": 80000,
    },
}
TINY = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 128}
OPEN_FILES = 32
RESHARD = (sys.executable, "-m", "shardwise", "reshard")
# Each conversion's output is the next one's source.
CHAIN = [
    "--to megatron --tp 2 --ep 2 --etp 1",
    "--to megatron --tp 8",
    "--to megatron-dist",
    "--to nemo --tp 2",
    "--to hf",
]


def write_source(folder, sizes):
    """Random bf16 weights with fused experts. Runs apart, so that this process stays small."""
    import torch

    from shardwise.checkpoint.engine.lazy import CHUNK_ELEMENTS, Leaf
    from shardwise.checkpoint.engine.output import write_files
    from shardwise.checkpoint.hf import classes as hf_classes
    from shardwise.checkpoint.hf import folder as hf
    from shardwise.checkpoint.model import Model, Options
    from shardwise.checkpoint.settings import Settings

    class Noise(Leaf):
        values = torch.randn(2 * CHUNK_ELEMENTS).bfloat16()

        def __init__(self, shape):
            self.shape, self.dtype = shape, torch.bfloat16

        def fill(self, box, out):
            start = hash((id(self), box)) % CHUNK_ELEMENTS
            out.copy_(self.values[start : start + box.numel].view(box.shape))

    config = {"model_type": "mixtral", "num_attention_heads": 32, **sizes}
    architecture = hf_classes.read_config(Settings(config, "config"))
    rows = sizes["vocab_size"]
    tensors = {name: Noise(shape) for name, shape in architecture.shapes(rows).items()}
    model = Model("hf", folder, architecture, tensors, rows, settings={"hf": config})
    plan = hf.plan(model, Options(experts="fused"))
    write_files({folder / name: content for name, content in plan.files.items()})


def run(*command):
    """Seconds, and the peak resident memory in bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed: {errors.decode()}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()


def files_in(path):
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def warm(path):
    """Both sides start with the source in the page cache, as far as it fits."""
    subprocess.run(["cat", *files_in(path)], stdout=subprocess.DEVNULL, check=True)


def measure(source, target, flags, rounds):
    """Medians of the copy, the copy with its sync, and the conversion; and the latter's memory."""
    times, peak = [], 0
    for _ in range(rounds):
        remove(target)
        warm(source)
        copied, _ = run("cp", "-r", source, target)
        synced, _ = run("sync")
        remove(target)
        warm(source)
        seconds, memory = run(*RESHARD, source, target, *flags)
        times.append((copied, copied + synced, seconds))
        peak = max(peak, memory)
    return *map(statistics.median, zip(*times, strict=True)), peak


def new_source(folder, sizes):
    source = Path(folder, "source")
    writer = multiprocessing.Process(target=write_source, args=(source, sizes))
    writer.start()
    writer.join()
    return source


def gigabytes(path):
    return sum(file.stat().st_size for file in files_in(path)) / 1e9


def compare_with_copy(folder, size, rounds):
    source = new_source(folder, SIZES[size])
    for step, flags in enumerate(CHAIN):
        target = Path(folder, str(step))
        copied, synced, seconds, peak = measure(source, target, flags.split(), rounds)
        print(
            f"| `{flags}` | {gigabytes(source):.1f} | {gigabytes(target):.1f} | {copied:.1f} s | "
            f"{synced:.1f} s | {seconds:.1f} s | {seconds / copied:.2f} | {peak / 2**20:.0f} MiB |",
            flush=True,
        )
        remove(source)
        source = target


def time_rank_files(folder, count):
    """A file for each expert, with at most OPEN_FILES open."""
    source = new_source(folder, {**TINY, "num_local_experts": count})
    limited = ("sh", "-c", f'ulimit -n {OPEN_FILES}; exec "$@"', "sh", *RESHARD)
    split, _ = run(*limited, source, Path(folder, "split"), "--to", "megatron", "--ep", str(count))
    merge, _ = run(*limited, Path(folder, "split"), Path(folder, "merged"))
    print(f"| {count} | {split:.1f} s | {merge:.1f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--files", type=int, nargs="*", default=[2, 500, 1000, 2000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    print("| Conversion | GB in | GB out | `cp -r` | with `sync` | `reshard` | Ratio | Peak RSS |")
    print("|---" * 8 + "|")
    for size in options.size:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            compare_with_copy(folder, size, options.rounds)
    print(f"\n| Rank files, {OPEN_FILES} descriptors | Split | Merge |\n|---|---|---|")
    for count in options.files:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            time_rank_files(folder, count)


if __name__ == "__main__":
    main()
