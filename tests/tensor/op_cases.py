"""One or more small calls of every op that has a rule. Sizes are odd, so shards are uneven."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

import shardwise as sw
from shardwise.ops import dense, fused
from shardwise.rules.ops import elementwise


@dataclass(frozen=True)
class Case:
    function: object
    operands: tuple
    """Each is a function from a generator to a tensor."""
    elementwise: bool = False


def real(*shape, low=-2, high=2):
    """Odd multiples of 1/64, so that the terms of a pending sum add up exactly."""
    return lambda g: (torch.randint(int(low * 32), int(high * 32), shape, generator=g) + 0.5) / 32


def distinct(*shape):
    return lambda g: torch.randperm(torch.Size(shape).numel(), generator=g).view(shape) / 8 - 1


def tied(*shape):
    return lambda g: torch.randint(2, shape, generator=g).float()


def ints(high, *shape, low=0):
    return lambda g: torch.randint(low, high, shape, generator=g)


def bools(*shape):
    return lambda g: torch.rand(shape, generator=g) < 0.5


def fixed(values):
    return lambda g: torch.tensor(values)


def _function(name):
    return next(getattr(n, name) for n in (torch, F, torch.special, operator) if hasattr(n, name))


def _in_place(method, *fixed_args):
    def write(x, *others):
        x = x.clone()
        assert method(x, *others, *fixed_args) is x
        return x

    return write


def _set(index):
    def write(x, value):
        x = x.clone()
        x[index] = value
        return x

    return write


def _write_through_view(x, y):
    x = x.clone()
    before = x[:, 1]
    x.T[1:3].mul_(y)
    return x, before * 1


def _elementwise_cases():
    unit, positive = real(3, 5, low=0.1, high=0.9), real(3, 5, low=1.1, high=3)
    integers = ints(9, 3, 5, low=1), ints(4, 5, low=1)
    for_integers = ("and", "or", "xor", "gcd", "lcm", "lshift", "rshift")
    for name in f"{elementwise.UNARY} {elementwise.ACTIVATIONS} neg deg2rad clone conj".split():
        operand = real(3, 5)
        if name.startswith(("log", "acos", "arccos", "asin", "arcsin", "atanh", "arctanh")):
            operand = positive if name.endswith("cosh") else unit
        elif name in ("entr", "erfinv", "ndtri", "rsqrt", "sqrt"):
            operand = unit
        elif name in ("bitwise_not", "invert"):
            operand = integers[0]
        yield (
            name,
            (lambda x: F.threshold(x, 0.5, 2)) if name == "threshold" else _function(name),
            operand,
        )
    for name in f"{elementwise.BINARY} add sub mul div max min".split():
        whole_numbers = name.startswith("bitwise") or name in for_integers
        function = getattr(operator, f"{name}_") if name in ("and", "or") else _function(name)
        if name in ("floordiv", "floor_divide", "heaviside", "igamma", "igammac"):
            function = torch.no_grad()(function)
        yield name, function, *(integers if whole_numbers else (positive, real(5, low=0.5)))
    x, row, column = real(3, 5), real(5), real(3, 1)
    yield "add same shape", operator.add, x, x
    yield "sub with alpha", lambda a, b: torch.sub(a, b, alpha=3), x, x
    yield "mul both broadcast", operator.mul, column, real(1, 5)
    yield "mul by a scalar tensor", operator.mul, x, real()
    yield "mul of one tensor", lambda a: a * a, x
    yield "size one", operator.add, real(1, 1), real(1, 2)
    yield "empty", operator.mul, real(0, 3), real(3)
    yield (
        "numbers",
        lambda a: (a + 10, 1 - a, a * 2, 3 / a, a / 4, a**2, 2**a, a % 1, a == 1, -a),
        x,
    )
    yield "floor division", lambda a: (a // 2, 7 // a, a.div(2, rounding_mode="trunc")), integers[0]
    yield "bool", lambda a, b: (a & b, ~a, a != b, a + b, a * 2.0, a.long()), bools(3, 5), bools(5)
    yield (
        "casts",
        lambda a: (a.double(), a.long(), a.bool(), a.to(torch.float16).float(), a.cpu()),
        x,
    )
    yield "casts to Python's types", lambda a: (a.to(int), (a - a.flip(0)).to(bool)), x
    yield "type_as", lambda a, b: a.type_as(b.double()) * b, x, row
    yield "likes", lambda a: (torch.zeros_like(a), torch.full_like(a, 3), a.new_ones(2), a * 1), x
    yield "where", torch.where, bools(5), x, x
    yield "where a number", lambda c, a: (torch.where(c, a, 2.0), a.where(c, 1.0)), bools(3, 1), x
    yield "masked_fill", lambda a, m: a.masked_fill(m, -3), x, bools(5)
    yield "clamp", lambda a, b: (a.clamp(-1, 1), a.clamp(max=b)), x, row
    yield "addcmul", torch.addcmul, x, row, column
    yield "addcdiv", torch.addcdiv, x, row, column
    yield "frexp", lambda a: torch.frexp(a.detach()), x
    yield "prelu", F.prelu, real(2, 3, 2), real(3)
    yield "prelu with one slope", F.prelu, x, real(1)
    yield "lerp", torch.lerp, x, row, column
    for name in ("add_", "sub_", "mul_", "div_", "copy_"):
        yield name, _in_place(getattr(Tensor, name)), x, row
    yield "+=", _in_place(operator.iadd), x, x
    yield "+= a number", _in_place(operator.iadd, 3), x
    yield "**=", _in_place(operator.ipow, 2), x
    yield "&=", _in_place(operator.iand), bools(3, 5), bools(5)
    yield "exp_", _in_place(Tensor.exp_), x
    yield "clamp_", _in_place(Tensor.clamp_, -1, 1), x
    yield "fill_", _in_place(Tensor.fill_, 2), x
    yield "zero_", _in_place(Tensor.zero_), x
    yield "silu in place", _in_place(F.silu, True), x
    yield "no dropout", lambda a: (F.dropout(a, 0.0), F.dropout(a, 0.5, training=False)), x


def _products():
    a, b = real(3, 5), real(5, 2)
    yield "matmul", operator.matmul, a, b
    yield "matmul broadcast", torch.matmul, real(1, 3, 5), real(3, 5, 2)
    yield "matmul vectors", lambda m, v: (m @ v, v @ m.T, v @ v, m.mv(v), v.dot(v)), a, real(5)
    yield "mm", torch.mm, a, b
    yield "bmm", torch.bmm, real(3, 1, 5), real(3, 5, 2)
    yield "addmm", lambda c, x, y: torch.addmm(c, x, y, beta=2, alpha=3), real(2), a, b
    yield "addmm_", _in_place(Tensor.addmm_), real(3, 2), a, b
    yield "baddbmm", torch.baddbmm, real(2), real(3, 1, 5), real(3, 5, 2)
    yield "linear", F.linear, a, real(2, 5), real(2)
    yield "linear by keyword", lambda x, w: F.linear(weight=w, input=x), real(2, 3, 5), real(3, 5)
    yield "dense linear", dense.linear, a, real(2, 5), real(2)
    yield "outer", torch.outer, real(3), real(5)
    yield "einsum", lambda x, y: torch.einsum("bij,jk->kb", x, y), real(2, 3, 5), b
    yield "einsum implicit", lambda x, y: torch.einsum("...j,...j", [x, y]), real(2, 1, 5), a
    yield "einsum diagonal", lambda x, y: torch.einsum("ii,ij->j", x, y), real(3, 3), a


def _reductions():
    x = real(3, 1, 5)
    for name in [
        "sum",
        "nansum",
        "mean",
        "nanmean",
        "prod",
        "logsumexp",
        "var",
        "std",
        "count_nonzero",
    ]:
        op = getattr(torch, name)
        yield (
            name,
            lambda a, op=op: (op(a, -1), op(a, (0, 2)) if op is not torch.prod else op(a)),
            x,
        )
    yield "sum of all", lambda a: (a.sum(), a.mean(), a.sum(axis=0, keepdims=True), a.mean(1)), x
    yield "mean in a Python type", lambda a: a.mean(dtype=float), x
    yield "sum of a scalar", lambda a: (a.sum(), a.mean(0), a.max()), real()
    yield (
        "sum of bools",
        lambda a: (a.sum(), a.any(0), a.all(), a.all(1, keepdim=True)),
        bools(3, 2),
    )
    yield (
        "extremes with ties",
        lambda a: (a.amax(0), a.amin((0, 2), True), a.max(), a.min()),
        tied(3, 1, 5),
    )
    yield "extremes of integers", lambda a: (a.amax(1), -a.min()), ints(9, 1, 3, low=-9)
    yield (
        "arg-reductions",
        lambda a: (a.argmax(0), a.argmin(), *a.max(1), *a.min(0, True)),
        tied(3, 5),
    )
    yield (
        "order",
        lambda a: (*a.topk(2), *a.sort(0), a.argsort(), *a.kthvalue(2), a.median()),
        distinct(3, 5),
    )
    yield "aminmax", torch.no_grad()(lambda a: tuple(a.aminmax(dim=1))), x
    yield "norms", lambda a: (a.norm(), torch.linalg.vector_norm(a, 1, 0), F.normalize(a, dim=0)), x
    yield "var_mean", lambda a: torch.var_mean(a, 2, correction=0), x
    yield "scans", lambda a: (a.cumsum(0), a.cumprod(2), a.logcumsumexp(0), *a.cummax(2)), x
    yield "softmax", lambda a: (a.softmax(-1), F.log_softmax(a, dim=0), F.softmin(a, 1)), x
    yield "histc", lambda a: torch.histc(a.detach(), 4, -2, 2), x
    yield (
        "data-dependent",
        lambda a: (a[a > 0], (a > 0).nonzero(), a.masked_select(a < 1), *torch.where(a > 0)),
        x,
    )


def _shapes():
    x = real(3, 5)
    for shape in ([24], [2, 12], [3, 2, 2, 2], [4, 6], [1, 6, 1, 4], [8, 3]):
        yield f"reshape to {shape}", lambda a, shape=shape: a.reshape(shape), real(6, 1, 4)
    yield (
        "view",
        lambda a: (a.view(-1, 5), a.flatten(1), a.unflatten(0, (1, 2)), a.ravel()),
        real(2, 3, 5),
    )
    yield "view of nothing", lambda a: a.view(3, 0), real(0, 2)
    yield "view_as", lambda a, b: a.view_as(b) + b, x, real(15)
    yield "reshape a transpose", lambda a: (a.T.reshape(-1), a.T.contiguous().view(-1)), x
    yield (
        "squeeze",
        lambda a: (a.squeeze(), a.squeeze(0), a.squeeze(1), a.unsqueeze(-2)),
        real(1, 2, 1),
    )
    yield (
        "permute",
        lambda a: (a.permute(2, 0, 1), a.transpose(0, -1), a.mT, a.movedim(0, 2)),
        real(2, 3, 5),
    )
    yield "expand", lambda a, b: (a.expand(2, -1, 4), a.expand_as(b) * b), real(3, 1), x
    yield "broadcast_tensors", torch.broadcast_tensors, real(3, 1), real(5)
    yield (
        "repeat",
        lambda a: (a.repeat(2, 1, 3), a.repeat_interleave(2, 1), a.repeat_interleave(2)),
        x,
    )
    yield "shuffles", lambda a: (a.flip(0), a.roll(1, 1), a.roll(2), a.tril()), x
    yield "pad", lambda a: (F.pad(a, (1, 2)), F.pad(a, (0, 0, -1, 2), value=3)), x
    yield "split", lambda a: (*a.split([1, 0, 4], 1), *a.chunk(2), *a.tensor_split(3, dim=-1)), x
    yield "narrow", lambda a: (a.narrow(1, -4, 3), a.select(0, 1), *a.unbind(1)), x
    yield "glu", F.glu, real(3, 6)
    yield "cat", lambda a, b: torch.cat([a, a.new_empty(0), b, a], 1), x, real(3, 2)
    yield "stack", lambda a, b: torch.stack([a, b], 1), x, x
    yield (
        "slices",
        lambda a: (a[1:], a[:, 1:-1], a[..., ::2], a[None, 2], a[:, None], a[2:1], a[:]),
        x,
    )
    yield (
        "index arrays",
        lambda a, i: (a[i], a[:, i, 1], a[i, :, i], a[[1, 0]]),
        real(3, 3, 5),
        ints(3, 2, 3),
    )
    yield "set a slice", _set((slice(1, None), slice(1, 4))), x, real(3)
    yield "set a row", _set(1), x, real(1, 5)
    yield "set by a list", _set((slice(None), [3, 0])), x, real(3, 2)
    yield "set by a mask", _set(torch.tensor([True, False, True])), x, real(5)
    yield "write through a view", _write_through_view, x, real(3)
    yield "index_select", lambda a, i: a.index_select(1, i), x, ints(5, 3)
    yield "index_add", lambda a, i, b: a.index_add(0, i, b), x, ints(3, 2), real(2, 5)
    yield (
        "index_copy_",
        _in_place(lambda a, i, b: a.index_copy_(1, i, b)),
        x,
        fixed([3, 1]),
        real(3, 2),
    )
    yield "index_fill", lambda a, i: a.index_fill(1, i, 2), x, fixed([3, 1])
    yield (
        "gather",
        lambda a, i: (a.gather(1, i), a.take_along_dim(i, 1), a.gather(0, i)),
        x,
        ints(3, 3, 2),
    )
    yield "scatter_add", lambda a, i, b: a.scatter_add(1, i, b), x, ints(5, 3, 2), real(3, 2)
    yield "scatter", lambda a, i: a.scatter(1, i, 1.0), x, ints(5, 3, 2)
    yield "one_hot", lambda i: (F.one_hot(i, 5), F.one_hot(i), torch.isin(i, i[0])), ints(5, 3, 2)


def _layers():
    attend = F.scaled_dot_product_attention
    yield "embedding", lambda i, w: F.embedding(i, w, padding_idx=-2), ints(5, 3, 4), real(5, 3)
    yield "embedding of one row", F.embedding, ints(1, 3), real(1, 3)
    yield "layer_norm", lambda x, w, b: F.layer_norm(x, [5], w, b), real(3, 5), real(5), real(5)
    yield "rms_norm", lambda x, w: F.rms_norm(x, [5], w), real(2, 3, 5), real(5)
    yield (
        "batch_norm",
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        real(5, 3),
        real(3),
        real(3),
    )
    yield "batch_norm_3d", lambda x: F.batch_norm(x, None, None, training=True), real(2, 3, 5)
    yield (
        "batch_norm_eval",
        lambda x, m, w: F.batch_norm(x, m.to(x.dtype), m.to(x.dtype) + 0.5, w),
        real(5, 3),
        ints(3, 3),
        real(3),
    )
    yield "conv1d", lambda x, w: F.conv1d(x, w, stride=2), real(3, 2, 5), real(3, 2, 2)
    yield "conv1d_grouped", lambda x, w: F.conv1d(x, w, groups=3), real(6, 4), real(3, 2, 2)
    yield (
        "conv1d_depthwise",
        lambda x, w, b: F.conv1d(x, w, b, padding=2, groups=5),
        *(real(2, 5, 3), real(5, 1, 3), real(5)),
    )
    yield (
        "solve_triangular",
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        *(real(3, 3, 3), real(2, 3, 3, 2)),
    )
    yield "searchsorted", torch.searchsorted, fixed([[0, 2, 5], [1, 2, 3]]), ints(6, 2, 5)
    yield (
        "baddbmm_by_keyword",
        lambda c, a, b: c.baddbmm(batch2=b, batch1=a, alpha=0.5),
        *(real(3, 1, 2), real(3, 2, 5), real(3, 5, 2)),
    )
    yield "unfold", lambda x: x.unfold(1, 3, 2), real(3, 7, 2)
    yield (
        "view_as_complex",
        lambda x: torch.view_as_real(torch.view_as_complex(x.clone()) * 2j),
        real(3, 5, 2),
    )
    yield "group_norm", lambda x, w: F.group_norm(x, 2, w), real(3, 4, 2), real(4)
    yield "attention", lambda q, k, m: attend(q, k, k, m), real(3, 2, 4), real(1, 5, 4), real(2, 5)
    for heads in (1, 3):
        yield (
            f"causal attention with {heads} KV heads",
            lambda q, k: attend(q, k, k * 2, is_causal=True, enable_gqa=True),
            real(1, 2 * heads, 3, 4),
            real(1, heads, 5, 4),
        )
    logits, labels = real(4, 5), fixed([4, -100, 0, 2])
    for reduction in ("none", "sum", "mean"):
        yield (
            f"cross_entropy {reduction}",
            lambda x, y, w, r=reduction: F.cross_entropy(
                x, y, w.detach(), reduction=r, label_smoothing=0.1
            ),
            *(logits, labels, real(5, low=1)),
        )
    yield "cross_entropy", F.cross_entropy, logits, labels
    yield "cross_entropy of one class", F.cross_entropy, real(3, 1), ints(1, 3)
    yield "cross_entropy of one token", F.cross_entropy, real(5), ints(5)
    yield (
        "cross_entropy of images",
        lambda x, y: F.cross_entropy(x, y, ignore_index=1),
        real(2, 5, 3),
        ints(5, 2, 3),
    )
    yield "cross_entropy of soft labels", F.cross_entropy, logits, real(4, 5, low=0, high=1)
    yield "kl_div", lambda x, y: F.kl_div(x, y, reduction="batchmean"), logits, real(4, 5, low=0)
    yield "nll_loss", F.nll_loss, logits, labels
    yield (
        "regression",
        lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum")),
        logits,
        logits,
    )


def _kernels():
    lhs, rhs, sizes = real(7, 3), real(3, 3, 2), fixed([2, 0, 4])
    yield "gmm", sw.gmm, lhs, rhs, sizes
    yield (
        "gmm with an offset",
        lambda x, w, out: sw.gmm(
            x,
            w,
            torch.tensor([1, 2, 0, 3, 1]),
            transpose_rhs=True,
            group_offset=1,
            existing_out=out,
            tiling=[8, 128, 128],
        ),
        *(lhs, real(3, 2, 3), real(7, 2)),
    )
    yield "tgmm", sw.tgmm, real(3, 7), real(7, 2), sizes
    yield (
        "tgmm with an offset",
        lambda x, y, out: sw.tgmm(
            x,
            y,
            torch.tensor([1, 2, 0, 3]),
            group_offset=torch.tensor(1),
            num_actual_groups=3,
            existing_out=out,
            tiling=(8, 128, 128),
        ),
        *(real(3, 7), real(7, 2), rhs),
    )
    yield (
        "gmm_backward",
        lambda g, x, w: sw.gmm_backward(g, x, w, torch.tensor([2, 0, 4])),
        real(7, 2),
        lhs,
        rhs,
    )
    yield (
        "experts",
        sw.experts,
        real(5, 4),
        ints(4, 5, 2, low=-1),
        real(5, 2),
        real(3, 6, 4),
        real(3, 4, 3),
    )
    values = torch.arange(-9.0, 9).cos()
    up, down = (sw.quantize(values.view(3, n, -1).repeat(1, 1, 2), "mxfp4") for n in (6, 2))
    yield "quantized gmm", lambda x, rows: sw.gmm(x, down.mT, rows), real(7, 6), sizes
    yield (
        "quantized experts",
        lambda x, ids, weights, w: sw.experts(x, ids, weights, up, w),
        *(real(5, 2), ints(4, 5, 2, low=-1), real(5, 2), real(3, 2, 3)),
    )
    for name, inputs in (("quantized linear", 96), ("quantized linear, padded", 70)):
        yield (
            name,
            lambda x, codes, scales: dense.quantized_linear(x, codes, scales, up.encoding),
            real(5, inputs),
            lambda g: torch.randint(1, 256, (3, 3, 16), generator=g).byte(),
            lambda g: torch.randint(124, 127, (3, 3), generator=g).byte(),
        )
    yield (
        "attention",
        lambda q, k, v, s: sw.attention(q, k, v, [3, 0, 2], window=2, sink=s, softcap=2.0),
        *(real(5, 6, 2), real(5, 2, 2), real(5, 2, 3), real(6)),
    )
    yield (
        "attention with one key head",
        lambda q, k, v: sw.attention(q, k, v, [3]),
        *(real(3, 2, 2), real(3, 1, 2), real(3, 1, 2)),
    )
    yield "fused norm", lambda x, w: fused.rms_norm(x, w, 0.1, 1.0), real(2, 3, 5), real(5)
    yield "fused gate", lambda x, y: fused.gated(x, y, "silu"), real(2, 5), real(2, 5)
    for rows in (1, 2):
        yield (
            f"fused rotary with {rows} rows of angles",
            lambda x, angles: fused.rotary(x, angles.detach().cos(), angles.detach().sin()),
            *(real(2, 3, 3, 5), real(rows, 3, 4)),
        )
    scores = real(3, 3, 5)
    yield (
        "scaled_softmax",
        lambda x, m, s: sw.scaled_softmax(x, m, 0.5, causal=True, sink=s),
        scores,
        real(3, 5),
        real(3),
    )
    yield (
        "scaled_softmax in a window",
        lambda x, m: sw.scaled_softmax(x, m, window=(1, 1)),
        scores,
        bools(3, 1, 5),
    )


CASES = {name: Case(op, tuple(operands), True) for name, op, *operands in _elementwise_cases()}
for _group in (_products, _reductions, _shapes, _layers, _kernels):
    CASES |= {name: Case(op, tuple(operands)) for name, op, *operands in _group()}
