"""Pickles as inert data.

`load` imports nothing and calls nothing: a class or function becomes a `Global`, and an object a
`Call` that records how it would have been made. `dump` writes such records back, so settings
survive a rewrite without the program that defined them.
"""

import pickle
import pickletools
import struct
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

PICKLE_LIMIT = 1 << 28
"""The largest pickle that is read, in bytes."""


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str

    def __repr__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True)
class Call:
    """`callee(*args)`, or with `new` its `__new__`; then given its items and its state."""

    callee: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    new: bool = False
    appended: list[Any] = field(default_factory=list)
    assigned: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"{self.callee!r}(...)" if isinstance(self.callee, Global) else "an object"


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to something outside the pickle, as torch makes for a storage."""

    identity: Any


ORDERED_DICT = Global("collections", "OrderedDict")
_ENCODE = Global("_codecs", "encode")
_SCALARS = (type(None), bool, int, float, str, bytes, Global)
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "NONE"),
}


def load(file: IO[bytes]) -> Any:
    """The next pickle in `file`. Raises whatever malformed input leads to: call it in `parsing`."""
    machine = _Machine()
    for opcode, argument, _ in pickletools.genops(file):
        machine.step(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(stack))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.pop(1 if opcode == "APPEND" else None)
                owner = stack[-1].args[0] if opcode == "ADDITEMS" else stack[-1]
                (owner.appended if isinstance(owner, Call) else owner).extend(values)
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(self.pop(2 if opcode == "SETITEM" else None))
                (stack[-1].assigned if isinstance(stack[-1], Call) else stack[-1]).update(pairs)
            case "BUILD":
                state = stack.pop()
                if not isinstance(stack[-1], OrderedDict):  # A state dict's is its version notes.
                    stack[-1].state = state
            case "POP" | "POP_MARK":
                self.pop(1 if opcode == "POP" else None)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                stack.append(self.make(opcode, argument))

    def make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                counts = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
                return tuple(self.pop(counts.get(opcode)))
            case "EMPTY_LIST" | "LIST":
                return self.pop(None if opcode == "LIST" else 0)
            case "EMPTY_DICT" | "DICT":
                return _pairs(self.pop(None if opcode == "DICT" else 0))
            case "EMPTY_SET":
                return Call(Global("builtins", "set"), ([],))
            case "FROZENSET":
                return Call(Global("builtins", "frozenset"), (self.pop(None),))
            case "BYTEARRAY8":
                return Call(Global("builtins", "bytearray"), (bytes(argument),))
            case "GLOBAL":
                return Global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return Global(*map(sys.intern, self.pop(2)))
            case "BINPERSID":
                return Persistent(self.stack.pop())
            case "REDUCE" | "NEWOBJ":
                callee, args = self.pop(2)
                if callee == ORDERED_DICT:
                    listed = args[0] if args else ()
                    return OrderedDict(_pairs([value for pair in listed for value in pair]))
                return Call(callee, tuple(args), new=opcode == "NEWOBJ")
            case "NEWOBJ_EX":
                return Call(Global("copyreg", "__newobj_ex__"), tuple(self.pop(3)))
        raise ValueError(f"the pickle uses the opcode {opcode}, which is not read")

    def pop(self, count: int | None) -> list[Any]:
        """The top `count` values, or those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("the pickle's stack runs empty")
        values = self.stack[start:]
        del self.stack[start:]
        return values


def _pairs(values: list[Any]) -> dict[Any, Any]:
    for key in values[::2]:
        # Hashing deeply nested tuples overflows the interpreter's own stack.
        if isinstance(key, tuple) and any(isinstance(part, tuple) for part in key):
            raise ValueError("a dictionary's key is a nested tuple")
    return dict(zip(values[::2], values[1::2], strict=True))


_TRUSTED_NAMES = {
    *("Namespace", "SimpleNamespace", "Signals", "BytesIO", "Size", "device", "dtype", "scalar"),
    *("Path", "PosixPath", "PurePosixPath", "WindowsPath", "datetime", "date", "timedelta"),
    *("set", "frozenset", "bytes", "bytearray", "complex", "range", "xrange", "slice"),
    *("ndarray", "_reconstruct", "defaultdict"),
}
_LIBRARIES = {*sys.stdlib_module_names, "__builtin__", "copy_reg", "commands", "torch", "numpy"}


