"""The back ends under test, and fp64 oracles that share no code with them."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import shardwise as sw
from shardwise.ops.experts import lora_experts

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GATES = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
LAYOUTS = st.sampled_from(["contiguous", "transposed", "padded", "spaced", "repeated"])


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"
    examples: int = 40
    large: bool = True
    """Whether it is quick enough for shapes that span several cache blocks."""
    isa: str | None = None

    def gmm(self, *args, **options):
        return sw.gmm(*args, backend=self.name, **options)

    def tgmm(self, *args, **options):
        return sw.tgmm(*args, backend=self.name, **options)

    def gmm_backward(self, *args, **options):
        return sw.gmm_backward(*args, backend=self.name, **options)

    def experts(self, *args, **options):
        return sw.experts(*args, backend=self.name, **options)

    def lora_experts(self, *args, **options):
        return lora_experts(*args, backend=self.name, **options)


def random(shape, dtype=torch.float32, layout="contiguous", scale=1.0):
    """A leaf laid out as asked, with NaN in all the memory around it."""
    values = (scale * torch.randn(shape)).to(dtype)
    *batch, rows, columns = shape
    if layout == "transposed":
        values = values.mT.contiguous().mT
    elif layout == "repeated" and rows:
        values = values[..., :1, :].expand(shape)
    elif layout in ("padded", "spaced"):
        step = 2 if layout == "spaced" else 1
        around = torch.full((*batch, rows + 2, step * columns + 3), torch.nan, dtype=dtype)
        values = around[..., 1:-1, 1 : 1 + step * columns : step].copy_(values)
    return values.requires_grad_()


def layer(tokens=9, choices=2, count=3, width=10, inner=7, dtype=torch.float32, layout=None):
    """The ids, of which some are not ours, and the other four arguments."""
    layout = layout or (lambda: "contiguous")
    return torch.randint(-1, count + 1, (tokens, choices)), [
        random((tokens, width), dtype, layout()),
        random((tokens, choices), torch.float32, layout()),
        random((count, 2 * inner, width), dtype, layout(), max(width, 1) ** -0.5),
        random((count, width, inner), dtype, layout(), max(inner, 1) ** -0.5),
    ]


def adapters(weights, rank):
    shapes = [
        s for e, out, in_ in (w.shape for w in weights) for s in [(e, rank, in_), (e, out, rank)]
    ]
    return [random(shape, scale=0.2) for shape in shapes]


def gmm_oracle(lhs, rhs, sizes, offset=0, existing=None):
    out = lhs.new_zeros(len(lhs), rhs.shape[2]) if existing is None else existing.clone()
    for group, weight in enumerate(rhs, offset):
        rows = slice(sum(sizes[:group]), sum(sizes[: group + 1]))
        out[rows] = lhs[rows] @ weight
    return out


def tgmm_oracle(lhs, rhs, sizes, offset, groups):
    out = lhs.new_zeros(groups, len(lhs), rhs.shape[1])
    for group in range(offset, offset + groups):
        rows = slice(sum(sizes[:group]), sum(sizes[: group + 1]))
        out[group - offset] = lhs[:, rows] @ rhs[rows]
    return out


def experts_oracle(x, ids, weights, gate_up, down, activation="silu"):
    out = torch.zeros_like(x)
    for expert in range(len(down)):
        token, choice = torch.where(ids == expert)
        gate, up = (x[token] @ gate_up[expert].T).tensor_split(2, dim=1)
        rows = (GATES[activation](gate) * up) @ down[expert].T
        out = out.index_add(0, token, rows * weights[token, choice, None])
    return out


def differentiate(function, inputs, grad):
    """The output, then each input's gradient, none of which may be missing."""
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def in_fp64(function, inputs, grad):
    inputs = [t.detach().double().requires_grad_() for t in inputs]
    # Ties every input into the graph, even where the oracle has no group to loop over.
    return differentiate(lambda *ts: function(*ts) + sum(t[:0].sum() for t in ts), inputs, grad)


def assert_products_match(function, oracle, inputs, grad):
    """Every element is an fp32 sum of exact products, rounded once."""
    found = differentiate(function, inputs, grad)
    exact = in_fp64(oracle, inputs, grad.double())
    magnitudes = in_fp64(oracle, [t.abs() for t in inputs], grad.double().abs())
    for ours, right, magnitude in zip(found, exact, magnitudes, strict=True):
        assert ours.shape == right.shape
        kind = torch.finfo(ours.dtype)
        allowed = kind.eps / 2 * (right.abs() + kind.tiny) + 1e-6 * magnitude
        assert ((ours - right).abs() <= allowed).all()


def assert_layers_match(function, oracle, inputs, grad):
    """Rounded intermediates allow each element a few roundings of its tensor's largest."""
    found = differentiate(function, inputs, grad)
    tolerance = 1e-5 if grad.dtype == torch.float32 else 4 * torch.finfo(grad.dtype).eps
    for ours, right, like in zip(
        found, in_fp64(oracle, inputs, grad.double()), [grad, *inputs], strict=True
    ):
        assert ours.dtype == like.dtype
        scale = max(right.abs().max().item(), 0.1) if right.numel() else 0
        torch.testing.assert_close(ours.double(), right, rtol=0, atol=tolerance * scale)
