"""What only a GPU can show. Needs neither pytest nor hypothesis.

    python -m tests.gpu.checks [--tiny] [--dtype bfloat16] CHECK...

`--tiny` rehearses on the CPU, under TRITON_INTERPRET=1: the same steps and comparisons, but nothing
is captured and no host read can be seen.
"""

import argparse
import contextlib
import itertools
from dataclasses import dataclass
from functools import partial

import torch

import shardwise as sw
from shardwise.ops import backends
from shardwise.ops.experts import lora_experts
from shardwise.ops.fused import reference as fused_reference
from shardwise.ops.quantized import ENCODINGS


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype
    tiny: bool

    @property
    def device(self):
        return torch.device("cpu") if self.tiny else torch.device("cuda", 0)

    def normal(self, *shape, std=1.0):
        return (torch.randn(shape, device=self.device) * std).to(self.dtype).requires_grad_()

    def uneven_ids(self, tokens, top_k, experts):
        """One expert is hot, one has no token, and the id `experts` is not ours."""
        popularity = torch.randn(experts + 1, device=self.device).exp()
        popularity[0], popularity[1] = popularity.sum() / 4, 0
        return torch.multinomial(popularity.expand(tokens, -1), top_k)


def differentiate(function, inputs, grad):
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))]


def assert_close(found, expected, rounding):
    """Each element, to a few roundings of its tensor's largest."""
    for place, (ours, right) in enumerate(zip(found, expected, strict=True)):
        bound = max(4 * torch.finfo(rounding).eps, 2e-5) * right.abs().max().item()
        name = f"result {place}: {{}}".format
        torch.testing.assert_close(ours.double(), right.double(), rtol=0, atol=bound, msg=name)


def assert_right_and_repeats(op, inputs, setting, rounding=None, backend="triton", repeats=20):
    """`op` takes the inputs and a back end. A race would show as a run that differs."""
    ours = partial(op, backend=backend)
    grad = torch.randn_like(ours(*inputs))
    found = differentiate(ours, inputs, grad)
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = differentiate(partial(op, backend="reference"), wide, grad)
    assert_close(found, expected, rounding or setting.dtype)
    for _ in range(min(repeats, 1) if setting.tiny else repeats):
        assert all(map(torch.equal, differentiate(ours, inputs, grad), found)), "runs differ"


def first_use(setting):
    """Without this, the other checks could pass on the reference."""
    for op in ("gmm", "experts", "softmax", "attention", "fused"):
        reason = backends.obstacle(op, "triton", setting.device, setting.dtype)
        assert reason is None, f"{op}: {reason}"


def gmm(setting, rounding=None):
    """Many tiles a program, in each layout: aligned, one step deep, and unaligned."""
    shapes = [(9, 5, 7)] if setting.tiny else [(20000, 1040, 784), (9000, 48, 528), (999, 333, 77)]
    for m, k, n in shapes:
        sizes = setting.uneven_ids(m, 1, 12).flatten().bincount(minlength=13)[:12]
        op = partial(sw.gmm, group_sizes=sizes, group_offset=1)
        for rhs in (setting.normal(10, k, n), setting.normal(10, n, k).mT):
            assert_right_and_repeats(op, [setting.normal(m, k), rhs], setting, rounding)


def tf32(setting):
    """fp32 follows torch's setting: this sum needs more bits than TF32 has."""
    setting = Setting(torch.float32, setting.tiny)
    lhs = torch.full((16, 16), 1 + 2**-14, device=setting.device)
    operands = (lhs, torch.ones_like(lhs)[None], torch.tensor([16], device=setting.device))
    assert (sw.gmm(*operands, backend="triton") == 16 + 2**-10).all()
    torch.set_float32_matmul_precision("high")
    try:
        assert setting.tiny or (sw.gmm(*operands, backend="triton") == 16).all()
        gmm(setting, rounding=torch.float16)  # which has TF32's precision
    finally:
        torch.set_float32_matmul_precision("highest")


