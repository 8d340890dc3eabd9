"""What a save of 2 GB costs a run, in the background and with --no-background-save.

Both are whole runs, watched from a callback. A stall is the time from one step's end to the next
one's start. The first save counts like any other.
"""

import contextlib
import io
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import LlamaConfig

import shardwise as sw
from benchmarks import harness
from shardwise.checkpoint import Piece, write_rank
from shardwise.layout import Part
from shardwise.train.job.checkpoints.snapshot import Snapshot

CONFIG = LlamaConfig(
    vocab_size=263,
    hidden_size=768,
    intermediate_size=2048,
    num_hidden_layers=24,
    num_attention_heads=12,
)
EVERY = 6


def watched_run(folder, background, options):
    """For each step: when it ended, its seconds, and the newest checkpoint that was whole then."""
    out, steps = folder / f"background-{background}", []

    def note(record):
        saved = max((int(path.name[5:]) for path in out.glob("checkpoints/step-*")), default=0)
        steps.append((time.perf_counter(), record["seconds"], saved))

    last = EVERY * (options.rounds + 1)
    with contextlib.redirect_stdout(io.StringIO()):
        sw.train(
            model=folder / "config.json",
            data=[{"text": "abcdefg " * 4000}],
            out=out,
            seq_len=options.tokens,
            batch=options.dp,
            dp=options.dp,
            steps=last + 1,
            stop_at=last,
            save_every=EVERY,
            background_save=background,
            callbacks=[note],
        )
    files = out.glob(f"checkpoints/step-*0{last}/*.safetensors")
    return steps, sum(file.stat().st_size for file in files)


def row_of(steps, size, background):
    ends, seconds, saved = ([None, *column] for column in zip(*steps, strict=True))
    saves = range(EVERY, len(steps), EVERY)
    stalls = [ends[n + 1] - ends[n] - seconds[n + 1] for n in saves]
    # The step after a save, and those that began before the checkpoint was whole.
    after = [[m for m in range(n + 1, n + EVERY) if m == n + 1 or saved[m - 1] < n] for n in saves]
    usual = harness.median([ends[n] - ends[n - 1] for n in saves])
    return {
        "save": "background" if background else "blocking",
        "GB": size / 1e9,
        "stall, ms": 1e3 * harness.median(stalls),
        "longest stall, ms": 1e3 * max(stalls),
        "usual step, ms": 1e3 * usual,
        "steps beside or after it, ms": 1e3
        * harness.median([seconds[n] for n in itertools.chain(*after)]),
        "lost in all, ms": 1e3
        * harness.median([ends[n + EVERY - 1] - ends[n] - (EVERY - 1) * usual for n in saves]),
    }


def host_bound_row(folder):
    """Tiny ops that each give up the GIL, as launching a GPU's kernels does, beside a write."""
    weight, x = torch.randn(500_000), torch.ones(1)
    pieces = [Piece(str(n), Part.whole(weight.shape), weight) for n in range(1000)]

    def gaps(goes_on):
        times = [time.perf_counter()]
        while goes_on():
            x.add_(1)
            times.append(time.perf_counter())
        return torch.tensor(times, dtype=torch.float64).diff()

    with contextlib.closing(Snapshot(pieces, x.device)) as snapshot, ThreadPoolExecutor() as pool:
        jobs = (write_rank, folder, 0, snapshot.take(pieces)), (time.sleep, 1)
        beside, alone = (gaps(lambda f=pool.submit(*job): not f.done()) for job in jobs)  # noqa: B008
    return {
        "time over that alone": float(beside.mean() / alone.mean()),
        "longest wait, ms": 1e3 * float(beside.max()),
        "longest wait alone, ms": 1e3 * float(alone.max()),
    }


def main():
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=5)
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128, help="in each rank's step")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        CONFIG.save_pretrained(folder := Path(name))
        rows = [row_of(*watched_run(folder, mode, options), mode) for mode in (False, True)]
        tables = {"A save": rows, "A host-bound loop beside the write": [host_bound_row(folder)]}
    harness.report(tables, options)


if __name__ == "__main__":
    main()
