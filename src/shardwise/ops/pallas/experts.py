"""The experts layer on JAX arrays, for JAX to differentiate. `ops/experts/` gives the meanings."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from shardwise.ops.pallas.launch import Options
from shardwise.ops.pallas.matmul import gmm

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class Projection(NamedTuple):
    """Each expert's [out, in] weight, and LoRA's factors if it has them."""

    weight: Array
    a: Array | None
    b: Array | None


@partial(jax.jit, static_argnums=(5, 6, 7))
def experts(
    x: Array,
    ids: Array,
    weights: Array,
    gate_up: Projection,
    down: Projection,
    scale: float,
    activation: str,
    options: Options,
) -> Array:
    """Rows are only ever permuted, so no gradient is a scatter that adds."""
    (tokens, choices), count = ids.shape, len(down.weight)
    ours = (ids >= 0) & (ids < count)
    expert_of_slot = jnp.where(ours, ids, count).reshape(-1)
    slots = jnp.argsort(expert_of_slot, stable=True)
    before = expert_of_slot[:, None] < jnp.arange(count + 1)[None]
    bounds = jnp.sum(before, axis=0, dtype=jnp.int32)

    def times(rows: Array, matrices: Array) -> Array:
        return gmm(rows, matrices, None, bounds, True, x.dtype, options)

    def project(rows: Array, projection: Projection) -> Array:
        weight, a, b = projection
        out = times(rows, weight)
        return out if a is None or b is None else out + times(times(rows, a) * scale, b)

    # Repeated in fp32, so that the gradient's sum over a token's slots is rounded once.
    rows = jnp.repeat(x.astype(jnp.float32), choices, axis=0).astype(x.dtype)
    preactivation = project(rows.at[slots].get(unique_indices=True), gate_up)
    gate, up = jnp.split(preactivation.astype(jnp.float32), 2, axis=1)
    rows = project((_ACTIVATIONS[activation](gate) * up).astype(x.dtype), down)
    rows = rows.at[jnp.argsort(slots)].get(unique_indices=True).astype(jnp.float32)
    weights = jnp.where(ours, weights, 0).astype(jnp.float32)
    return (rows.reshape(tokens, choices, x.shape[1]) * weights[..., None]).sum(1).astype(x.dtype)
