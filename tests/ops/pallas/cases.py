"""Cases for `shardwise.jax`, judged by NumPy in fp64. `make tpu-check` runs them on a TPU."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import shardwise.jax as sj


class Case(NamedTuple):
    sizes: tuple[int, ...]
    m: int
    k: int
    n: int
    offset: int = 0
    groups: int | None = None
    transpose: bool = False
    existing: bool = False
    dtype: str = "float32"
    tiling: tuple[int, int, int] | None = (128, 128, 128)

    @property
    def local(self):
        return len(self.sizes) if self.groups is None else self.groups

    def spans(self):
        """Each local group's rows, with sizes clamped as the contract says."""
        ends = np.minimum(np.cumsum([0, *np.maximum(self.sizes, 0)]), self.m)
        at = np.clip(self.offset + np.arange(self.local + 1), 0, len(self.sizes))
        return [slice(*ends[at[group : group + 2]]) for group in range(self.local)]


EDGES = {
    "remainders and empty groups": Case((0, 130, 0, 1, 60, 0), 200, 130, 140),
    "transposed, with an offset": Case((7, 125, 3, 20), 160, 260, 9, 1, 2, True, dtype="bfloat16"),
    "existing rows on both sides": Case((130, 5, 130), 270, 5, 130, 1, 1, existing=True),
    "groups that end on a tile's edge": Case((128, 0, 128, 0), 256, 128, 128, dtype="float16"),
    "every group empty": Case((0, 0), 5, 3, 2, existing=True),
    "sizes out of range": Case((-4, 3, 2**31 - 1, 2**31 - 1), 9, 4, 4),
    "an offset past the end": Case((3, 4), 8, 4, 4, offset=1, groups=3),
    "one of everything": Case((1,), 1, 1, 1, tiling=None),
}


def operands(case):
    """lhs, rhs, the output's gradient and two existing outputs. Rows in no group hold NaN."""
    normal = np.random.default_rng(0).standard_normal
    m, k, n, groups = case.m, case.k, case.n, case.local
    shapes = [(m, k), (groups, n, k) if case.transpose else (groups, k, n), (m, n), (m, n)]
    lhs, rhs, grad, rows = (normal(shape, np.float32) for shape in shapes)
    spans = case.spans()
    lhs[: spans[0].start] = lhs[spans[-1].stop :] = np.nan
    arrays = lhs, rhs, grad, rows, normal((groups, k, n), np.float32)
    return [array.astype(jnp.dtype(case.dtype)) for array in arrays]


def ours(case, interpret=False):
    """A function from the operands and the sizes to gmm, its gradients, and tgmm."""

    def run(lhs, rhs, grad, rows, matrices, sizes):
        common = sizes, case.dtype, case.tiling, jnp.int32(case.offset)
        rows, matrices = (rows, matrices) if case.existing else (None, None)
        out, back = jax.vjp(
            lambda lhs, rhs, rows: sj.gmm(lhs, rhs, *common, rows, case.transpose, interpret),
            *(lhs, rhs, rows),
        )
        summed = sj.tgmm(lhs.T, grad, *common, case.local, matrices, interpret)
        return [out, *jax.tree.leaves(back(grad)), summed]

    return run


def exact(case, *arrays):
    lhs, rhs, grad, rows, matrices = (array.astype(np.float64) for array in arrays)
    rhs = rhs.swapaxes(1, 2) if case.transpose else rhs
    out, grad_rows = rows * case.existing, grad.copy()
    grad_lhs, grad_rhs = np.zeros_like(lhs), np.zeros_like(rhs)
    for group, span in enumerate(case.spans()):
        out[span], grad_rows[span] = lhs[span] @ rhs[group], 0
        grad_lhs[span], grad_rhs[group] = grad[span] @ rhs[group].T, lhs[span].T @ grad[span]
    gradients = [grad_lhs, grad_rhs.swapaxes(1, 2) if case.transpose else grad_rhs, grad_rows]
    return [out, *gradients[: 2 + case.existing], grad_rhs + matrices * case.existing]


def check(case, interpret=False):
    """Every element is an fp32 sum of exact products, rounded once."""
    arrays = operands(case)
    found = jax.jit(ours(case, interpret))(*arrays, np.int32(case.sizes))
    magnitudes = exact(case, *map(np.abs, arrays))
    kind = jnp.finfo(case.dtype)
    for got, right, magnitude in zip(found, exact(case, *arrays), magnitudes, strict=True):
        assert (got.shape, got.dtype) == (right.shape, case.dtype)
        allowed = float(kind.eps) / 2 * (np.abs(right) + float(kind.tiny)) + 1e-6 * magnitude
        wrong = ~(np.abs(np.asarray(got, np.float64) - right) <= allowed)
        assert not wrong.any(), f"{wrong.sum()} elements are wrong, first {np.argwhere(wrong)[0]}"


# Rows, k, n and local groups of one device's expert matmuls.
MODELS = {
    "Mixtral-8x7B gate and up": (8192, 4096, 28672, 8),
    "Mixtral-8x7B down": (8192, 14336, 4096, 8),
    "Qwen3-30B-A3B gate and up": (32768, 2048, 1536, 128),
    "Qwen3-30B-A3B down": (32768, 768, 2048, 128),
    "DeepSeek-V3 gate and up": (65536, 7168, 4096, 32),
    "gpt-oss-120b gate and up": (16384, 2880, 5760, 128),
    "Mixtral-8x7B decoding": (16, 4096, 28672, 8),
    "LoRA of rank 8": (32768, 2048, 8, 128),
}
