"""The back ends under test, and an fp64 oracle that shares no code with them."""

from dataclasses import dataclass

import torch

import shardwise as sw

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclass(frozen=True)
class Backend:
    """Calls `scaled_softmax` on its device, taking and giving CPU tensors."""

    name: str
    device: str = "cpu"
    examples: int = 150
    isa: str | None = None

    def __call__(self, x, mask=None, scale=1.0, *, sink=None, **options):
        x, mask, sink = (t if t is None else t.to(self.device) for t in (x, mask, sink))
        return sw.scaled_softmax(x, mask, scale, sink=sink, backend=self.name, **options).cpu()


def visible_keys(sq, sk, causal, window):
    ahead = torch.arange(sk) - torch.arange(sq)[:, None] - (sk - sq)
    left, right = (sq + sk if side == -1 else side for side in window or (-1, -1))
    return (ahead >= -left) & (ahead <= (0 if causal else right))


def oracle(x, mask=None, scale=1.0, *, causal=False, window=None, sink=None):
    scores = x.double() * scale
    sq, sk = torch.atleast_2d(x).shape[-2:]
    visible = visible_keys(sq, sk, causal, window).reshape(x.shape[-2:]).expand(x.shape)
    if mask is not None and mask.is_floating_point():
        scores, visible = scores + mask.double(), visible & (mask > -torch.inf)
    elif mask is not None:
        visible = visible & (mask == 0)
    scores = torch.where(visible, scores, -torch.inf)
    scores = torch.where(visible.any(-1, keepdim=True), scores, 0)
    if sink is not None:
        column = sink.double()[:, None, None].expand(*x.shape[:-1], 1)
        scores = torch.cat([scores, column], -1)
    return scores.softmax(-1)[..., :sk] * visible


def differentiate(function, grad, x, mask=None, scale=1.0, *, sink=None, **options):
    """The output and the gradient of each floating input, by name."""
    inputs = {"x": x, "mask": mask, "sink": sink}
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in inputs.items()
        if tensor is not None
        and tensor.is_floating_point()
        and (name != "mask" or mask.requires_grad)
    }
    out = function(**{**inputs, **leaves}, scale=scale, **options)
    grads = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def _widened(tensor):
    floating = tensor is not None and tensor.is_floating_point()
    return tensor.double() if floating else tensor


def assert_matches_oracle(backend, grad, x, mask=None, scale=1.0, *, sink=None, **options):
    """Each element's bound is relative to the terms summed into it, so small weights count too."""
    got = differentiate(backend, grad, x, mask, scale, sink=sink, **options)
    want = differentiate(
        oracle, grad, x.double(), _widened(mask), scale, sink=_widened(sink), **options
    )
    weights, size = want["out"], grad.double().abs()
    # fp16 cannot hold small weights to a relative precision, but hidden ones are exact.
    weights = weights + (weights > 0) * torch.finfo(x.dtype).tiny
    row_terms = (weights * size).sum(-1, keepdim=True)
    terms = weights * (size + row_terms)
    magnitudes = {"out": weights, "x": terms * abs(scale)}
    if "mask" in want:
        magnitudes["mask"] = terms.sum_to_size(mask.shape)
    if "sink" in want:
        share = 1 - want["out"].sum(-1, keepdim=True) + 1e-9
        magnitudes["sink"] = (share * row_terms).sum_to_size(len(sink), 1, 1).flatten()

    dtypes = {"out": x.dtype, "x": x.dtype, "mask": getattr(mask, "dtype", None)}
    for name, magnitude in magnitudes.items():
        dtype = dtypes.get(name) or sink.dtype
        assert (got[name].dtype, got[name].shape) == (dtype, want[name].shape), name
        # 4e-6 covers rounding scores of up to 30 to fp32, before the exponential.
        precision = 4e-6 + 1.5 * max(torch.finfo(x.dtype).eps, torch.finfo(dtype).eps)
        bound = precision * (magnitude + (magnitude > 0) * torch.finfo(dtype).tiny)
        excess = (got[name].double() - want[name]).abs() - bound
        assert (excess <= 0).all(), f"{name} is {excess.max():.3g} beyond its bound"
