"""The compiled CPU kernels: finding, choosing and calling them.

There is one library per instruction set. The best that the CPU can run is used, unless the
environment variable SHARDWISE_CPU_ISA or `forced` names another.
"""

import contextlib
import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from shardwise.errors import UsageError

# In step with DType in csrc/simd.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

Argument = Tensor | ctypes.Structure | bytes | float | None

_BEST_FIRST = ("amx", "avx512_bf16", "avx512", "avx2", "neon", "portable")
_forced: list[str] = []
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run, or None if they can."""
    try:
        _library("portable")
    except FileNotFoundError:
        return "its CPU kernels were not built. Install GCC or Clang, then reinstall shardwise"
    except OSError as error:
        return f"its CPU kernels do not load ({error}). Reinstall shardwise on this machine"
    return None


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that were built and that this CPU can run, best first."""
    if obstacle(torch.device("cpu"), torch.float32):
        return ()
    names = [name for name in _BEST_FIRST if _path(name) and cpu_supports(name)]
    # As with the GPU kernels, emulation cannot show what real hardware does.
    if "amx" in names and not _library("amx").shardwise_amx_is_right():
        names.remove("amx")
        warnings.warn(
            "Shardwise's AMX kernel failed its trial, so AVX-512 is used instead. Please report "
            "this, with the name of your CPU.",
            RuntimeWarning,
            stacklevel=2,
        )
    return tuple(names)


@functools.cache
def cpu_supports(name: str) -> bool:
    return bool(_library("portable").shardwise_supports(name.encode()))


def instruction_set() -> str:
    """The one in use."""
    name = _forced[-1] if _forced else os.environ.get("SHARDWISE_CPU_ISA")
    if not name:
        return instruction_sets()[0]
    if name not in instruction_sets():
        raise UsageError(
            f"SHARDWISE_CPU_ISA={name} cannot run here: unset it, or use one of "
            f"{', '.join(instruction_sets())}."
        )
    return name


@contextlib.contextmanager
def forced(name: str) -> Iterator[None]:
    """Use this instruction set, on all threads, for the duration."""
    _forced.append(name)
    try:
        yield
    finally:
        _forced.pop()


def call(kernel: str, *arguments: Argument) -> None:
    """Run `Status shardwise_<kernel>(arguments..., int64_t threads)` on torch's thread count.

    An int is passed as int64_t and a float as double. A tensor is passed as a pointer to its data,
    a structure or bytes as a pointer to them, and None as a null pointer.
    """
    function = getattr(_library(instruction_set()), f"shardwise_{kernel}")
    if function(*map(_to_c, arguments), ctypes.c_int64(torch.get_num_threads())) != 0:
        raise MemoryError(f"The {kernel} kernel could not allocate its scratch memory.")


def integers(names: str) -> list[tuple[str, type]]:
    """Fields of type int64_t, for a structure."""
    return [(name, ctypes.c_int64) for name in names.split()]


def advise_huge_pages(tensor: Tensor) -> None:
    """For a large, fresh output, whose page faults would otherwise outlast the kernel."""
    advise = _library("portable").shardwise_advise_huge_pages
    advise(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes))


def _to_c(argument: Argument) -> object:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    if argument is None or isinstance(argument, bytes):
        return argument
    return ctypes.c_void_p(argument.data_ptr())


def _path(name: str) -> Path | None:
    # An editable install has two folders: the sources, and what was built from them.
    folders = sys.modules["shardwise"].__path__
    paths = (Path(folder, f"libshardwise_{name}.so") for folder in folders)
    return next((path for path in paths if path.exists()), None)


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    path = _path(name)
    if path is None:
        raise FileNotFoundError(name)
    library = ctypes.CDLL(str(path))
    library.shardwise_use_openmp(_torch_openmp() if os.getpid() == _pool_owner else None)
    return library


def _torch_openmp() -> object:
    """The entry to the OpenMP library that torch has loaded, if it has one."""
    with contextlib.suppress(OSError):
        for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
            # The search covers the libraries that this one depends on.
            return getattr(ctypes.CDLL(str(path)), "GOMP_parallel", None)
    return None


def claim_thread_pool() -> None:
    """For a forked child whose parent is known to have run no threaded op."""
    global _pool_owner
    _pool_owner = os.getpid()


def _was_forked() -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


# A forked child inherits OpenMP's pool without its threads, so its kernels start their own.
_pool_owner = None if _was_forked() else os.getpid()