def walk(root: Any) -> Iterator[Any]:
    """Every container and record in `root`, once each, whatever its depth or cycles."""
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if isinstance(value, _SCALARS) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, Call):
            pending += [value.args, value.state, value.appended, value.assigned]
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value


def is_data(root: Any) -> bool:
    """Whether whoever unpickles `root` would only build data: no function call, and no tensor."""
    return all(
        _builds_data(value) if isinstance(value, Call) else not isinstance(value, Persistent)
        for value in walk(root)
    )


def _builds_data(call: Call) -> bool:
    callee = call.callee
    if not isinstance(callee, Global):
        return False
    if callee.name == "getattr" and len(call.args) == 2:  # Some Pythons pickle an enum so.
        owner, member = call.args
        return isinstance(member, str) and member[:1] != "_" and _builds_data(Call(owner))
    if callee.module.partition(".")[0] in _LIBRARIES:
        return callee == _ENCODE or callee.name in _TRUSTED_NAMES
    return all(part[:1].isupper() for part in callee.name.split("."))


def dump(value: Any) -> bytes:
    """Protocol 2, which `torch.load(weights_only=True)` reads."""
    writer = _Writer()
    writer.save(value)
    return b"".join([pickle.PROTO, b"\x02", *writer.parts, pickle.STOP])


class _Writer:
    def __init__(self) -> None:
        self.parts: list[bytes] = []
        # Holding each value keeps its id from being reused.
        self.memo: dict[int, tuple[bytes, Any]] = {}

    def save(self, value: Any) -> None:
        if id(value) in self.memo:
            return self.parts.append(pickle.LONG_BINGET + self.memo[id(value)][0])
        match value:
            case None | bool() | int() | float():
                self.parts.append(pickle.dumps(value, 2)[2:-1])
            case str():
                text = value.encode("utf-8", "surrogatepass")
                self.parts.append(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)
            case bytes():
                self.save(Call(_ENCODE, (value.decode("latin1"), "latin1")))
            case Global():
                self.parts.append(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
            case Persistent():
                self.save(value.identity)
                self.parts.append(pickle.BINPERSID)
            case _:
                self.save_container(value)
        return None

    def save_container(self, value: Any) -> None:
        match value:
            case tuple():
                self.marked(value, pickle.TUPLE)
                self.remember(value)
            case list():
                self.fill(pickle.EMPTY_LIST, value, value, {})
            case OrderedDict():
                self.save(ORDERED_DICT)
                self.fill(pickle.EMPTY_TUPLE + pickle.REDUCE, value, [], value)
            case dict():
                self.fill(pickle.EMPTY_DICT, value, [], value)
            case Call():
                self.save(value.callee)
                self.save(value.args)
                opcode = pickle.NEWOBJ if value.new else pickle.REDUCE
                self.fill(opcode, value, value.appended, value.assigned)
                if value.state is not None:
                    self.save(value.state)
                    self.parts.append(pickle.BUILD)
            case _:
                raise TypeError(f"Cannot pickle a {type(value).__name__}.")

    def fill(self, opcode: bytes, value: Any, items: list[Any], pairs: dict[Any, Any]) -> None:
        self.parts.append(opcode)
        self.remember(value)
        if items:
            self.marked(items, pickle.APPENDS)
        if pairs:
            self.marked((part for pair in pairs.items() for part in pair), pickle.SETITEMS)

    def marked(self, values: Iterable[Any], opcode: bytes) -> None:
        self.parts.append(pickle.MARK)
        for value in values:
            self.save(value)
        self.parts.append(opcode)

    def remember(self, value: Any) -> None:
        index = struct.pack("<I", len(self.memo))
        if id(value) not in self.memo:
            self.memo[id(value)] = index, value
            self.parts.append(pickle.LONG_BINPUT + index)
