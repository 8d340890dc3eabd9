import pytest
import torch

from tests.ops.softmax.suite import Backend

BACKENDS = [
    pytest.param(Backend("reference"), id="reference"),
]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def fresh_memory_holds_nan():
    """Exposes any element that a kernel leaves unwritten."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)
