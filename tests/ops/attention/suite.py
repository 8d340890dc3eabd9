"""The back ends under test, and an fp64 oracle that shares no code with them."""

from dataclasses import dataclass

import torch

import shardwise as sw

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Backend:
    """Calls `attention` on its device, taking and giving CPU tensors."""

    name: str
    device: str = "cpu"
    examples: int = 60
    isa: str | None = None

    def __call__(self, q, k, v, lengths, *, sink=None, **options):
        q, k, v, sink = (t if t is None else t.to(self.device) for t in (q, k, v, sink))
        return sw.attention(q, k, v, lengths, sink=sink, backend=self.name, **options).cpu()


def operands(lengths, heads=2, key_heads=1, size=16, value_size=None, dtype=torch.float32):
    """The output's gradient, q, k and v."""
    value_size = value_size or size
    shapes = [(heads, value_size), (heads, size), (key_heads, size), (key_heads, value_size)]
    return [torch.randn(sum(lengths), *shape).to(dtype) for shape in shapes]


def by_document(lengths, *tensors):
    """Each document's tensors as [heads, tokens, size], with the key heads repeated."""
    heads = tensors[0].shape[1]
    repeated = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in tensors)
    return zip(*(x.transpose(0, 1).split(list(lengths), 1) for x in repeated), strict=True)


def weights_of(q, k, scale, window=None, sink=None, softcap=None):
    """One document's. The last column is the sink's."""
    scores = q @ k.mT * scale
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    visible = torch.ones(scores.shape[1:], dtype=torch.bool).tril().triu(1 - (window or 2**31))
    sink = torch.full((len(q),), -torch.inf) if sink is None else sink
    column = sink.double()[:, None, None].expand(*q.shape[:2], 1)
    return torch.cat([scores.where(visible, -torch.inf), column], 2).softmax(2)


def oracle(q, k, v, lengths, *, scale=None, **options):
    scale = q.shape[2] ** -0.5 if scale is None else scale
    documents = by_document(lengths, q, k, v)
    outputs = [weights_of(q, k, scale, **options)[..., :-1] @ v for q, k, v in documents]
    return torch.cat(outputs, 1).transpose(0, 1)


def differentiate(function, grad, q, k, v, lengths, *, sink=None, **options):
    """The output and the gradient of each input, by name."""
    inputs = {"q": q, "k": k, "v": v, "sink": sink}
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
    out = function(**leaves, lengths=lengths, **options)
    grads = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def _magnitudes(grad, q, k, v, lengths, scale=None, **options):
    """For each result, the sum of the sizes of the terms that are summed into it."""
    scale, key_heads = q.shape[2] ** -0.5 if scale is None else scale, k.shape[1]
    # fp16 cannot hold small weights, outputs or gradients of scores to a relative precision.
    # And in any dtype, a weight below 1e-38 may be taken as zero.
    tiny, documents = max(torch.finfo(q.dtype).tiny, 1e-32), []
    for grad_, q_, k_, v_ in by_document(lengths, grad.abs(), q, k, v.abs()):
        weights = weights_of(q_, k_, scale, **options)
        weights, of_sink = weights[..., :-1] + tiny, weights[..., -1:]
        out = weights @ v_ + tiny
        dots = (grad_ * out).sum(2, keepdim=True)
        scores = (weights * (grad_ @ v_.mT + dots) + tiny) * abs(scale)
        documents.append(
            (out, scores @ k_.abs(), scores.mT @ q_.abs(), weights.mT @ grad_, of_sink * dots)
        )
    out, q, k, v, sink = (torch.cat(x, 1).transpose(0, 1) for x in zip(*documents, strict=True))
    k, v = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (k, v))
    return {"out": out, "q": q, "k": k, "v": v, "sink": sink.sum((0, 2))}


def assert_matches_oracle(backend, grad, q, k, v, lengths, *, sink=None, slack=1, **options):
    """Each element's bound is relative to the terms summed into it, so small weights count too."""
    got = differentiate(backend, grad, q, k, v, lengths, sink=sink, **options)
    wide = [x if x is None else x.double() for x in (grad, q, k, v, sink)]
    want = differentiate(oracle, *wide[:4], lengths, sink=wide[4], **options)
    magnitudes = _magnitudes(grad, q, k, v, lengths, sink=sink, **options)
    # 1e-5 covers fp32 scores of up to 30. A GPU also rounds the weights to the operands' dtype.
    precision = 1e-5 * slack + 1.5 * torch.finfo(q.dtype).eps
    for name, value in got.items():
        dtype = sink.dtype if name == "sink" else q.dtype
        assert (value.dtype, value.shape) == (dtype, want[name].shape), name
        bound = precision * (magnitudes[name] + torch.finfo(dtype).tiny)
        excess = (value.double() - want[name]).abs() - bound
        assert (excess <= 0).all(), f"{name} is {excess.max():.3g} beyond its bound"
