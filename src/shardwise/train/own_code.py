"""A function of the user's own: telling whether it has changed, and sending it as it is now."""

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_MOST_ELEMENTS = 1 << 20
_HOLDERS = (argparse.Namespace, types.SimpleNamespace, torch.nn.Module)


def fingerprint(function: Callable[..., Any]) -> str:
    """Of its code and the values that it refers to, wherever in its module it stands."""
    traits = list(_Walk(_home(function)).traits(function))
    return hashlib.sha256(ascii(traits).encode()).hexdigest()[:16]


@contextlib.contextmanager
def pickled_by_value(function: Callable[..., Any] | None) -> Iterator[None]:
    """A worker would import its module anew, whose file or globals may have changed since."""
    import cloudpickle

    module = sys.modules.get(_home(function)) if function else None
    with contextlib.ExitStack() as stack:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _home(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return _home(function.func)
    return getattr(function, "__module__", "")


class _Walk:
    """It follows the code of one module. That of others counts by its name."""

    def __init__(self, home: str) -> None:
        self._home = home
        self._seen: dict[int, Any] = {}  # It holds them, so that no id is used again.

    def traits(self, value: Any) -> Iterator[Any]:
        if isinstance(value, numbers.Number | np.generic | str | bytes | enum.Enum | torch.dtype):
            yield type(value).__name__, str(value)
        elif value is None:
            yield None
        elif isinstance(value, torch.Tensor | np.ndarray):
            is_small = np.prod(value.shape) <= _MOST_ELEMENTS
            yield from self.traits(value.tolist() if is_small else tuple(value.shape))
        elif isinstance(value, set | frozenset):
            yield sorted(ascii(list(self.traits(item))) for item in value)
        elif isinstance(value, tuple):
            yield [trait for item in value for trait in self.traits(item)]
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self.traits(self._parts(value))

    def _parts(self, value: Any) -> tuple[Any, ...]:
        match value:
            case list():
                return tuple(value)
            case dict():
                return tuple(value.items())
            case types.CodeType():
                return value.co_code, value.co_names, value.co_consts
            case functools.partial():
                return value.func, value.args, value.keywords
            case types.MethodType():
                return value.__func__, value.__self__
            case property():
                return (value.fget,)
            case types.FunctionType() if value.__module__ == self._home:
                cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
                used = tuple(map(value.__globals__.get, _global_names(value.__code__)))
                return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
            case type() if value.__module__ == self._home:
                members = vars(value).items()
                kept = (x for x in members if callable(x[1]) or not x[0].startswith("__"))
                return *kept, value.__bases__
            case type() | types.FunctionType() | types.BuiltinFunctionType() | types.ModuleType():
                return (value.__name__,)
        kind = type(value)
        if inspect.getattr_static(value, "__wrapped__", None):  # A static method, or a cached one.
            return (value.__wrapped__,)
        is_known = kind.__module__ == self._home or dataclasses.is_dataclass(kind)
        return kind, object.__getstate__(value) if is_known or issubclass(kind, _HOLDERS) else None


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Those in its comprehensions and inner functions too, but not the names of attributes."""
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        yield from _global_names(inner)
