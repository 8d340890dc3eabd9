"""Where the tests run Triton kernels: on the GPU, or else on the CPU in the interpreter."""

from importlib.util import find_spec

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
