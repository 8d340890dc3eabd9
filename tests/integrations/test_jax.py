"""`shardwise.jax` against JAX's own megablox and ragged_dot, and under JAX's transformations."""

import inspect
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm as megablox_gmm
from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm as megablox_tgmm
from jax.sharding import Mesh, PartitionSpec

import shardwise.jax as sj
from shardwise.ops.pallas import row_product

SIZES = np.int32([10, 0, 70, 1, 0, 0, 120, 55])
F32, BF16 = jnp.float32, jnp.bfloat16


def normal(*shapes, dtype=F32):
    """Values that bf16 holds exactly, so that no rounding of an input parts two results."""
    random = np.random.default_rng(0)
    return [random.standard_normal(s, np.float32).astype(BF16).astype(dtype) for s in shapes]


def with_gradients(function, inputs, grad):
    def run(*inputs):
        out, back = jax.vjp(function, *inputs)
        return out, *back(grad.astype(out.dtype))

    return jax.jit(run)(*inputs)


def assert_same(found, expected):
    """To the order of an fp32 sum, and so to one step of a bf16 result."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs, step = np.float32(ours), np.float32(theirs), float(jnp.finfo(ours.dtype).eps)
        np.testing.assert_allclose(ours, theirs, rtol=step, atol=2e-6 * np.abs(theirs).max())


@pytest.mark.parametrize(("ours", "theirs"), [(sj.gmm, megablox_gmm), (sj.tgmm, megablox_tgmm)])
def test_the_arguments_and_defaults_are_megabloxs(ours, theirs):
    found, expected = (
        [(each.name, each.kind, each.default) for each in inspect.signature(f).parameters.values()]
        for f in (ours, theirs)
    )
    assert found == expected


@pytest.mark.parametrize(
    ("dtypes", "groups", "options"),
    [
        ((F32, F32), 8, {}),
        ((BF16, BF16), 8, {"transpose_rhs": True, "tiling": (64, 256, 128)}),
        ((BF16, BF16), 3, {"preferred_element_type": BF16, "group_offset": jnp.int32(1)}),
        ((BF16, F32), 3, {"tiling": lambda m, k, n: (m // 2, 128, 256)}),
    ],
    ids=["defaults", "transposed", "an offset", "mixed dtypes and the first groups"],
)
def test_gmm_and_its_gradients_are_megabloxs(dtypes, groups, options):
    weights = (groups, 140, 200) if options.get("transpose_rhs") else (groups, 200, 140)
    lhs, rhs, grad = normal((256, 200), weights, (256, 140))
    inputs = lhs.astype(dtypes[0]), rhs.astype(dtypes[1])
    assert_same(
        *(
            with_gradients(lambda a, b, f=f: f(a, b, SIZES, **options), inputs, grad)
            for f in (sj.gmm, partial(megablox.gmm, interpret=True))
        )
    )


def test_tgmm_and_existing_out_are_megabloxs():
    lhs, rhs, weights, rows = normal((256, 200), (256, 140), (3, 200, 140), (256, 140))
    common = SIZES, F32, (128, 128, 128), jnp.int32(1)
    found, expected = (
        [
            gmm(lhs, weights, *common, jnp.asarray(rows), False, True),
            tgmm(lhs.T, rhs, *common, 3, jnp.asarray(weights), True),
            tgmm(lhs.T.astype(BF16), rhs.astype(BF16), SIZES, interpret=True),
        ]
        for gmm, tgmm in [(sj.gmm, sj.tgmm), (megablox_gmm, megablox_tgmm)]
    )
    assert_same(found, expected)


def test_tgmms_gradients_are_those_of_plain_products():
    """megablox's tgmm has no gradient to compare with."""
    edges = np.cumsum([0, *SIZES])[1:5]

    def ours(lhs, rhs, existing):
        return sj.tgmm(lhs, rhs, SIZES, group_offset=1, num_actual_groups=3, existing_out=existing)

    def plain(lhs, rhs, existing):
        return existing + jnp.stack([lhs[:, a:b] @ rhs[a:b] for a, b in pairwise(edges)])

    *inputs, grad = normal((130, 260), (260, 9), (3, 130, 9), (3, 130, 9))
    assert_same(*(with_gradients(f, inputs, grad) for f in (ours, plain)))


@pytest.mark.parametrize("check_vma", [False, True])
def test_four_devices_give_one_devices_output_and_gradients(check_vma):
    """With check_vma the interpreter cannot run, so that case checks the sums between devices."""
    whole, split = PartitionSpec(), PartitionSpec("ep")
    mesh = Mesh(np.array(jax.devices()), ("ep",))
    assert mesh.size == 4

    @jax.shard_map(mesh=mesh, in_specs=(whole, split), out_specs=whole, check_vma=check_vma)
    def expert_parallel(lhs, rhs):
        return lax.psum(sj.gmm(lhs, rhs, SIZES, group_offset=2 * lax.axis_index("ep")), "ep")

    *inputs, grad = normal((260, 130), (8, 130, 9), (260, 9))
    found = with_gradients(expert_parallel, inputs, grad)
    assert_same(found, with_gradients(lambda a, b: sj.gmm(a, b, SIZES), inputs, grad))
    assert_same(found, with_gradients(lambda a, b: lax.ragged_dot(a, b, SIZES), inputs, grad))


