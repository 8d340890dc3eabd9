"""Finding and choosing the compiled kernels, and living without them."""

import multiprocessing
import os
import platform
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import shardwise as sw
from shardwise.ops import backends, dense, native

built = pytest.mark.skipif(not native.instruction_sets(), reason="the CPU kernels were not built")


def product(backend=None):
    ones = torch.ones(2, 200, 200)
    return sw.gmm(ones[0], ones, torch.tensor([150, 50]), backend=backend)


@pytest.fixture
def without_kernels(monkeypatch):
    caches = (native._library, native.instruction_sets, backends.obstacle, backends._warn_once)
    monkeypatch.setattr(native, "_path", lambda name: None)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_without_the_kernels_use_warns_once_and_naming_them_raises(without_kernels):
    one = torch.ones(1, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (product() == 200).all()
        product()
        sw.experts(one, one.long(), one, torch.ones(1, 2, 1), one[None])
    assert ["Install GCC or Clang" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(sw.UsageError, match="were not built"):
        product("cpu")
    assert not dense.is_faster("cpu", torch.float16)


@built
def test_the_best_instruction_set_is_the_default(monkeypatch):
    if platform.system() != "Linux":
        pytest.skip("reads /proc/cpuinfo")
    monkeypatch.delenv("SHARDWISE_CPU_ISA", raising=False)
    flags = Path("/proc/cpuinfo").read_text().split()
    names = {"avx512_bf16": "avx512_bf16", "avx512vl": "avx512", "avx2": "avx2", "asimd": "neon"}
    expected = (*(name for flag, name in names.items() if flag in flags), "portable")
    if native.cpu_supports("amx"):  # The system may refuse it to a CPU that has it.
        assert "amx_bf16" in flags
        expected = ("amx", *expected)
    assert native.instruction_sets() == expected
    assert native.instruction_set() == expected[0]
    assert backends.choose("gmm", None, torch.device("cpu"), torch.float32) == "cpu"


@pytest.mark.parametrize("is_right", [False, True])
def test_amx_is_used_only_if_it_passes_its_trial(monkeypatch, recwarn, is_right):
    library = SimpleNamespace(shardwise_amx_is_right=lambda: is_right)
    monkeypatch.setattr(native, "_library", lambda name: library)
    monkeypatch.setattr(native, "_path", Path)
    monkeypatch.setattr(native, "cpu_supports", lambda name: True)
    assert native.instruction_sets.__wrapped__()[0] == ("amx" if is_right else "avx512_bf16")
    assert ["failed its trial" in str(each.message) for each in recwarn] == [True] * (not is_right)


@built
def test_the_environment_forces_an_instruction_set(monkeypatch):
    monkeypatch.setenv("SHARDWISE_CPU_ISA", "portable")
    assert native.instruction_set() == "portable"
    monkeypatch.setenv("SHARDWISE_CPU_ISA", "mmx")
    with pytest.raises(sw.UsageError, match=r"SHARDWISE_CPU_ISA=mmx.*portable"):
        product()


@built
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(set_threads):
    set_threads(2)
    # Large enough for our threads. Small enough not to use torch's, which would hang.
    ones, sizes = torch.ones(2, 150, 150), torch.tensor([100, 50])
    sw.gmm(ones[0], ones, sizes)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int((sw.gmm(ones[0], ones, sizes).numpy() != 150).any()))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@built
@pytest.mark.parametrize("early", ["import shardwise", ""])
def test_a_kernels_first_use_can_be_in_a_forked_child(early):
    code = f"""
import os, signal, torch
{early}
torch.set_num_threads(2)
torch.ones(1 << 22).exp()
ones, sizes = torch.ones(2, 150, 150), torch.tensor([100, 50])
if not os.fork():
    signal.alarm(60)
    import shardwise
    os._exit(int((shardwise.gmm(ones[0], ones, sizes).numpy() != 150).any()))
exit(bool(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@built
@pytest.mark.parametrize(
    ("cpu", "in_fp32", "in_bf16"),
    [
        ("amd avx2", True, True),
        ("amd avx2 avx512 avx512_bf16", True, True),
        ("avx2", False, True),
        ("avx2 avx512", False, True),
        ("avx2 avx512 avx512_bf16", False, False),
    ],
)
def test_dense_layers_use_our_kernel_where_torchs_is_not_tuned(monkeypatch, cpu, in_fp32, in_bf16):
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(dense.compat, "onednn_multiplies", lambda dtype: "avx512" in cpu)
    monkeypatch.setattr(native, "cpu_supports", lambda name: name in cpu.split())
    assert dense.is_faster("cpu", torch.float32) == in_fp32
    assert dense.is_faster("cpu", torch.bfloat16) == in_bf16
    assert not dense.is_faster("cuda", torch.bfloat16)
