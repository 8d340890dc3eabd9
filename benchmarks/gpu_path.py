"""What a step would ask of an H100: the trainer on meta tensors, with Triton's real launchers."""

import contextlib
import math
import sys
from dataclasses import dataclass
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from shardwise import compat
from shardwise.model.meta import AssumedValues
from shardwise.ops import backends
from shardwise.ops.triton import cards

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "lift_fresh")
_GATHERS = {"embedding", "index_select", "gather", "index"}
_ONLY_WRITE = ("new_", "zeros_like", "ones_like", "full_like", "zero_", "fill_")
# The host reads a value, or the size of the result.
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "_unique2"}
_READS |= {"unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TRITON_IN_PLACE = {"_gradient_kernel"}


@dataclass(frozen=True)
class Event:
    name: str
    kind: str
    """kernel, matmul, allocation, wait, or op: one of ours, whose own events follow."""
    tensors: tuple[torch.Tensor, ...]
    """One for each pass over memory, or what was allocated. A matmul lists what it adds to."""
    files: frozenset[str]
    """Of the Python frames that led to it."""


def bytes_of(tensor):
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in sizes if stride) * tensor.itemsize


@contextlib.contextmanager
def recording():
    """Gives a list that grows by each event on the device."""
    ops = _Ops()
    with (
        mock.patch.dict(backends._FASTEST_BY_DEVICE, meta="triton"),
        mock.patch.object(backends, "obstacle", return_value=None),
        mock.patch.object(cards, "describe", return_value=(cards.HOPPER, 132)),
        mock.patch.object(cards, "bind", ops.bind),
        AssumedValues(),
        ops,
        _Literals(ops),
    ):
        yield ops.events


def _tensors(values):
    # A TMA descriptor holds its tensor as `base`.
    leaves = (getattr(leaf, "base", leaf) for leaf in tree_leaves(values))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


class _Ops(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []

    def note(self, name, kind, tensors=()):
        frame, files = sys._getframe(), set()
        while frame := frame.f_back:
            files.add(frame.f_code.co_filename)
        # Shapes alone: a reference to a gradient would make autograd copy it.
        with compat.without_dispatch_modes():
            like = tuple(x.new_empty_strided(x.shape, x.stride()) for x in tensors)
        self.events.append(Event(name, kind, like, frozenset(files)))

    def bind(self, kernel, _programs, _device):
        def launch(*arguments, **options):
            name, tensors = kernel.fn.__name__, _tensors((arguments, options))
            self.note(name, "kernel", tensors + tensors[: name in _TRITON_IN_PLACE])

        return launch

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "shardwise":
            self.note(name, "op")
            with self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs)
        result = func(*args, **kwargs)
        operands = _tensors((args, {key: x for key, x in kwargs.items() if key != "out"}))
        results = _tensors(result)
        if func.is_view or not any(x.is_meta for x in operands + results):
            return result
        if _waits(name, args, kwargs, operands + results):
            self.note(name, "wait")
        elif name.startswith(_NO_LAUNCH):
            self.note(name, "allocation", results)
        elif name in _MATMULS:
            self.note(name, "matmul", [x for x in operands[:-2] if x.ndim > 1] * 2)
        else:
            self.note(name, "kernel", _passes(name, operands, results))
        return result


def _waits(name, args, kwargs, tensors):
    on_host = [x for x in tensors if x.is_cpu]
    if name in ("_to_copy", "copy_") and on_host:
        is_upload = tensors[-1].is_meta
        return not (is_upload and (kwargs.get("non_blocking") or args[2:] == (True,)))
    if name in _INDEXING:
        return any(x.dtype == torch.bool or (x.is_cpu and x.ndim) for x in _tensors(args[1]))
    return name in _READS or (name == "repeat_interleave" and "output_size" not in kwargs)


def _passes(name, operands, results):
    if name in _GATHERS:
        return results * 2
    if name.startswith(_ONLY_WRITE):
        return results
    return operands if name in ("copy_", "_foreach_copy_") else operands + results


class _Literals(TorchFunctionMode):
    """`torch.tensor(values, device=...)` is a blocking upload, which no op shows on meta."""

    def __init__(self, ops):
        super().__init__()
        self._ops = ops

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_literal = func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        if is_literal and result.is_meta and not getattr(args[-1], "is_meta", False):
            self._ops.note(func.__name__, "wait")
        return result