def experts(setting):
    tokens, hidden, width, count, rank = (5, 8, 4, 3, 2) if setting.tiny else (6000, 528, 400, 9, 8)
    ids = setting.uneven_ids(tokens, 2, count)

    def matrices(outputs, terms):
        return setting.normal(count, outputs, terms, std=terms**-0.5)

    def plain(x, *rest, **options):
        return sw.experts(x, ids, *rest, **options)

    def adapted(x, weights, gate_up, down, a, b, c, d, backend):
        adapters = {"gate_up_lora": (a, b), "down_lora": (c, d), "scale": 0.5}
        return lora_experts(x, ids, weights, gate_up, down, **adapters, backend=backend)

    rows = [setting.normal(tokens, hidden), setting.normal(tokens, 2)]
    layer = [*rows, matrices(2 * width, hidden), matrices(hidden, width)]
    transposed = [*rows, *(weight.mT.contiguous().mT for weight in layer[2:])]
    shapes = [(rank, hidden), (2 * width, rank), (rank, width), (hidden, rank)]
    assert_right_and_repeats(plain, layer, setting)
    assert_right_and_repeats(partial(plain, activation="gelu_tanh"), transposed, setting)
    assert_right_and_repeats(adapted, layer + [matrices(*shape) for shape in shapes], setting)


def quantized_gmm(setting):
    """Large products whose weights the kernels decode. The reference decodes them with torch."""
    shapes = [(3, 5, 7)] if setting.tiny else [(20000, 1024, 768), (3000, 1040, 784)]
    for name, (m, k, n) in itertools.product(["mxfp4"] if setting.tiny else ENCODINGS, shapes):
        sizes = setting.uneven_ids(m, 1, 12).flatten().bincount(minlength=13)[:12]
        weight = sw.quantize(setting.normal(10, n, k), name)
        op = partial(sw.gmm, rhs=weight, group_sizes=sizes, transpose_rhs=True, group_offset=1)
        assert_right_and_repeats(op, [setting.normal(m, k)], setting)


def quantized_experts(setting):
    tokens, hidden, width, count = (2, 8, 4, 3) if setting.tiny else (6000, 512, 384, 9)
    ids = setting.uneven_ids(tokens, 2, count)

    def matrices(outputs, terms):
        return setting.normal(count, outputs, terms, std=terms**-0.5)

    held = (
        sw.quantize(matrices(2 * width, hidden), "nf4"),
        sw.quantize(matrices(hidden, width), "nf4"),
    )

    def adapted(x, weights, a, b, c, d, backend):
        adapters = {"gate_up_lora": (a, b), "down_lora": (c, d), "scale": 0.5}
        return lora_experts(x, ids, weights, *held, **adapters, backend=backend)

    shapes = [(8, hidden), (2 * width, 8), (8, width), (hidden, 8)]
    inputs = [setting.normal(tokens, hidden), setting.normal(tokens, 2)]
    assert_right_and_repeats(adapted, inputs + [matrices(*shape) for shape in shapes], setting)


def softmax(setting):
    for keys in (17,) if setting.tiny else (17, 1024, 4097, 16384, 40000):
        x, sink = setting.normal(2, 3, 2 if setting.tiny else 67, keys), setting.normal(3)
        mask = torch.rand(2, 1, *x.shape[2:], device=setting.device) < 0.3

        def masked(x, sink, backend, mask=mask):
            return sw.scaled_softmax(x, mask, 2.0, causal=True, sink=sink, backend=backend)

        assert_right_and_repeats(sw.scaled_softmax, [x], setting)
        assert_right_and_repeats(masked, [x, sink], setting)


def attention(setting, backend="triton", repeats=20):
    """Each row of the tile table, with every option, and with few and many programs."""
    cases = [
        # query heads, key heads, their sizes, and options
        (32, 16, 64, 64, {}),
        (8, 2, 128, 128, {"window": 300}),
        (4, 4, 192, 128, {"softcap": 3.0}),
        (3, 1, 20, 36, {"window": 5}),
        (2, 1, 512, 512, {}),
        (2, 1, 63, 22, {"window": 6}),
        (7, 1, 16, 47, {}),
    ]
    lengths = [3, 0, 6] if setting.tiny else [1, 3000, 0, 127, 129, 1024, 700, 64, 2]
    for place, (heads, kv_heads, size, value_size, options) in enumerate(cases):
        if setting.tiny and place != 3:
            continue
        shapes = [(heads, size), (kv_heads, size), (kv_heads, value_size)]
        inputs = [setting.normal(sum(lengths), *shape) for shape in shapes]
        inputs += [setting.normal(heads)] * (place % 2)

        def attend(q, k, v, sink=None, options=options, **named):
            return sw.attention(q, k, v, lengths, sink=sink, **options, **named)

        assert_right_and_repeats(attend, inputs, setting, None, backend, repeats)


