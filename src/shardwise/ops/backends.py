"""Which back end runs an op.

Back end `name` of op `op` is the module `shardwise.ops.<op>.<name>`, imported at first use. Beside
the op's kernels, a fast back end defines

    def obstacle(device: torch.device, dtype: torch.dtype) -> str | None

which says why it cannot run there, or None if it can. It is asked once per device and dtype, so it
may be as costly as a trial run.
"""

import functools
import importlib
import importlib.util
import warnings
from types import ModuleType

import torch

from shardwise.errors import UsageError, did_you_mean

NAMES = ("cpu", "triton", "pallas", "torch", "reference")
_FASTEST_BY_DEVICE = {"cpu": "cpu", "cuda": "triton", "tpu": "pallas", "meta": "meta"}
_FAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_name(backend: str | None) -> None:
    if backend is not None and backend not in NAMES:
        raise UsageError(
            f"backend={backend!r} is unknown: use one of {', '.join(NAMES)}, or None for the "
            f"fastest.{did_you_mean(str(backend), NAMES)}"
        )


def is_torchax(tensor: torch.Tensor) -> bool:
    """Such a tensor passes the back ends by: see `torchax.py`."""
    return tensor.device.type == "jax"


def load(op: str, backend: str | None, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The module that holds the kernels of the back end that `choose` picks."""
    return module(op, choose(op, backend, device, dtype))


def choose(op: str, backend: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The named back end, which runs or raises; for None, the fastest that applies."""
    check_name(backend)
    if backend is not None:
        if reason := obstacle(op, backend, device, dtype):
            raise UsageError(
                f"backend={backend!r} cannot run {op} on {dtype} tensors on {device}: {reason}. "
                "Pass backend=None for the fastest one that can."
            )
        return backend
    fastest = _FASTEST_BY_DEVICE.get(device.type)
    if fastest is None:
        reason = "no fast back end runs there"
    elif dtype not in _FAST_DTYPES:
        return "reference"
    elif (reason := obstacle(op, fastest, device, dtype)) is None:
        return fastest
    elif device.type == "cuda" and obstacle(op, "torch", device, dtype) is None:
        _warn_once(f"Shardwise is using torch's slower kernels on cuda: {reason}.")
        return "torch"
    _warn_once(f"Shardwise is using its slow reference kernels on {device.type}: {reason}.")
    return "reference"


@functools.cache
def obstacle(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the back end cannot run the op, or None if it can."""
    if backend == "reference":
        return None
    if dtype not in _FAST_DTYPES:
        return "it takes float32, bfloat16 and float16"
    if backend == "cpu" and device.type != "cpu":
        return "it takes tensors on the CPU"
    if importlib.util.find_spec(f"shardwise.ops.{op}.{backend}") is None:
        return f"the {backend} back end has no {op}"
    try:
        kernels = module(op, backend)
    except ImportError as error:
        fix = ", and needs: pip install 'shardwise[pallas]'" if backend == "pallas" else ""
        return f"the {backend} back end cannot be imported ({error}){fix}"
    return kernels.obstacle(device, dtype)


@functools.cache
def module(op: str, backend: str) -> ModuleType:
    return importlib.import_module(f"shardwise.ops.{op}.{backend}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
