"""From a function and its arguments to its rule."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from shardwise import compat
from shardwise.errors import UsageError
from shardwise.rules.declaration import Declaration
from shardwise.rules.factors import shape_of
from shardwise.rules.rule import Rule

Op = Callable[..., Any]
Declarer = Callable[..., Declaration | None]
"""Takes the op and then the op's own arguments. Returns None for a form that it does not cover."""

D = TypeVar("D", bound=Declarer)

_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.linalg, operator)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.cdouble}

_declarers: dict[Op, tuple[Declarer, inspect.Signature]] = {}
on_change: list[Callable[[], None]] = []
"""Called when a rule is declared, so that what was worked out without it can be dropped."""


def declares(*ops: str | Op) -> Callable[[D], D]:
    """Registers a declarer. A string stands for every spelling of each name in it."""

    def register(declarer: D) -> D:
        entry = declarer, inspect.signature(declarer)
        for each in ops:
            for op in spellings(each) if isinstance(each, str) else [each]:
                _declarers[op] = entry
        for forget in on_change:
            forget()
        return declarer

    return register


def spellings(names: str) -> list[Op]:
    """The functions, methods, operators and properties of these names, in-place ones included."""
    found = [
        getattr(namespace, form.format(name), None)
        for name in names.split()
        for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
        for namespace in _NAMESPACES
    ]
    return [
        op.__get__ if inspect.isgetsetdescriptor(op) else op
        for op in found
        if inspect.isroutine(op) or inspect.isgetsetdescriptor(op)
    ]


def name_of(op: Op) -> str:
    name = getattr(op, "__name__", repr(op))
    return name_of(op.__self__) if name == "__get__" else name  # type: ignore[attr-defined]


def operands_of(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """A call's tensors, in the order in which its rule numbers them."""
    found: list[Tensor] = []
    map_tensors(found.append, (tuple(args), dict(kwargs)))
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        mapped = {key: map_tensors(function, item) for key, item in value.items()}
        return value if all(map(operator.is_, mapped.values(), value.values())) else mapped
    if not isinstance(value, list | tuple):
        return value
    items = [map_tensors(function, item) for item in value]
    if all(map(operator.is_, items, value)):
        return value
    return getattr(type(value), "_make", type(value))(items)


def find_rule(op: Op, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Rule | None:
    """The rule of a call, or None if there is none. Only shapes and dtypes are read."""
    if op not in _declarers:
        return None
    # The stand-ins are no part of the user's program, so whoever counts its ops must not see them.
    with compat.without_dispatch_modes():
        return _declared(op, args, kwargs)


def _declared(op: Op, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Rule | None:
    declarer, signature = _declarers[op]
    args, kwargs = map_tensors(_stand_in, (tuple(args), dict(kwargs)))
    operands = operands_of(args, kwargs)
    if is_torch(op):
        args = tuple(map(_usual, args))
        kwargs = {_NUMPY_KEYWORDS.get(key, key): _usual(value) for key, value in kwargs.items()}
    try:
        signature.bind(op, *args, **kwargs)
    except TypeError:
        return None
    declaration = declarer(op, *args, **kwargs)
    if declaration is None:
        return None
    if is_torch(op) and (_is_in_place(name_of(op)) or kwargs.get("inplace")):
        declaration = _in_place(name_of(op), declaration, operands[0])
    return Rule(name_of(op), declaration, operands)


def rule_for(op: Op, /, *args: Any, **kwargs: Any) -> Rule:
    """The sharding rule of the call `op(*args, **kwargs)`. Meta tensors will do."""
    rule = find_rule(op, args, kwargs)
    if rule is None:
        raise UsageError(
            f"{name_of(op)} has no sharding rule for these arguments. "
            "Give it one with shardwise.declare_rule."
        )
    return rule


def _stand_in(tensor: Tensor) -> Tensor:
    """A tensor of its own for each operand, so that `x @ x` has two."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _usual(value: Any) -> Any:
    """torch takes numpy's numbers for Python's, and Python's types for dtypes."""
    if isinstance(value, type):
        return _PYTHON_DTYPES.get(value, value)
    return value.item() if isinstance(value, numpy.generic) else value


def is_torch(op: Op) -> bool:
    """As opposed to a user's function, whose names and keywords may mean anything."""
    module = getattr(op, "__module__", None) or "torch"
    return module.partition(".")[0] in ("torch", "_operator") and "torch._ops" not in module


def _is_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name.startswith("__i") and hasattr(operator, f"__{name[3:]}")
    return name.endswith("_") and name not in ("and_", "or_")


def _in_place(name: str, declaration: Declaration, target: Tensor) -> Declaration:
    if not declaration.outputs or shape_of(declaration.outputs[0]) == target.shape:
        return dataclasses.replace(declaration, writes=target)
    raise UsageError(
        f"The result of {name} does not have the shape {list(target.shape)} of the tensor that "
        "it is written to. Use the form that makes a new tensor."
    )