def torch_backend(setting):
    """What runs where Triton cannot. Flash attention's atomics let its last bits vary."""
    if not setting.tiny:
        attention(setting, "torch", repeats=0)
    for m, k, n in [(9, 8, 16)] if setting.tiny else [(20000, 1040, 784), (999, 333, 77)]:
        sizes = setting.uneven_ids(m, 1, 12).flatten().bincount(minlength=13)[:12]
        op = partial(sw.gmm, group_sizes=sizes, group_offset=1)
        for rhs in (setting.normal(10, k, n), setting.normal(10, n, k).mT):
            assert_right_and_repeats(op, [setting.normal(m, k), rhs], setting, None, "torch", 1)


def fused(setting):
    rows = 3 if setting.tiny else 5001

    def compare(function, *operands):
        kernels = backends.load("fused", "triton", setting.device, setting.dtype)
        plain = [x.detach() for x in operands]
        found = function(kernels, *(x.clone() for x in plain))
        assert_close(found, function(fused_reference, *(x.double() for x in plain)), setting.dtype)
        assert all(map(torch.equal, function(kernels, *plain), found)), "runs differ"

    def norm(kernels, x, grad, weight):
        out, inverse = kernels.norm(x, weight, 0.1, 1.0)
        return out, *kernels.norm_backward(grad, x, weight, inverse, 1.0, True)

    def gate(kernels, x, grad, ups):
        return kernels.gate(x, ups, "gelu_tanh"), *kernels.gate_backward(grad, x, ups, "silu")

    def rotate(kernels, *operands):
        return [kernels.rotate(*operands, transposed) for transposed in (False, True)]

    def loss(kernels, outputs, cap):
        targets = torch.arange(len(outputs), device=outputs.device) * 211 - 1
        sums = kernels.logit_sums(outputs, targets, 3.0, cap)
        kernels.logit_gradient_(outputs, targets, sums[0], 3.0, cap)
        return *sums, outputs

    for width in (20,) if setting.tiny else (128, 2880, 16384):
        compare(norm, *setting.normal(2, rows, width), setting.normal(width))
        compare(gate, *setting.normal(3, rows, width))
    for size, rotated in ((128, 128), (80, 20)):
        compare(rotate, setting.normal(2, rows, 6, size), *setting.normal(2, 2, rows, rotated))
    for width, cap in ((9, None),) if setting.tiny else ((49155, None), (262144, 5.0)):
        compare(partial(loss, cap=cap), setting.normal(min(rows, 300), width))


class Layer:
    """A router and every kind of expert. The routing is made in the middle of the graph."""

    def __init__(self, setting):
        tokens, hidden, self.count = (6, 16, 3) if setting.tiny else (2048, 256, 8)
        shapes = [(2 * hidden, hidden), (hidden, hidden), (16, hidden), (hidden, 16)]
        self.inputs = [
            setting.normal(tokens, hidden),
            setting.normal(tokens, self.count),
            *(setting.normal(self.count, *shape, std=hidden**-0.5) for shape in shapes),
        ]
        self.grad = setting.normal(tokens, hidden).detach()

    def forward(self, x, logits, gate_up, down, a, b):
        ids = logits.topk(2).indices
        weights = sw.scaled_softmax(logits.gather(1, ids), backend="triton")
        operands = (ids, weights, gate_up, down)
        x = sw.experts(x, *operands, backend="triton")
        heads = x.unflatten(1, (-1, 16))
        x = x + sw.attention(heads, heads, heads, [2, len(x) - 2], backend="triton").flatten(1)
        x = lora_experts(x, *operands, down_lora=(a, b), backend="triton")
        sizes = (ids[:, :1] == torch.arange(self.count, device=x.device)).sum(0)
        x = sw.gmm(x, down[1:], sizes, group_offset=1, existing_out=x, backend="triton")
        return sw.gmm(x, down, sizes, transpose_rhs=True, backend="triton")

    def step(self, forward=None):
        return differentiate(forward or self.forward, self.inputs, self.grad)

    def reroute(self):
        with torch.no_grad():
            self.inputs[1].normal_()[:, 0] -= 100  # and the first expert gets nothing


