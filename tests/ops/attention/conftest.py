import contextlib

import pytest
import torch

from shardwise.ops import native
from tests.gpu.device import DEVICE, needs_triton
from tests.ops.attention.suite import Backend

# Each case is slow: the interpreter runs it, or a GPU compiles for its head sizes.
TRITON = Backend("triton", DEVICE, examples=8 if DEVICE == "cuda" else 4)
BACKENDS = [
    pytest.param(Backend("reference"), id="reference"),
    *(pytest.param(Backend("cpu", isa=isa), id=f"cpu-{isa}") for isa in native.instruction_sets()),
    pytest.param(TRITON, id="triton", marks=needs_triton),
]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    isa = request.param.isa
    with native.forced(isa) if isa else contextlib.nullcontext():
        yield request.param


@pytest.fixture(scope="module", autouse=True)
def fresh_memory_holds_nan():
    """Exposes any element that a kernel leaves unwritten."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)
