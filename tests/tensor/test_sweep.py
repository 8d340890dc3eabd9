import pytest

import shardwise as sw
from tests.pool import run
from tests.tensor.op_cases import CASES
from tests.tensor.sweep import sweep

MESHES = [sw.Mesh(tp=2), sw.Mesh(tp=3), sw.Mesh(dp=2, tp=2)]


@pytest.mark.parametrize("elementwise", [True, False], ids=["elementwise", "others"])
@pytest.mark.parametrize("mesh", [*MESHES, sw.Mesh(dp=1, tp=2)], ids=str)
def test_a_sample_of_placements(mesh, elementwise):
    names = [name for name, case in CASES.items() if case.elementwise == elementwise]
    sample = 1 if elementwise or 1 in mesh.shape else 2
    assert run(mesh.size, sweep, names, mesh, sample) == [sample * len(names)] * mesh.size


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_every_placement(mesh, name):
    assert min(run(mesh.size, sweep, [name], mesh, timeout=3600)) > 20
