"""The kernels in JAX's TPU interpreter, which models a TPU's memory, and faults planted in them.

The plain interpreter passes both planted faults.
"""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

from shardwise.ops.pallas import group_sum, launch, row_product
from tests.ops.pallas.cases import EDGES, Case, check

# Memory starts as NaN, a read out of range raises, and parallel axes run in a shuffled order.
STRICT = pltpu.InterpretParams(random_seed=1)
SHARED_TILES, ITS_STEPS = Case((60, 0, 100, 70, 30), 300, 8, 8), 7


@pytest.fixture
def plant(monkeypatch):
    """Changes one module's kernel on its way to being launched."""

    def plant(module, change):
        def changed(kernel, *rest):
            # The interpreter can shuffle only an axis whose length it knows.
            grid = tuple(size or ITS_STEPS for size in kernel.grid)
            return launch.launch(change(kernel._replace(grid=grid)), *rest)

        monkeypatch.setattr(module, "launch", changed)
        jax.clear_caches()

    yield plant
    # Or the next call would run the faulty kernel, or raise its error again.
    jax.clear_caches()
    pltpu.reset_tpu_interpret_mode_state()
    jax._src.dispatch.runtime_tokens.clear()


@pytest.mark.parametrize("name", EDGES)
def test_an_edge_case(name):
    check(EDGES[name], STRICT)


@pytest.mark.exhaustive
def test_two_cores_do_not_race(capfd):
    two_cores = pltpu.InterpretParams(num_cores_or_threads=2, detect_races=True)
    check(EDGES["remainders and empty groups"], two_cores)
    assert "RACE DETECTED" not in capfd.readouterr().out


def test_a_block_out_of_range_is_caught(plant):
    def unclamped(kernel):
        def block(ni, step, ki, edges, owners, tiles):
            return jnp.maximum(owners[step] - 1, 0), 0, 0

        return kernel._replace(rhs=dataclasses.replace(kernel.rhs, index_map=block))

    plant(row_product, unclamped)
    check(SHARED_TILES, interpret=True)
    with pytest.raises(Exception, match="Out-of-bounds block index"):
        check(SHARED_TILES, STRICT)


@pytest.mark.parametrize(
    ("module", "axis"), [(row_product, 1), (group_sum, 2)], ids=["gmm", "tgmm"]
)
def test_a_wrongly_parallel_axis_is_caught(plant, module, axis):
    def parallel(kernel):
        semantics = list(kernel.semantics)
        semantics[axis] = "parallel"
        return kernel._replace(semantics=tuple(semantics))

    plant(module, lambda kernel: kernel)
    check(SHARED_TILES, STRICT)
    plant(module, parallel)
    check(SHARED_TILES, interpret=True)
    with pytest.raises(Exception, match=r"Revisited block|elements are wrong"):
        check(SHARED_TILES, STRICT)
