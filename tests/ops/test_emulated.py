"""The kernels of instruction sets that this CPU may lack, with their intrinsics emulated."""

import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.ops import native

ROOT = Path(__file__).parents[2]
RUN_THE_SUITES = """
import sys, pytest
from shardwise.ops import native

isa, library = sys.argv[1:]
built = native._path
native._path = lambda name: library if name == isa else built(name)
native.cpu_supports = lambda name: name == isa
assert native.instruction_sets() == (isa,)
suites = [f"tests/ops/{op}" for op in ("matmul", "softmax", "attention", "fused")]
suites += ["--ignore=tests/ops/matmul/test_native.py"]
sys.exit(pytest.main([*suites, "-q", "-k", "not triton and not reference"]))
"""


@pytest.mark.exhaustive
@pytest.mark.skipif("avx2" not in native.instruction_sets(), reason="the emulation needs AVX2")
@pytest.mark.parametrize("isa", ["amx", "avx512_bf16", "avx512"])
def test_the_kernel_suites_pass(isa, tmp_path):
    library = tmp_path / "emulated.so"
    flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-mavx2", "-mfma", "-mf16c"]
    flags += [f"-DSHARDWISE_{isa.upper()}", "-include", "tests/ops/emulated_x86.h"]
    subprocess.run(["g++", *flags, *ROOT.glob("csrc/*.cpp"), "-o", library], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-c", RUN_THE_SUITES, isa, library], cwd=ROOT, check=True)
