"""safetensors files. The library maps whole files and writes whole tensors, so it is not used."""

import json
from collections.abc import Mapping
from typing import IO

import torch

from shardwise.checkpoint.engine.files import Extent, FileTensor
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.output import Content, write_blocks
from shardwise.checkpoint.errors import DamagedCheckpoint, parsing
from shardwise.errors import UsageError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_HEADER_LIMIT = 100_000_000


def read(file: Extent) -> dict[str, LazyTensor]:
    length = int.from_bytes(file.within(0, 8).read(), "little")
    if length > _HEADER_LIMIT:
        if file.within(0, min(file.size, 23)).read() == b"version https://git-lfs":
            raise UsageError(
                f"{file.label} is a Git LFS pointer. Run `git lfs pull` in its folder."
            )
        raise DamagedCheckpoint.because(
            f"{file.label} declares a header of {length:,} bytes, above the limit of "
            f"{_HEADER_LIMIT:,}"
        )
    tensors: dict[str, LazyTensor] = {}
    with parsing(file.label, "safetensors file"):
        header = json.loads(file.within(8, length).read())
        header.pop("__metadata__", None)
        position = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            begin, end = entry["data_offsets"]
            data = file.within(8 + length + position, end - begin)
            tensors[name] = FileTensor(name, data, DTYPES[entry["dtype"]], entry["shape"])
            if begin != position or tensors[name].nbytes != data.size:
                raise ValueError(f"{name} does not fill the bytes after the tensor before it")
            position += tensors[name].nbytes
        if 8 + length + position != file.size:
            raise ValueError("there are bytes after the last tensor")
    return tensors


def arranged(tensors: Mapping[str, LazyTensor]) -> tuple[bytes, dict[str, LazyTensor]]:
    """The file's header, and the tensors in their order: the widest first, so that all align."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name, tensor in ordered.items():
        if tensor.dtype not in DTYPE_NAMES:
            raise UsageError(f"{name} is {tensor.dtype}, which safetensors cannot hold.")
        offsets = [position, position := position + tensor.nbytes]
        dtype = DTYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, ordered


def content(tensors: Mapping[str, LazyTensor]) -> Content:
    header, ordered = arranged(tensors)

    def write(file: IO[bytes]) -> None:
        file.write(header)
        for tensor in ordered.values():
            write_blocks(file, tensor.stream())

    return Content(sum(tensor.nbytes for tensor in ordered.values()), write)
