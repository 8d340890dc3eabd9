import contextlib
from importlib.util import find_spec

import pytest
import torch

from shardwise.ops import native
from tests.gpu.device import DEVICE, needs_triton
from tests.ops.matmul.suite import Backend

needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
BACKENDS = [
    pytest.param(Backend("reference"), id="reference"),
    *(pytest.param(Backend("cpu", isa=isa), id=f"cpu-{isa}") for isa in native.instruction_sets()),
    pytest.param(Backend("triton", DEVICE, 4, DEVICE != "cpu"), id="triton", marks=needs_triton),
    pytest.param(Backend("torch", DEVICE, 10, False), id="torch"),
    pytest.param(Backend("pallas", examples=4, large=False), id="pallas", marks=needs_jax),
    pytest.param(Backend("pallas"), id="pallas-whole", marks=[needs_jax, pytest.mark.exhaustive]),
]


# Pallas's experts are the reference's steps around its gmm, and JAX compiles each new shape slowly.
# Quantized weights are decoded before it sees them.
SAMPLED_ON_PALLAS = ("matmul/test_experts.py", "matmul/test_quantized.py")
PALLAS_SAMPLE = (
    "test_gmm_and_its_gradient_are_those_of_the_decoded_weights[pallas-mxfp4]",
    "test_output_and_gradients_match_fp64[pallas-dtype1]",
    "test_lora_equals_the_merged_weights[pallas-8-dtype0]",
    "test_an_empty_shard",
    "test_slots_that_are_not_ours",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_sampled = (
            any(file in item.nodeid for file in SAMPLED_ON_PALLAS) and "[pallas" in item.name
        )
        if is_sampled and not item.name.startswith(PALLAS_SAMPLE):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """Tests make their tensors on the default device, which this sets."""
    chosen = request.param
    with contextlib.ExitStack() as stack:
        if chosen.isa:
            stack.enter_context(native.forced(chosen.isa))
        if chosen.device != "cpu":
            stack.enter_context(torch.device(chosen.device))
        yield chosen


@pytest.fixture(scope="module", autouse=True)
def fresh_memory_holds_nan():
    """Exposes any element that a kernel leaves unwritten."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
