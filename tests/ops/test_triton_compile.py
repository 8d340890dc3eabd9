"""What the compiler makes of the kernels that real work launches, on each architecture."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from shardwise.ops.triton import cards
from tests.gpu.offline import QUANTIZED, WORKLOADS

KIB = 1024
# The most shared memory that one program may have, from NVIDIA's programming guide. A
# multiprocessor has 1 KiB more, and sets 1 KiB aside for each program.
SHARED_MEMORY = {
    80: 163 * KIB,
    86: 99 * KIB,
    89: 99 * KIB,
    90: 227 * KIB,
    100: 227 * KIB,
    120: 99 * KIB,
}
REGISTERS = 65536
SOFTMAX = ["softmax", "softmax-causal", "softmax-online"]
PRODUCTION = {
    80: ["gmm", "gmm-fp8", "experts", *SOFTMAX],
    86: ["experts", "gmm-mxfp4"],
    90: ["gmm", "gmm-fp32-out", "experts", "experts-nf4", *SOFTMAX],
}


def compiled(capability, workloads):
    """In another process, since Triton either interprets or compiles from its import on."""
    process = subprocess.run(
        [sys.executable, "-m", "tests.gpu.offline", str(capability), *workloads],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    assert {kernel["workload"] for kernel in kernels} == set(workloads)
    return [kernel for kernel in kernels if kernel["kernel"] != "_schedule_kernel"]


def matmuls(kernels):
    found = [k for k in kernels if k["kernel"].startswith(("_row_product", "_group_sum"))]
    assert found
    return found


def tiles_of(kernel, capability):
    card = cards.BY_CAPABILITY.get(divmod(capability, 10), cards.OTHER)
    if "group_sum" in kernel["kernel"]:
        return card.tgmm
    role = "gate_backward" if "gate_backward" in kernel["kernel"] else "gmm"
    return getattr(card, f"quantized_{role}" if kernel["code_bits"] else role)


@pytest.fixture(scope="module", params=PRODUCTION, ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(capability):
    return compiled(capability, PRODUCTION[capability])


def test_matmuls_use_tensor_cores(kernels, capability):
    for kernel in matmuls(kernels):
        assert kernel["wgmma" if capability == 90 else "mma"], kernel


def test_nothing_spills(kernels):
    assert [kernel for kernel in kernels if kernel["spilled"]] == []


def test_as_many_programs_fit_as_the_table_says(kernels, capability):
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability]
    for kernel in matmuls(kernels):
        resident = tiles_of(kernel, capability).resident
        assert resident * (kernel["shared"] + KIB) <= SHARED_MEMORY[capability] + KIB, kernel
        assert resident * kernel["warps"] * 32 * kernel["registers"] <= REGISTERS, kernel


def test_both_operands_are_pipelined_through_every_stage(kernels, capability):
    for kernel in matmuls(kernels):
        tiles = tiles_of(kernel, capability)
        step = tiles.depth * (16 * tiles.height + (kernel["code_bits"] or 16) * tiles.width) // 8
        assert kernel["shared"] >= (tiles.stages - 1) * step, kernel
        assert kernel["async_loads"] or kernel["tma_loads"], kernel
        # Codes are loaded through pointers, as gathered rows are.
        is_all_pointers = kernel["code_bits"] and "gate" in kernel["kernel"]
        assert bool(kernel["tma_loads"]) == (tiles.tma and not is_all_pointers), kernel


def test_a_code_is_decoded_once_and_a_scale_is_loaded_once_a_block(kernels, capability):
    decoding = [kernel for kernel in kernels if kernel["code_bits"]]
    assert decoding
    for kernel in decoding:
        tiles = tiles_of(kernel, capability)
        each = tiles.depth * tiles.width // (32 * tiles.warps)
        assert kernel["lookups"] == (each if kernel["code_bits"] == 4 else 0), kernel
        # Every stage has its own copy of a step's loads.
        assert 0 < kernel["word_loads"] <= tiles.stages * max(each // 16, 1), kernel
        assert kernel["wgmma"] or kernel["matrix_loads"], kernel


def test_memory_is_moved_in_vectors(kernels):
    for kernel in kernels:
        assert kernel["vector_stores"], kernel
        assert not kernel["narrow_accesses"], kernel


def test_there_is_no_float_atomic(kernels):
    assert [kernel for kernel in kernels if kernel["float_atomics"]] == []


@pytest.mark.parametrize("target", [86, 90], ids="sm_{}".format)
def test_the_rest_of_a_step_fits_with_no_spill_and_no_float_atomic(target):
    for kernel in compiled(target, ["attention", "attention-64", "fused", "experts-lora"]):
        assert kernel["shared"] <= SHARED_MEMORY[target], kernel
        assert not (kernel["spilled"] or kernel["float_atomics"]), kernel
        if kernel["workload"].startswith("attention"):
            assert kernel["wgmma" if target == 90 else "mma"], kernel


def test_fp32_uses_tensor_cores_only_when_torch_allows_tf32():
    for kernel in compiled(90, ["gmm-fp32", "gmm-tf32"]):
        assert bool(kernel["wgmma"] + kernel["mma"]) == (kernel["workload"] == "gmm-tf32"), kernel


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [80, 86, 89, 90], ids="sm_{}".format)
def test_every_encoding_is_held_to_the_same(target):
    decoding = [kernel for kernel in compiled(target, QUANTIZED) if kernel["code_bits"]]
    test_nothing_spills(decoding + compiled(target, ["gmm-nf4-fp32", "gmm-fp8-tf32"]))
    test_memory_is_moved_in_vectors(decoding)
    test_matmuls_use_tensor_cores(decoding, target)
    test_as_many_programs_fit_as_the_table_says(decoding, target)
    test_both_operands_are_pipelined_through_every_stage(decoding, target)
    test_a_code_is_decoded_once_and_a_scale_is_loaded_once_a_block(decoding, target)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", SHARED_MEMORY, ids="sm_{}".format)
def test_every_variant_fits_every_card(target):
    for kernel in compiled(target, WORKLOADS):
        assert kernel["shared"] <= SHARED_MEMORY[target], kernel
        assert not kernel["float_atomics"], kernel
