"""Forward plus backward of `attention` on the CPU, beside torch's SDPA on each document alone.

SDPA gets its heads first, and the faster of `enable_gqa` and key heads repeated beforehand. In bf16
it may also widen its operands, if that is faster.
"""

import itertools
from functools import partial

import torch
from torch.nn import functional as F

import shardwise as sw
from benchmarks import harness
from benchmarks.gmm import DTYPES, assert_agree, both_passes

# Lengths, heads, key heads, head size.
SHAPES = [
    ((2048,), 9, 3, 64),
    ((2048,), 8, 8, 64),
    ((2048,), 8, 2, 128),
    ((2048,), 1, 1, 64),
    ((512,), 9, 3, 64),
    ((64,) * 32, 9, 3, 64),
]


def peers(lengths, grad, q, k, v):
    """Documents of one length make a batch, so SDPA needs one call and no mask."""

    def batched(x, repeats=1):
        x = x.detach().unflatten(0, (len(lengths), -1)).transpose(1, 2)
        return x.repeat_interleave(repeats, 1).contiguous()

    def sdpa(dtype, *inputs):
        inputs = (x.to(dtype) for x in inputs)
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True).to(q.dtype)

    dtypes = [torch.float32, *[q.dtype] * harness.torch_is_tuned(q.dtype)]
    forms = itertools.product(dict.fromkeys(dtypes), sorted({1, q.shape[1] // k.shape[1]}))
    for dtype, repeats in forms:
        inputs = [
            x.requires_grad_() for x in (batched(q), batched(k, repeats), batched(v, repeats))
        ]
        yield partial(both_passes, partial(sdpa, dtype), inputs, batched(grad))


def row(shape, dtype_name, rounds):
    lengths, heads, key_heads, size = shape
    torch.manual_seed(0)
    grad, *inputs = (
        torch.randn(sum(lengths), count, size).to(DTYPES[dtype_name])
        for count in (heads, heads, key_heads, key_heads)
    )
    inputs = [x.requires_grad_() for x in inputs]
    ours = partial(both_passes, partial(sw.attention, lengths=lengths), inputs, grad)
    theirs = dict(enumerate(peers(lengths, grad, *inputs)))
    assert_agree({"ours": ours, "sdpa": lambda: [x.transpose(1, 2) for x in theirs[0]()]})
    seconds = harness.take_turns({"ours": ours, **theirs}, rounds)
    best = min((seconds[form] for form in theirs), key=harness.median)
    # Seven products, each over the visible half of the scores.
    gflop = 7 * heads * size * sum(length * (length + 1) for length in lengths) / 1e9
    return {
        "documents x tokens": f"{len(lengths)} x {lengths[0]}",
        "heads, key heads, size": f"{heads}, {key_heads}, {size}",
        "dtype": dtype_name,
        "ours ms": 1e3 * harness.median(seconds["ours"]),
        "SDPA ms": 1e3 * harness.median(best),
        "ours GFLOP/s": gflop / harness.median(seconds["ours"]),
        "ratio": harness.speedup(seconds["ours"], best),
    }


def measure(rounds):
    cases = [*((shape, "fp32") for shape in SHAPES), (SHAPES[0], "bf16")]
    limits = harness.limits()
    return [row(*case, rounds) | limits for case in cases]


def main():
    options = harness.parser(__doc__).parse_args()
    rows = harness.in_new_process(measure, options.rounds, threads=options.threads)
    harness.report({"Causal attention, forward plus backward": rows}, options)


if __name__ == "__main__":
    main()
