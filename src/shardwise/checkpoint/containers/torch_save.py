"""The container of `torch.save`: a pickle, and one stretch of bytes for each storage."""

import io
from collections import OrderedDict
from typing import IO, Any

import torch

from shardwise.checkpoint.containers import pickles, stored_zip
from shardwise.checkpoint.containers.pickles import PICKLE_LIMIT, Call, Global, Persistent
from shardwise.checkpoint.engine.files import Extent, FileTensor, Once, checksum_of, row_major
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.output import Content
from shardwise.checkpoint.errors import parsing
from shardwise.errors import UsageError

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_STORAGE_NAMES = {dtype: name for name, dtype in _STORAGES.items()}
_KIND = "file of torch.save"
_LEGACY_MAGIC = b"\x80\x02\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def dtype_global(dtype: torch.dtype) -> Global:
    return Global("torch", str(dtype).removeprefix("torch."))


class Saved:
    """`value` is the saved object as inert records. `tensor` describes one of its tensors."""

    def __init__(self, file: Extent) -> None:
        self.label = file.label
        self._storages: dict[str, tuple[Extent, int]] = {}
        self._checks: dict[str, Once] = {}
        with parsing(file.label, _KIND):
            is_legacy = file.within(0, len(_LEGACY_MAGIC)).read() == _LEGACY_MAGIC
            self.value = self._read_legacy(file) if is_legacy else self._read_zip(file)

    def mapping(self, value: Any, what: str = "its content") -> dict[str, Any]:
        if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
            raise UsageError(
                f"{self.label} has {_kind_of(value)} as {what}, where a dictionary by name "
                "belongs. Nothing that a pickle names is run, so save plain state dictionaries."
            )
        return value

    def state_dict(self) -> dict[str, LazyTensor]:
        return {name: self.tensor(name, value) for name, value in self.mapping(self.value).items()}

    def tensor(self, name: str, value: Any) -> LazyTensor:
        with parsing(self.label, _KIND):
            call = _tensor_call(value)
            if call is None:
                raise UsageError(
                    f"{name} in {self.label} is not a plain tensor but {_kind_of(value)}, and "
                    "nothing that a pickle names is run. Save the weights as plain tensors."
                )
            storage, offset, shape, strides = call.args[:4]
            _, kind, key = storage.identity[:3]
            is_untyped = call.callee.name == "_rebuild_tensor_v3"
            dtype = vars(torch)[call.args[6].name] if is_untyped else _STORAGES[kind.name]
            data, crc = self._storages[key]
            if crc and key not in self._checks:  # torch writes 0 when told to skip checksums.
                self._checks[key] = checksum_of(data, crc, name)
            skipped = offset.__index__() * dtype.itemsize
            view = data.within(skipped, data.size - skipped)
            return FileTensor(name, view, dtype, shape, strides, self._checks.get(key))

    def _read_zip(self, file: Extent) -> Any:
        members = {name.partition("/")[2]: entry for name, entry in stored_zip.read(file).items()}
        if "byteorder" in members and members["byteorder"][0].read() != b"little":
            raise ValueError("it is not little-endian")
        self._storages = {name.removeprefix("data/"): entry for name, entry in members.items()}
        data, crc = members["data.pkl"]
        pickled = data.read(PICKLE_LIMIT)
        if crc:
            checksum_of(data, crc, "The pickle")()
        return pickles.load(io.BytesIO(pickled))

    def _read_legacy(self, file: Extent) -> Any:
        """Before torch 1.6: five pickles, then each storage after its count of elements."""
        with file.path.open("rb") as stream:
            stream.seek(file.offset)
            *_, value, keys = (pickles.load(_Limited(stream)) for _ in range(5))
            position = stream.tell() - file.offset
        kinds = {
            reference.identity[2]: reference.identity[1].name
            for reference in pickles.walk(value)
            if isinstance(reference, Persistent)
        }
        for key in keys:
            count = int.from_bytes(file.within(position, 8).read(), "little")
            data = file.within(position + 8, count * _STORAGES[kinds[key]].itemsize)
            self._storages[key] = data, 0
            position += 8 + data.size
        return value


class _Limited(io.BytesIO):
    """Refuses a length that a pickle declares before that much memory is set aside for it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= PICKLE_LIMIT:
            raise ValueError(f"its pickle exceeds the limit of {PICKLE_LIMIT:,} bytes")
        return self.stream.read(size)

    def readline(self, size: int | None = -1) -> bytes:
        return self.stream.readline(4096)

    def tell(self) -> int:
        return self.stream.tell()


def _tensor_call(value: Any) -> Call | None:
    if not (isinstance(value, Call) and isinstance(value.callee, Global)):
        return None
    match value.callee.name:
        case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
            return value
        case "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return _tensor_call(value.args[0])
        case "_rebuild_from_type_v2" if value.args[1] == Global("torch", "Tensor"):
            return _tensor_call(Call(value.args[0], value.args[2]))  # A tensor with attributes.
    return None


def _kind_of(value: Any) -> str:
    return repr(value) if isinstance(value, Call | Global) else f"a {type(value).__name__}"


def content(value: Any) -> Content:
    """The file for `value`, in which each lazy tensor gets a compact storage of its own."""
    tensors: list[LazyTensor] = []
    record = _with_storages(value, tensors)

    def write(file: IO[bytes]) -> None:
        small = {"data.pkl": pickles.dump(record), "byteorder": b"little", "version": b"3\n"}
        members: list[stored_zip.Member] = [
            (name, len(data), [data]) for name, data in small.items()
        ]
        members += [(f"data/{key}", t.nbytes, t.stream()) for key, t in enumerate(tensors)]
        stored_zip.write(
            file, ((f"archive/{name}", size, blocks) for name, size, blocks in members)
        )

    return Content(sum(tensor.nbytes for tensor in tensors), write)


def _with_storages(value: Any, tensors: list[LazyTensor]) -> Any:
    if isinstance(value, dict):
        return type(value)((key, _with_storages(item, tensors)) for key, item in value.items())
    if not isinstance(value, LazyTensor):
        return value
    key, view = (
        str(len(tensors)),
        (0, value.shape, row_major(value.shape), False, OrderedDict[str, Any]()),
    )
    tensors.append(value)
    if value.dtype in _STORAGE_NAMES:
        kind = Global("torch", _STORAGE_NAMES[value.dtype])
        storage = Persistent(("storage", kind, key, "cpu", value.box.numel))
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    kind = Global("torch.storage", "UntypedStorage")
    storage = Persistent(("storage", kind, key, "cpu", value.nbytes))
    arguments = (storage, *view, dtype_global(value.dtype))
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), arguments)