def composed_step(setting):
    """transformers' gpt-oss experts have biases and their own gate, so they are not fused."""
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    sw.register_with_transformers()
    config = GptOssConfig(hidden_size=32, intermediate_size=32, num_local_experts=4)
    config._experts_implementation = "shardwise"
    module = GptOssExperts(config).to(setting.device, setting.dtype)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    x, weights, ids = setting.normal(50, 32), setting.normal(50, 2), setting.uneven_ids(50, 2, 4)
    inputs = [x, weights, *module.parameters()]
    return partial(differentiate, lambda *_: module(x, ids, weights), inputs, x.detach())


def micro_batch_step(setting):
    """The trainer's forward and backward pass, from a batch on the host with new documents."""
    from transformers import AutoConfig

    from shardwise.train.options import TrainOptions
    from shardwise.train.stages.assembly import build_stage
    from shardwise.train.stages.micro_batch import MicroBatch
    from shardwise.train.trials.rows import RandomRows
    from shardwise.train.trials.trial import tried_spec

    if setting.tiny:
        return lambda: None  # CI counts these waits on meta tensors.
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = AutoConfig.for_model("mixtral", num_attention_heads=4, num_key_value_heads=2, **sizes)
    stage = build_stage(tried_spec(config, TrainOptions(batch=2), 43), 0, setting.device)
    for parameter in stage.parameters():
        torch.nn.init.normal_(parameter, std=0.1)

    def step(rows):
        batch = RandomRows(4, 43, 99, packed=True).batch(rows)
        stage.begin_step([MicroBatch(batch, setting.device)], 1.0)
        stage(torch.empty(0)).backward()

    step([0, 1])  # The first one reads what the model does to its logits.
    return partial(step, [3, 2])


@contextlib.contextmanager
def host_reads_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda").item()
            raise AssertionError("torch does not report host reads, so this check could not fail")
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def quantized_step(setting):
    x, sizes = setting.normal(3, 7), torch.tensor([3], device=setting.device)
    weight = sw.quantize(setting.normal(1, 7, 7), "mxfp4")
    op = partial(sw.gmm, rhs=weight, group_sizes=sizes, backend="triton")
    return partial(differentiate, op, [x], x.detach())


def host_reads(setting):
    others = (composed_step(setting), quantized_step(setting), micro_batch_step(setting))
    for step in (Layer(setting).step, *others):
        with contextlib.nullcontext() if setting.tiny else host_reads_raise():
            step()


def captured(step):
    """A function that replays `step` as a CUDA graph, and returns its results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return lambda: (graph.replay(), results)[1]


def cuda_graph(setting):
    """A graph captured with one routing gives, bit for bit, the eager result for another."""
    layer = Layer(setting)
    replay = layer.step if setting.tiny else captured(layer.step)
    before = replay()[0].clone()
    layer.reroute()
    found = replay()
    assert not torch.equal(found[0], before), "the replay did not see the new routing"
    assert all(map(torch.equal, found, layer.step())), "the replay differs from the eager step"


def torch_compile(setting):
    layer = Layer(setting)
    compiler = "aot_eager" if setting.tiny else "inductor"
    compiled = torch.compile(layer.forward, fullgraph=True, backend=compiler)
    assert_close(layer.step(compiled), layer.step(), setting.dtype)


CHECKS = {
    check.__name__: check
    for check in (
        *(first_use, gmm, tf32, experts, softmax, attention, fused, torch_backend),
        *(quantized_gmm, quantized_experts),
        *(host_reads, cuda_graph, torch_compile),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="+", choices=CHECKS)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    for name in options.checks:
        torch.manual_seed(0)
        CHECKS[name](Setting(getattr(torch, options.dtype), options.tiny))
        print(f"{name} holds in {options.dtype}", flush=True)


if __name__ == "__main__":
    main()
