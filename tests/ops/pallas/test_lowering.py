"""Forward and backward lower for each TPU, and fit its memories, which lowering does not check.

Lowering stops before Mosaic's compiler, which needs libtpu.
"""

import contextlib
import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

import shardwise.jax as sj
from shardwise import UsageError
from tests.ops.pallas.cases import MODELS

MIB = 2**20
# JAX's name for each chip, its cores, and a core's MiB of VMEM. None is a chip that is not known.
CHIPS = {
    "v4": ("TPU v4", 2, 16),
    "v5e": ("TPU v5 lite", 1, 128),
    "v5p": ("TPU v5p", 2, 64),
    "v6e": ("TPU v6 lite", 1, 128),
    "7x": ("TPU7x", 1, 64),
    None: (None, 1, 16),
}
SMEM = MIB


def device_of(chip):
    # JAX 0.10.0 takes no platform.
    return AbstractDevice(*[*CHIPS[chip][:2], "tpu"][: len(dataclasses.fields(AbstractDevice))])


def on(chip):
    if chip is None:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device_of(chip)))


def traced(m, k, n, groups, dtype="bfloat16", transpose=True, existing=False, **options):
    """A function for the output and its gradients, and its arguments' shapes."""

    def step(lhs, rhs, sizes):
        def product(lhs, rhs):
            rows = jnp.ones((m, n), dtype) if existing else None
            return sj.gmm(
                lhs, rhs, sizes, dtype, existing_out=rows, transpose_rhs=transpose, **options
            )

        out, back = jax.vjp(product, lhs, rhs)
        return out, back(out)

    shapes = [(m, k), (groups, n, k) if transpose else (groups, k, n)]
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return jax.jit(step), [*arguments, jax.ShapeDtypeStruct((groups,), jnp.result_type(int))]


def kernels(step, arguments):
    """The three calls that a TPU would compile."""

    def calls(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name != "pallas_call":
                for inner in jaxprs_in_params(equation.params):
                    yield from calls(inner)
            elif not equation.params["interpret"]:
                yield equation.params

    found = list(calls(step.trace(*arguments).jaxpr.jaxpr))
    assert len(found) == 3
    return found


def buffers(kernel):
    """What the kernel's own signature holds: scalars, pipelined blocks and scratch."""
    refs, grid = [var.aval for var in kernel["jaxpr"].invars], kernel["grid_mapping"]
    first, last = grid.num_index_operands, len(refs) - grid.num_scratch_operands
    return refs[:first], refs[first:last], refs[last:]


def size(ref):
    """In bytes, padded to whole registers of 8 by 128 words."""
    *rows, columns = ref.shape
    return math.ceil(math.prod(rows) * ref.dtype.itemsize / 32) * math.ceil(columns / 128) * 4096


def assert_lowers(step, arguments):
    module = jax.export.export(step, platforms=["tpu"])(*arguments).mlir_module()
    assert module.count("@tpu_custom_call") == 3
    assert "callback" not in module


def assert_fits(kernel, chip):
    scalars, blocks, scratch = buffers(kernel)
    limit = kernel["compiler_params"].vmem_limit_bytes or 16 * MIB
    # Two buffers a block, and room for an fp32 copy of each.
    needed = sum(size(ref) * (2 + 4 / ref.dtype.itemsize) for ref in blocks)
    assert needed + sum(map(size, scratch)) <= limit <= CHIPS[chip][2] * MIB
    assert sum(math.ceil(ref.size / 1024) * 4096 for ref in scalars) <= SMEM
    assert "float16" not in {ref.dtype.name for ref in blocks}


def sweep():
    """Every model on every chip, of which CI takes each model once and each chip at least once."""
    for row, model in enumerate(MODELS):
        for column, chip in enumerate(CHIPS):
            marks = () if row % len(CHIPS) == column else pytest.mark.exhaustive
            yield pytest.param(model, chip, "bfloat16", True, marks=marks)
            yield pytest.param(model, chip, "float32", False, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("model", "chip", "dtype", "transpose"), list(sweep()))
def test_a_real_shape_lowers_and_fits(model, chip, dtype, transpose):
    with on(chip):
        call = traced(*MODELS[model], dtype, transpose, existing=not transpose)
        assert_lowers(*call)
        for kernel in kernels(*call):
            assert_fits(kernel, chip)


@pytest.mark.parametrize(("dtype", "x64"), [("float16", False), ("float32", True)])
def test_an_odd_shape_lowers_and_multiplies_fp32_exactly(dtype, x64):
    with on("v4"), jax.enable_x64(x64):
        call = traced(300, 4201, 5, 3, dtype, transpose=False, existing=True)
        assert_lowers(*call)
        for kernel in kernels(*call):
            assert_fits(kernel, "v4")
            text = str(kernel["jaxpr"])
            assert 0 < text.count("dot_general") == text.count("precision=(Precision.HIGHEST")


def test_it_lowers_under_shard_map_with_its_checks_on():
    mesh = AbstractMesh((4,), ("ep",), (AxisType.Auto,), abstract_device=device_of("v6e"))
    specs = PartitionSpec(), PartitionSpec("ep"), PartitionSpec()

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=PartitionSpec())
    def loss(lhs, rhs, sizes):
        out = sj.gmm(lhs, rhs, sizes, group_offset=2 * jax.lax.axis_index("ep"))
        return jax.lax.psum(out.sum(), "ep")

    shapes = zip([(512, 256), (8, 256, 256), (8,)], ["bfloat16", "bfloat16", "int32"], strict=True)
    arguments = [
        jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, spec))
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    assert_lowers(jax.jit(jax.value_and_grad(loss, (0, 1))), arguments)


def blocks_of(**options):
    call = traced(4096, 2048, 1024, 8, transpose=False, **options)
    return [[ref.shape for ref in buffers(kernel)[1][:2]] for kernel in kernels(*call)]


def test_tiles_follow_the_chip_unless_they_are_given():
    with on("v4"):
        small = blocks_of()
    with on("v6e"):
        large, given = blocks_of(), blocks_of(tiling=(128, 128, 128))
    assert math.prod(small[0][1]) < math.prod(large[0][1])
    assert given == [[(128, 128)] * 2] * 3


def test_each_product_can_have_its_own_tiling():
    tilings = (8, 128, 9999), lambda m, k, n: (m // 16, k // 4, n // 16), (512, 256, 128)
    assert blocks_of(tiling=tilings) == [
        [(8, 128), (128, 1024)],
        [(256, 256), (128, 256)],
        [(512, 256), (512, 128)],
    ]


@pytest.mark.parametrize(
    ("shape", "tiling", "message"),
    [
        ((8192, 4096, 4096, 8), (4096,) * 3, "needs 256 MiB of VMEM, and TPU v6e has 128"),
        ((1024, 128, 128, 10**6), None, "KiB of SMEM, and may take 512"),
        ((2**30, 128, 128, 8), None, "Split the rows or the groups"),
    ],
)
def test_what_cannot_fit_is_refused(shape, tiling, message):
    with on("v6e"), pytest.raises(UsageError, match=message):
        kernels(*traced(*shape, tiling=tiling))
