"""An experts layer of Granite 3.1 1B's size beside transformers', forward plus backward."""

import torch
from transformers import GraniteMoeConfig
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

import shardwise as sw
from benchmarks import harness
from benchmarks.gmm import DTYPES, assert_agree, both_passes
from shardwise.ops.experts import lora_experts

TOKENS, CHOICES, EXPERTS, WIDTH, INNER, RANK = 512, 8, 32, 1024, 512, 8
GFLOP = 6 * TOKENS * CHOICES * 3 * WIDTH * INNER / 1e9
# batched_mm, the third, copies an expert for every slot: 26 GB here.
PEERS = ("grouped_mm", "eager")
LORA = "shardwise, LoRA"


def granite_layer(dtype):
    config = GraniteMoeConfig(
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_local_experts=EXPERTS,
        num_experts_per_tok=CHOICES,
    )
    layer = GraniteMoeExperts(config)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    return layer.to(dtype)


def forward_passes(dtype, peers):
    """{name: (function, the inputs to differentiate)}"""
    layer, x = granite_layer(dtype), torch.randn(TOKENS, WIDTH).to(dtype).requires_grad_()
    scores, ids = (torch.randn(TOKENS, EXPERTS) + 0.5 * torch.randn(EXPERTS)).topk(CHOICES)
    weights = scores.softmax(-1).to(dtype).requires_grad_()
    full = [layer.gate_up_proj, layer.down_proj]
    shapes = [s for w in full for s in [(EXPERTS, RANK, w.shape[2]), (EXPERTS, w.shape[1], RANK)]]
    adapters = [(0.02 * torch.randn(shape)).requires_grad_() for shape in shapes]

    def through(implementation):
        def forward(*_):
            layer.config._experts_implementation = implementation
            return layer(x, ids, weights)

        return forward, [x, weights, *full]

    def with_lora(*_):
        frozen = [weight.detach() for weight in full]
        options = {"gate_up_lora": adapters[:2], "down_lora": adapters[2:], "scale": 2.0}
        return lora_experts(x, ids, weights, *frozen, **options)

    passes = {name: through(name) for name in ("shardwise", *peers)}
    return {**passes, LORA: (with_lora, [x, weights, *adapters])}, [x, weights, *full, *adapters]


def saved_megabytes(forward, operands):
    """The memory that a forward pass keeps for its backward pass, beside its operands."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _alive = forward()
    for operand in operands:
        sizes.pop(operand.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) / 1e6


def measure(dtype, peers, rounds):
    sw.register_with_transformers()
    torch.manual_seed(0)
    passes, operands = forward_passes(dtype, peers)
    grad = torch.randn(TOKENS, WIDTH).to(dtype)
    contenders = {name: lambda p=p: both_passes(*p, grad) for name, p in passes.items()}
    assert_agree({name: run for name, run in contenders.items() if name != LORA})
    saved = {name: saved_megabytes(forward, operands) for name, (forward, _) in passes.items()}
    return harness.take_turns(contenders, rounds), saved


def rows(dtype, options):
    (default, _), (best, saved) = (
        harness.in_new_process(
            measure, dtype, options.peers, options.rounds, threads=options.threads, allocator=name
        )
        for name in (harness.DEFAULT, harness.BEST)
    )
    limits = harness.limits(dtype)
    for name, seconds in best.items():
        yield {
            "implementation": name,
            "ms, default": 1e3 * harness.median(default[name]),
            "ms, best": 1e3 * harness.median(seconds),
            "time over ours, default": harness.speedup(default["shardwise"], default[name]),
            "time over ours, best": harness.speedup(best["shardwise"], seconds),
            "saved MB": saved[name],
            # With frozen weights, two of the three products remain.
            "GFLOP/s": GFLOP * (2 / 3 if name == LORA else 1) / harness.median(seconds),
            **limits,
        }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--peers", choices=PEERS, nargs="*", default=PEERS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if not harness.torch_is_tuned(DTYPES[options.dtype]):
        options.peers = ()
    title = f"Experts layer, {TOKENS} tokens, forward plus backward in {options.dtype}"
    harness.report({title: list(rows(DTYPES[options.dtype], options))}, options)


if __name__ == "__main__":
    main()
