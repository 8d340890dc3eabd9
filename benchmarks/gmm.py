"""Grouped matmul beside PyTorch's: forward plus backward, decoding, and dense layers.

"Fresh memory" is ours when no freed result can be recycled.
"""

import itertools

import torch
import torch.nn.functional as F

import shardwise as sw
from benchmarks import harness
from shardwise.ops import dense, memory

# Groups, rows, k, n.
SHAPES = {
    "granite": (32, 4096, 1024, 1024),
    "wide": (8, 1024, 1024, 3584),
    "small": (32, 512, 1024, 1024),
    "fine": (128, 2048, 1024, 768),
}
# Where the lead is least, or where blocks and threads divide the work badly.
EXTREMES = {
    "few, tall groups": (2, 2048, 2048, 1024),
    "odd sizes": (7, 2001, 1000, 1100),
    "low rank": (32, 4096, 1024, 16),
    "tiny": (8, 256, 64, 64),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PARTS = ("fp32", "bf16", "extremes", "decoding", "dense")


def uneven_sizes(groups, rows):
    """As a router leaves them: the busiest group has several times the mean."""
    popularity = (0.5 * torch.randn(groups)).exp()
    return torch.multinomial(popularity, rows, replacement=True).bincount(minlength=groups)


def widening_loop(lhs, rhs, grad, sizes):
    """Forward and backward by hand, with each group's operands widened once to fp32."""
    out, grad_lhs, grad_rhs = torch.empty_like(grad), torch.empty_like(lhs), torch.empty_like(rhs)
    spans = [slice(*ends) for ends in itertools.pairwise([0, *sizes.cumsum(0).tolist()])]
    for rows, weight in zip(spans, rhs, strict=True):
        out[rows] = lhs[rows].float() @ weight.float()
    for rows, weight, grad_weight in zip(spans, rhs, grad_rhs, strict=True):
        incoming = grad[rows].float()
        grad_lhs[rows] = incoming @ weight.float().T
        grad_weight.copy_(lhs[rows].float().T @ incoming)
    return out, grad_lhs, grad_rhs


def both_passes(function, inputs, grad):
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def assert_agree(contenders):
    ours, *peers = (function() for function in contenders.values())
    for mine, theirs in itertools.chain(*(zip(ours, peer, strict=True) for peer in peers)):
        tolerance = 1e-4 if mine.dtype == torch.float32 else 2e-2
        allowed = tolerance * theirs.max()
        # In pieces: whole temporaries would take longer than the benchmark.
        pieces = zip(mine.flatten().split(2**18), theirs.flatten().split(2**18), strict=True)
        assert all((a - b).abs().max() <= allowed for a, b in pieces)


def time_training(shape, dtype, rounds):
    torch.manual_seed(0)
    groups, m, k, n = shape
    sizes = uneven_sizes(groups, m)
    ends = sizes.cumsum(0).int()
    lhs, rhs, grad = (torch.randn(s).to(dtype) for s in [(m, k), (groups, k, n), (m, n)])
    inputs = [t.detach().requires_grad_() for t in (lhs, rhs)]
    contenders = {"ours": lambda: both_passes(lambda *ts: sw.gmm(*ts, sizes), inputs, grad)}
    if harness.torch_is_tuned(dtype):
        contenders["grouped_mm"] = lambda: both_passes(
            lambda *ts: F.grouped_mm(*ts, offs=ends), inputs, grad
        )
    if dtype != torch.float32:
        contenders["widening loop"] = lambda: widening_loop(lhs, rhs, grad, sizes)
    assert_agree(contenders)

    def on_fresh_memory():
        memory.release()
        contenders["ours"]()

    return harness.take_turns({**contenders, "fresh": on_fresh_memory}, rounds)


def time_shapes(dtype, rounds):
    return [time_training(shape, dtype, rounds) for shape in SHAPES.values()]


def training_rows(dtype, options):
    default_runs, best_runs = (
        harness.in_new_process(
            time_shapes, dtype, options.rounds, threads=options.threads, allocator=allocator
        )
        for allocator in (harness.DEFAULT, harness.BEST)
    )
    limits = harness.limits(dtype)
    for (name, shape), default, best in zip(SHAPES.items(), default_runs, best_runs, strict=True):
        _, m, k, n = shape
        gflop = 6 * m * k * n / 1e9
        peer = min(best.keys() - {"ours", "fresh"}, key=lambda name: harness.median(best[name]))
        yield {
            "shape": name,
            "peer": peer,
            "peer, default": gflop / harness.median(default[peer]),
            "peer, best": gflop / harness.median(best[peer]),
            "ours, default": gflop / harness.median(default["ours"]),
            "ours": gflop / harness.median(best["ours"]),
            "vs default": harness.speedup(default["ours"], default[peer]),
            "vs best": harness.speedup(best["ours"], best[peer]),
            "vs best, fresh memory": harness.speedup(best["fresh"], best[peer]),
            **limits,
        }


def extreme_row(name, rounds):
    seconds = time_training(EXTREMES[name], torch.float32, 3 * rounds)
    _, m, k, n = EXTREMES[name]
    return {
        "shape": name,
        "ours, ms": 1e3 * harness.median(seconds["ours"]),
        "ours, GFLOP/s": 6 * m * k * n / harness.median(seconds["ours"]) / 1e9,
        "vs grouped_mm": harness.speedup(seconds["ours"], seconds["grouped_mm"]),
    }


def extreme_rows(rounds):
    limits = harness.limits()
    return [{**extreme_row(name, rounds), **limits} for name in EXTREMES]


def decoding_row(name, transpose_rhs, rounds):
    groups, _, k, n = SHAPES["fine"]
    lhs, sizes = torch.randn(groups, k).to(DTYPES[name]), torch.ones(groups, dtype=torch.int64)
    rhs = torch.randn((groups, n, k) if transpose_rhs else (groups, k, n)).to(DTYPES[name])
    contenders = {
        "ours": lambda: sw.gmm(lhs, rhs, sizes, transpose_rhs=transpose_rhs),
        "read": harness.read_once(rhs),
    }
    seconds = harness.take_turns(contenders, 3 * rounds)
    return {
        "dtype": name,
        "weights": "[g, n, k]" if transpose_rhs else "[g, k, n]",
        "reading them once": rhs.nbytes / harness.median(seconds["read"]) / 1e9,
        "ours": rhs.nbytes / harness.median(seconds["ours"]) / 1e9,
        "share": harness.speedup(seconds["ours"], seconds["read"]),
    }


def decoding_rows(rounds):
    cases = itertools.product(("fp32", "bf16"), (False, True))
    return [decoding_row(name, transpose_rhs, rounds) for name, transpose_rhs in cases]


def dense_row(name, n, rounds):
    dtype, k = DTYPES[name], 1024
    chosen = dense.is_faster("cpu", dtype)
    m = 512 if harness.torch_is_tuned(dtype) else 32
    inputs = [torch.randn(s).to(dtype).requires_grad_() for s in [(m, k), (n, k)]]
    grad = torch.randn(m, n).to(dtype)
    contenders = {
        "ours": lambda: both_passes(dense.linear, inputs, grad),
        "torch": lambda: both_passes(F.linear, inputs, grad),
    }
    assert_agree(contenders)
    seconds = harness.take_turns(contenders, rounds)
    return {
        "dtype": name,
        "tokens": m,
        "outputs": n,
        **{who: 6 * m * k * n / harness.median(times) / 1e9 for who, times in seconds.items()},
        "vs torch": harness.speedup(seconds["ours"], seconds["torch"]),
        "the trainer uses": "ours" if chosen else "torch",
    }


def dense_rows(rounds):
    layers = [*((name, 1024) for name in DTYPES), ("fp32", 49155)]
    return [dense_row(name, outputs, rounds) for name, outputs in layers]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tables = {}
    for part in options.only:
        if part in DTYPES:
            title = f"gmm forward plus backward in {part}, GFLOP/s"
            tables[title] = list(training_rows(DTYPES[part], options))
            continue
        title, measure = {
            "extremes": ("gmm forward plus backward in fp32, on other shapes", extreme_rows),
            "decoding": ("gmm with one row a group, GB/s of weights", decoding_rows),
            "dense": ("A dense layer with 1024 inputs, forward plus backward, GFLOP/s", dense_rows),
        }[part]
        tables[title] = harness.in_new_process(measure, options.rounds, threads=options.threads)
    harness.report(tables, options)


if __name__ == "__main__":
    main()
