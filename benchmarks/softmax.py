"""Forward plus backward of scaled_softmax, beside eager PyTorch, torch.compile and a copy.

Everything runs under tcmalloc with huge pages, which the peers are much slower without. For an AVX2
machine's figures, set SHARDWISE_CPU_ISA=avx2, ATEN_CPU_CAPABILITY=avx2 and a new
TORCHINDUCTOR_CACHE_DIR. "Fresh memory" is our time when no freed result can be recycled.
"""

import itertools
from functools import partial

import torch
from transformers import LlamaConfig, LlamaModel

import shardwise as sw
from benchmarks import harness
from shardwise.ops import memory

SHAPES = [(2, 8, 1024, 1024), (1, 1, 4096, 4096)]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SCALE = 0.125
# Forward reads one tensor and writes one; backward reads two and writes one.
COPIES = 2.5


def peer_forms(hiding, hidden, dtype):
    """With masked_fill, and with a ready-made additive mask. Each peer gets its faster one."""
    if hiding == "none":
        return [lambda x: (x * SCALE).softmax(-1)]
    bias = torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, -torch.inf)
    return [
        lambda x: (x * SCALE).masked_fill(hidden, -torch.inf).softmax(-1),
        lambda x: (x * SCALE + bias).softmax(-1),
    ]


def time_softmax(shape, dtype_name, hiding, rounds):
    dtype, (batch, _, sq, sk) = DTYPES[dtype_name], shape
    torch.manual_seed(0)
    torch.compiler.reset()
    x, grad, spare = (torch.randn(shape).to(dtype) for _ in range(3))
    x.requires_grad_()
    # A scattered mask, so that no part of a row can be skipped.
    mask = torch.rand(batch, 1, sq, sk) < 0.2 if hiding == "mask" else None
    hidden = torch.ones(sq, sk, dtype=torch.bool).triu(1) if hiding == "causal" else mask
    ours = partial(sw.scaled_softmax, mask=mask, scale=SCALE, causal=hiding == "causal")

    def step(function):
        return torch.autograd.grad(function(x), x, grad)[0]

    def step_on_fresh_memory():
        memory.release()
        step(ours)

    contenders = {"ours": partial(step, ours), "fresh": step_on_fresh_memory}
    contenders["copy"] = partial(spare.copy_, grad)
    forms = peer_forms(hiding, hidden, dtype)
    for index, form in enumerate(forms):
        compiled = torch.compile(form, fullgraph=True, dynamic=False)
        eps = torch.finfo(dtype).eps
        torch.testing.assert_close(step(ours), step(compiled), rtol=16 * eps, atol=eps)
        contenders["eager", index] = partial(step, form)
        contenders["compile", index] = partial(step, compiled)
    seconds = harness.take_turns(contenders, rounds)
    for peer in ("eager", "compile"):
        seconds[peer] = min((seconds[peer, i] for i in range(len(forms))), key=harness.median)

    def milliseconds(name):
        return 1e3 * harness.median(seconds[name])

    return {
        "shape": str(list(shape)),
        "dtype": dtype_name,
        "hiding": hiding,
        "ours ms": milliseconds("ours"),
        "ours, fresh memory ms": milliseconds("fresh"),
        "eager ms": milliseconds("eager"),
        "compile ms": milliseconds("compile"),
        "copy ms": COPIES * milliseconds("copy"),
        "vs eager": harness.speedup(seconds["ours"], seconds["eager"]),
        "vs compile": harness.speedup(seconds["ours"], seconds["compile"]),
        "vs compiled masked_fill": harness.speedup(seconds["ours"], seconds["compile", 0]),
    }


def time_attention(length, dtype_name, rounds):
    """One Llama attention block, projections included, with 8 heads of 64 in 2 groups."""
    sw.register_with_transformers()
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=1, intermediate_size=8, vocab_size=8)
    model = LlamaModel(config).to(DTYPES[dtype_name])
    tokens = torch.randint(8, (2048 // length, length))

    def step(name):
        model.set_attn_implementation(name)
        model(tokens, use_cache=False).last_hidden_state.sum().backward()

    names = ("shardwise", "eager", "sdpa")
    seconds = harness.take_turns({name: partial(step, name) for name in names}, rounds)
    times = {f"{name} ms": 1e3 * harness.median(seconds[name]) for name in names}
    return {"tokens": str(list(tokens.shape)), "dtype": dtype_name, **times}


def measure(rounds, dtype_names):
    cases = itertools.product(SHAPES, dtype_names, ["none", "mask", "causal"])
    tuned = [name for name in dtype_names if harness.torch_is_tuned(DTYPES[name])]
    blocks = itertools.product([256, 2048], tuned or ["fp32"])
    return {
        "scaled_softmax, forward and backward": [time_softmax(*case, rounds) for case in cases],
        "Attention, forward and backward": [time_attention(*block, rounds) for block in blocks],
    }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.set_defaults(rounds=21)
    options = parser.parse_args()
    tables = harness.in_new_process(
        measure, options.rounds, options.dtypes, threads=options.threads
    )
    harness.report(tables, options)


if __name__ == "__main__":
    main()
