"""What the two kernels share: their options, their launch and their arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from shardwise.ops.pallas import tiles as tile_model
from shardwise.ops.pallas.schedule import Schedule
from shardwise.ops.pallas.tiles import Chip, Product, Tiles
from shardwise.ops.tiling import checked_tiling

Ref = Any
Tiling = tuple[int, int, int] | Callable[[int, int, int], tuple[int, int, int] | None] | None
"""The tile sizes along m, k and n, or a function from (m, k, n) to them. None asks the model."""


class Options(NamedTuple):
    """Static: a change causes a new trace."""

    chip: Chip | None = None
    tiling: Tiling = None
    gradient_tilings: tuple[Tiling, Tiling] | None = None
    """For the products that give the gradients of lhs and rhs. By default, `tiling`."""
    interpret: bool | pltpu.InterpretParams = False
    """With False, a kernel is compiled on a TPU and interpreted anywhere else."""

    def tiles(self, product: Product) -> Tiles:
        given = self.tiling(*product[:3]) if callable(self.tiling) else self.tiling
        return tile_model.choose(product, self.chip, checked_tiling(given))

    def for_gradient(self, operand: int) -> "Options":
        if self.gradient_tilings is None:
            return self
        return self._replace(tiling=self.gradient_tilings[operand], gradient_tilings=None)


class Kernel(NamedTuple):
    name: str
    body: Callable[..., None]
    """Takes the schedule's three arrays, lhs, rhs, existing or None, the output and the sum."""
    grid: tuple[int | None, ...]
    """None stands for the schedule's steps."""
    semantics: tuple[Literal["parallel", "arbitrary"], ...]
    lhs: pl.BlockSpec
    rhs: pl.BlockSpec
    out: pl.BlockSpec
    out_shape: tuple[int, ...]
    sum_shape: tuple[int, int]
    in_xla: Callable[[Array, Array, Array | None, Array], Array]
    """The same result from lhs, rhs, existing and the schedule's edges, slowly and in fp32."""


def launch(
    kernel: Kernel,
    schedule: Schedule,
    operands: tuple[Array, Array, Array | None],
    out_dtype: np.dtype[Any],
    cost: pl.CostEstimate,
    options: Options,
) -> Array:
    lhs, _, existing = operands
    # Under shard_map, the result varies over the same mesh axes as the operands.
    axes = jax.typeof(lhs).manual_axis_type

    def call(interpret: bool | pltpu.InterpretParams) -> Callable[..., Array]:
        return lambda schedule, operands: pl.pallas_call(
            kernel.body,
            jax.ShapeDtypeStruct(kernel.out_shape, out_dtype, manual_axis_type=axes),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=3,
                grid=tuple(schedule.steps if size is None else size for size in kernel.grid),
                in_specs=[kernel.lhs, kernel.rhs, None if existing is None else kernel.out],
                out_specs=kernel.out,
                scratch_shapes=[pltpu.VMEM(kernel.sum_shape, jnp.float32)],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=kernel.semantics,
                vmem_limit_bytes=tile_model.vmem_limit(options.chip),
            ),
            cost_estimate=cost,
            interpret=interpret,
            name=kernel.name,
        )(*schedule[:3], *operands)

    def in_xla(schedule: Schedule, operands: tuple[Array, Array, Array | None]) -> Array:
        return kernel.in_xla(*operands, schedule.edges).astype(out_dtype)

    if isinstance(options.interpret, pltpu.InterpretParams):
        return call(options.interpret)(schedule, operands)
    # JAX's interpreters refuse operands that vary, as they do under shard_map's check_vma=True.
    interpreted = in_xla if axes.varying else call(True)
    if options.interpret:
        return interpreted(schedule, operands)
    return lax.platform_dependent(schedule, operands, tpu=call(False), default=interpreted)


def cost(product: Product, tiles: Tiles) -> pl.CostEstimate:
    """For XLA's scheduler and the profiler."""
    return pl.CostEstimate(
        flops=2 * product.m * product.k * product.n,
        transcendentals=0,
        bytes_accessed=tile_model.hbm_bytes(product, tiles),
    )


def dot(a: Array, b: Array, b_axis: int) -> Array:
    """Contracts the columns of `a` with `b_axis` of `b`, into fp32."""
    # By default a TPU rounds fp32 operands to bf16, which no interpreter shows.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    contracted = ((1,), (b_axis,))
    return lax.dot_general(a, b, (contracted, ((), ())), precision, jnp.float32)


def within(shape: Sequence[int], axis: int, start: Array | int, stop: Array | int) -> Array:
    index = lax.broadcasted_iota(jnp.int32, shape, axis)
    return (index >= start) & (index < stop)


def masked(block: Array, axis: int, start: Array | int, stop: Array | int) -> Array:
    """The block in fp32, and zero outside start..stop. A select, since the rest may be NaN."""
    wide = block.astype(jnp.float32)
    return lax.select(within(block.shape, axis, start, stop), wide, jnp.zeros_like(wide))