def test_existing_out_under_shard_maps_checks():
    whole, split = PartitionSpec(), PartitionSpec("ep")

    def both(lhs, rhs, rows, first):
        out = sj.gmm(lhs, rhs, SIZES, group_offset=first, existing_out=rows, transpose_rhs=True)
        options = {"group_offset": first, "num_actual_groups": 2, "existing_out": rhs}
        return sj.tgmm(out.T, lhs, SIZES, **options) + out.sum(0)[:, None]

    @jax.shard_map(mesh=Mesh(jax.devices(), "ep"), in_specs=(whole, split, whole), out_specs=split)
    def at_once(*inputs):
        return both(*inputs, 2 * lax.axis_index("ep"))

    def in_turn(lhs, rhs, rows):
        return jnp.concatenate([both(lhs, rhs[i : i + 2], rows, i) for i in range(0, 8, 2)])

    *inputs, grad = normal((260, 5), (8, 3, 5), (260, 3), (8, 3, 5))
    assert_same(*(with_gradients(f, inputs, grad) for f in (at_once, in_turn)))


def test_second_derivatives_vmap_and_remat_are_ragged_dots():
    lhs, rhs = map(jnp.asarray, normal((2, 256, 5), (8, 5, 3)))

    def penalty(product, mapped, rhs):
        loss = jax.checkpoint(lambda rows: jnp.sin(product(rows, rhs, SIZES)).sum())
        return (mapped(jax.grad(loss))(lhs) ** 2).sum()

    pairs = [(sj.gmm, jax.vmap), (lax.ragged_dot, lambda f: partial(lax.map, f))]
    results = [jax.jit(jax.grad(partial(penalty, *pair)))(rhs) for pair in pairs]
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [F32, BF16, jnp.float16])
def test_it_traces_under_jaxs_strictest_settings(dtype):
    def both(lhs, rhs, rows):
        out = sj.gmm(lhs, rhs, SIZES, dtype, existing_out=rows)
        return sj.tgmm(lhs.T, out, SIZES, dtype, existing_out=rhs).sum()

    inputs = [jax.ShapeDtypeStruct(s, dtype) for s in [(256, 3), (8, 3, 5), (256, 5)]]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert list(jax.eval_shape(jax.grad(both, (0, 1, 2)), *inputs)) == inputs


def test_new_sizes_and_offsets_cause_no_new_trace(monkeypatch):
    traces, launch = [], row_product.launch
    monkeypatch.setattr(row_product, "launch", lambda *a: traces.append(a) or launch(*a))
    lhs, rhs = jnp.ones((11, 2)), jnp.ones((1, 2, 1))
    for sizes, offset, live in [([4, 7], 0, [*range(4)]), ([9, 1], 1, [9])]:
        out = sj.gmm(lhs, rhs, jnp.array(sizes), group_offset=jnp.array([offset]))
        assert np.flatnonzero(out).tolist() == live
    assert len(traces) == 1


@pytest.mark.parametrize("shape", [(0, 3, 2, 2), (4, 0, 2, 2), (4, 3, 0, 2), (4, 3, 2, 0)])
def test_an_empty_operand_gives_zeros(shape):
    m, k, n, groups = shape
    sizes, inputs = jnp.ones(groups, int), normal((m, k), (groups, k, n))
    found = with_gradients(lambda a, b: sj.gmm(a, b, sizes), inputs, jnp.ones((m, n)))
    found += (sj.tgmm(inputs[0].T, jnp.ones((m, n)), sizes),)
    assert [each.shape for each in found] == [(m, n), (m, k), (groups, k, n), (groups, k, n)]
    assert not any(each.any() for each in found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lhs": np.ones(4, "f")}, r"must have shape \[m, k\]"),
        ({"rhs": np.ones((2, 5, 3), "f")}, "differ in k"),
        ({"lhs": np.ones((4, 3), "i")}, "lhs is int32"),
        ({"group_sizes": np.ones(2, "f")}, "group_sizes is float32"),
        ({"group_offset": np.ones(2, "i")}, "must be one integer"),
        ({"group_offset": 0.5}, "group_offset is float32"),
        ({"existing_out": np.ones((4, 5), BF16)}, r"preferred_element_type: float32\[4, 5\]"),
        ({"preferred_element_type": jnp.int32}, "preferred_element_type is int32"),
        ({"tiling": (128, 128)}, "three positive integers"),
        ({"tiling": lambda m, k, n: (0, k, n)}, "three positive integers"),
    ],
)
def test_a_mistake_is_a_value_error_as_in_megablox(change, message):
    arguments = {"lhs": np.ones((4, 3), "f"), "rhs": np.ones((2, 3, 5), "f"), **change}
    with pytest.raises(ValueError, match=message):
        sj.gmm(**{"group_sizes": np.int32([1, 3]), **arguments})


def test_interpreting_on_a_gpu_is_not_silent(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.warns(RuntimeWarning, match="On gpu they are interpreted"):
        jax.eval_shape(sj.gmm, *normal((256, 2), (8, 2, 2)), SIZES)
