"""The Triton kernels beside their peers on a GPU: bf16, forward plus backward, uneven routing."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import shardwise as sw
from benchmarks import harness
from benchmarks.gmm import both_passes, uneven_sizes
from benchmarks.gpu_report import DEVICE, report
from shardwise.ops.quantized import ENCODINGS

# Tokens, hidden size, expert width, experts, top k; and the target on an H100.
EXPERTS = {
    (8192, 2048, 768, 128, 8): "300 TFLOP/s and 1.3x transformers",
    (32768, 4096, 1024, 64, 4): "450 TFLOP/s",
}
# Groups, rows, k, n.
GMM = [(128, 65536, 2048, 1536), (64, 131072, 4096, 2048), (8, 16384, 4096, 14336)]
# Groups, rows, k, n: 16 rows a group, and a training size.
QUANTIZED = [(128, 2048, 2048, 1536), (128, 65536, 2048, 1536)]
# The scores' shape, and whether causal. The last is too long for one pass.
SOFTMAX = [
    ((8, 32, 1024, 1024), False),
    ((1, 16, 4096, 4096), False),
    ((1, 16, 4096, 4096), True),
    ((1, 2, 4096, 32768), False),
]
# Documents, their length, query heads, key heads, head size.
ATTENTION = [(8, 2048, 32, 8, 64), (4, 4096, 32, 8, 128), (48, 341, 32, 8, 128)]
TINY = ({(8, 16, 16, 2, 2): "none"}, [(2, 8, 16, 16)], [((1, 1, 4, 16), True)], [(2, 4, 2, 1, 8)])


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)


def passes(function, inputs, grad):
    return partial(both_passes, function, inputs, grad.detach())


def assert_agree(ours, peer):
    for mine, theirs in zip(ours(), peer(), strict=True):
        error, largest = (mine - theirs).abs().max(), theirs.abs().max()
        assert error <= 0.04 * largest, f"we differ from the peer by {error}, in {largest}"


def time_in_turns(contenders, options):
    """Seconds a call in each round. A turn is several calls, as training queues its kernels."""
    calls = 1 if options.tiny else 10

    def turn(function):
        for _ in range(calls):
            function()
        torch.get_device_module(DEVICE).synchronize()

    turns = {name: partial(turn, function) for name, function in contenders.items()}
    seconds = harness.take_turns(turns, options.rounds)
    return {name: [time / calls for time in times] for name, times in seconds.items()}


def rates(work, seconds):
    return {name: work / harness.median(times) for name, times in seconds.items()}


def transformers_experts(hidden, width, experts):
    config = MixtralConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=experts)
    config._experts_implementation = "grouped_mm"
    with torch.device(DEVICE):
        module = MixtralExperts(config).to(torch.bfloat16)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[2] ** -0.5)
    return module


def experts_row(shape, target, options):
    tokens, hidden, width, experts, top_k = shape
    popularity = (0.5 * torch.randn(experts, device=DEVICE)).exp()
    ids = torch.multinomial(popularity.expand(tokens, -1), top_k)
    weights = torch.randn(tokens, top_k, device=DEVICE).softmax(1).requires_grad_()
    module = transformers_experts(hidden, width, experts)
    inputs = [normal(tokens, hidden), weights, module.gate_up_proj, module.down_proj]
    grad, rows = normal(tokens, hidden), tokens * top_k
    dense = [
        passes(F.linear, [normal(rows, k), normal(n, k)], normal(rows, n))
        for k, n in ((hidden, 2 * width), (width, hidden))
    ]
    contenders = {
        "ours": passes(lambda x, *rest: sw.experts(x, ids, *rest, backend="triton"), inputs, grad),
        "transformers": passes(lambda x, weights, *_: module(x, ids, weights), inputs, grad),
        "dense": lambda: [product() for product in dense],
    }
    assert_agree(contenders["ours"], contenders["transformers"])
    seconds = time_in_turns(contenders, options)
    return {
        "tokens, hidden, width, experts, top k": str(shape),
        **rates(18 * rows * hidden * width / 1e12, seconds),
        "vs transformers": harness.speedup(seconds["ours"], seconds["transformers"]),
        "H100 target": target,
    }


def gmm_row(shape, options):
    groups, m, k, n = shape
    sizes = uneven_sizes(groups, m).to(DEVICE)
    ends = sizes.cumsum(0).int()
    lhs, rhs, grad = normal(m, k), normal(groups, n, k), normal(m, n)
    contenders = {
        "ours": passes(lambda a, b: sw.gmm(a, b.mT, sizes, backend="triton"), [lhs, rhs], grad),
        "grouped_mm": passes(lambda a, b: F.grouped_mm(a, b.mT, offs=ends), [lhs, rhs], grad),
        "dense": passes(F.linear, [lhs, normal(n, k)], grad),
    }
    assert_agree(contenders["ours"], contenders["grouped_mm"])
    seconds = time_in_turns(contenders, options)
    return {
        "groups, m, k, n": str(shape),
        **rates(6 * m * k * n / 1e12, seconds),
        "vs grouped_mm": harness.speedup(seconds["ours"], seconds["grouped_mm"]),
        "H100 target": "0.9x grouped_mm",
    }


def quantized_rows(shape, name, options):
    """The forward product, then the input's gradient. Frozen weights have no gradient."""
    groups, m, k, n = shape
    sizes = uneven_sizes(groups, m).to(DEVICE)
    ends, held = sizes.cumsum(0).int(), sw.quantize(normal(groups, n, k), name)
    plain = held.dequantize()

    def row(product, lhs, held, plain):
        contenders = {
            "ours": lambda: [sw.gmm(lhs, held, sizes, backend="triton")],
            "decode first": lambda: [F.grouped_mm(lhs, held.dequantize(), offs=ends)],
            "bf16 weights": lambda: [sw.gmm(lhs, plain, sizes, backend="triton")],
        }
        assert_agree(contenders["ours"], contenders["decode first"])
        seconds = time_in_turns(contenders, options)
        return {
            "groups, m, k, n": str(shape),
            "product": f"{name} {product}",
            **rates(2 * m * k * n / 1e12, seconds),
            "vs decode first": harness.speedup(seconds["ours"], seconds["decode first"]),
            "vs bf16 weights": harness.speedup(seconds["ours"], seconds["bf16 weights"]),
        }

    yield row("forward", normal(m, k).detach(), held.mT, plain.mT)
    yield row("input gradient", normal(m, n).detach(), held, plain)


