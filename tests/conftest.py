import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported

# JAX looks for no accelerator, simulates four devices, and compiles quickly rather than well.
os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "JAX_NUM_CPU_DEVICES": "4"}
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

# torchax needs an older torch than the rest, and changes torch as it is imported.
collect_ignore = ["torchax"]

# Seeded, and with no deadline: a run must not depend on chance or on the machine's load.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def outside_data():
    """The folder of test data that others wrote."""
    folder = os.environ.get("SHARDWISE_TEST_DATA")
    if not folder:
        pytest.skip("needs test data that others wrote: set SHARDWISE_TEST_DATA to its folder")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWISE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