def attention_row(shape, options):
    """SDPA takes the documents as a batch, which it can only because they are of one length."""
    documents, length, heads, kv_heads, size = shape
    inputs = [normal(documents * length, count, size) for count in (heads, kv_heads, kv_heads)]
    grad, ours = normal(*inputs[0].shape), partial(sw.attention, lengths=[length] * documents)

    def sdpa(*operands):
        batched = (x.unflatten(0, (documents, length)).transpose(1, 2) for x in operands)
        out = F.scaled_dot_product_attention(*batched, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    flash = "reference" if options.tiny else "torch"
    contenders = {
        "ours": passes(partial(ours, backend="triton"), inputs, grad),
        "varlen flash": passes(partial(ours, backend=flash), inputs, grad),
        "SDPA": passes(sdpa, inputs, grad),
    }
    assert_agree(contenders["ours"], contenders["SDPA"])
    seconds = time_in_turns(contenders, options)
    return {
        "documents, length, heads, key heads, size": str(shape),
        **rates(7 * documents * length**2 * heads * size / 1e12, seconds),
        "vs varlen flash": harness.speedup(seconds["ours"], seconds["varlen flash"]),
    }


def plain_softmax(x, scale, causal):
    scores = x.float() * scale
    if causal:
        queries, keys = (torch.arange(n, device=x.device) for n in x.shape[-2:])
        scores = scores.masked_fill(keys > queries[:, None] + len(keys) - len(queries), -torch.inf)
    return scores.softmax(-1).to(x.dtype)


def softmax_row(shape, causal, options):
    x, grad, copy = normal(*shape), normal(*shape), normal(*shape).detach()
    compiler = "aot_eager" if options.tiny else "inductor"
    compiled = torch.compile(plain_softmax, dynamic=False, backend=compiler)
    ours = partial(sw.scaled_softmax, scale=0.125, causal=causal, backend="triton")
    contenders = {
        "ours": passes(ours, [x], grad),
        "torch.compile": passes(lambda x: compiled(x, 0.125, causal), [x], grad),
        "copy": lambda: copy.copy_(x.detach()),
    }
    assert_agree(contenders["ours"], contenders["torch.compile"])
    seconds = time_in_turns(contenders, options)
    # Forward and backward read three matrices and write two. A copy reads one and writes one.
    seconds["copy"] = [time * 5 / 2 for time in seconds["copy"]]
    return {
        "scores": f"{shape}{', causal' * causal}",
        **rates(5 * x.nbytes / 1e9, seconds),
        "vs torch.compile": harness.speedup(seconds["ours"], seconds["torch.compile"]),
        "of copy": harness.speedup(seconds["ours"], seconds["copy"]),
        "H100 target": "0.85 of copy",
    }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse with TRITON_INTERPRET=1")
    options = parser.parse_args()
    if not (options.tiny or DEVICE == "cuda"):
        parser.error("there is no CUDA device. Pass --tiny to rehearse on the CPU.")
    experts, gmm, softmax, attention = TINY if options.tiny else (EXPERTS, GMM, SOFTMAX, ATTENTION)
    quantized = itertools.product(*((gmm, ["nf4"]) if options.tiny else (QUANTIZED, ENCODINGS)))
    torch.manual_seed(0)
    tables = {
        "experts, TFLOP/s": (experts_row(*case, options) for case in experts.items()),
        "gmm, TFLOP/s": (gmm_row(shape, options) for shape in gmm),
        "attention, TFLOP/s": (attention_row(shape, options) for shape in attention),
        "softmax, GB/s of a whole matrix": (softmax_row(*case, options) for case in softmax),
        "quantized gmm, TFLOP/s": (
            row for case in quantized for row in quantized_rows(*case, options)
        ),
    }
    report(tables, options)


if __name__ == "__main__":
    main()
