"""megatron-core's distributed checkpoints: `torch_dist`, and the older `zarr` (read only)."""

import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from shardwise.checkpoint.containers import pickles, torch_save
from shardwise.checkpoint.containers.pickles import PICKLE_LIMIT, Call, Global
from shardwise.checkpoint.engine.assemble import Block, assemble
from shardwise.checkpoint.engine.files import Extent, FileTensor, Listing, checked_sizes, inner_name
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.engine.output import Content
from shardwise.checkpoint.errors import parsing
from shardwise.checkpoint.settings import Settings, json_bytes, read_json
from shardwise.layout import Box

MARKER, INDEX, COMMON = "metadata.json", ".metadata", "common.pt"
_COMMON_ENTRY = "common_state/shard_0_1"
_TRAINING_STATE = re.compile(r"(chained_\d+\.)?(optimizer|rng_state|rerun_state|opt_param)\w*")
_FILE_BYTES = 1 << 30
_ZARR_DTYPES = {
    "<f8": torch.float64,
    "<f4": torch.float32,
    "<f2": torch.float16,
    "bfloat16": torch.bfloat16,
}


@dataclass
class Distributed:
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    extra_states: set[str] = field(default_factory=set)
    """The keys that end in `_extra_state`."""
    others: set[str] = field(default_factory=set)
    """What is neither a weight nor read, such as optimizer state."""
    common: Extent | None = None

    def wants(self, key: str, is_tensor: bool) -> bool:
        """Whether a key is a weight. Any other is noted."""
        name = key.partition("/")[0]
        if name.endswith("_extra_state"):
            self.extra_states.add(name)
        elif state := _TRAINING_STATE.match(name):
            self.others.add(state[0])
        elif is_tensor:
            return True
        else:
            self.others.add(name)
        return False


def read(files: Listing) -> Distributed:
    marker = Settings(read_json(files[MARKER]), files[MARKER].label)
    reader = marker.choice("sharded_backend", {"torch_dist": _read_torch, "zarr": _read_zarr})
    found = Distributed(common=files.get(COMMON))
    reader(files, found)
    return found


def _read_torch(files: Listing, found: Distributed) -> None:
    label = files[INDEX].label
    with parsing(label, "index of a distributed checkpoint"):
        index = pickles.load(io.BytesIO(files[INDEX].read(PICKLE_LIMIT))).state
        places = {
            (key.state["fqn"], _sizes(key.state.get("offset"), label)): place.state
            for key, place in index["storage_data"].items()
        }

        def stored(key: str, corner: tuple[int, ...]) -> Extent:
            place = places[key, corner]
            if place.get("transform_descriptors"):
                raise ValueError(f"the bytes of {key} are compressed or otherwise transformed")
            file = files[inner_name(place["relative_path"], label)]
            return file.within(place["offset"], place["length"])

        for key, entry in index["state_dict_metadata"].items():
            if key == _COMMON_ENTRY:
                found.common = found.common or stored(key, ())
            elif found.wants(key, entry.callee.name == "TensorStorageMetadata"):
                boxes = [
                    Box(_sizes(chunk.state["offsets"], label), _sizes(chunk.state["sizes"], label))
                    for chunk in entry.state["chunks"]
                ]
                blocks = [_chunk(key, box, stored(key, box.start)) for box in boxes if box.numel]
                found.tensors[key] = assemble(key, _sizes(entry.state["size"], label), blocks)


def _sizes(size: Call | None, label: str) -> tuple[int, ...]:
    return checked_sizes(size.args[0], label) if size else ()


def _chunk(key: str, box: Box, file: Extent) -> Block:
    saved = torch_save.Saved(file)
    tensor = saved.tensor(key, saved.value)
    while len(tensor.shape) < len(box.shape):
        tensor = tensor[None]
    return Block(box, tensor, f"a chunk in {file.label}")


def _read_zarr(files: Listing, found: Distributed) -> None:
    for key in sorted({name.partition("/")[0] for name in files if "/" in name}):
        if not found.wants(key, f"{key}/.zarray" in files):
            continue
        header = files[f"{key}/.zarray"]
        array = read_json(header)
        with parsing(header.label, "uncompressed zarr array"):
            if array["compressor"] or array.get("filters") or array["order"] != "C":
                raise ValueError("it is compressed, filtered or column-major")
            shape, tile = (checked_sizes(array[name], header.label) for name in ("shape", "chunks"))
            counts = [-(-size // step) for size, step in zip(shape, tile, strict=True)]
            if math.prod(counts) > len(files):
                raise ValueError(f"it declares more chunks than the limit of {len(files)} files")
            blocks = []
            for cell in itertools.product(*map(range, counts)):
                file = files[f"{key}/{array.get('dimension_separator', '.').join(map(str, cell))}"]
                padded = Box(tuple(map(int.__mul__, cell, tile)), tile)
                box = padded.intersect(Box.whole(shape)) or padded
                tensor = FileTensor(key, file, _ZARR_DTYPES[array["dtype"]], tile)
                blocks.append(Block(box, tensor.window(box.relative_to(padded)), file.label))
            found.tensors[key] = assemble(key, shape, blocks)


_Chunk = tuple[str, Box | None, Content]


def contents(
    tensors: Mapping[str, tuple[LazyTensor, int]], objects: Mapping[str, Any], common: Any
) -> dict[str, Content]:
    """The files. A tensor comes with the number of leading axes that count layers and experts."""
    chunks: list[_Chunk] = [(key, None, torch_save.content([v])) for key, v in objects.items()]
    entries = {key: _object("metadata", "BytesStorageMetadata") for key in objects}
    for key, (tensor, stacked) in tensors.items():
        boxes = list(_slices(tensor.shape, stacked))
        chunks += [(key, box, torch_save.content(tensor.window(box))) for box in boxes]
        entries[key] = _tensor_entry(tensor, boxes)
    ends = itertools.accumulate(content.size for _, _, content in chunks)
    groups: dict[str, list[_Chunk]] = {}
    for chunk, end in zip(chunks, ends, strict=True):
        groups.setdefault(f"__{end // _FILE_BYTES}_0.distcp", []).append(chunk)
    places: dict[str, dict[Call, Call]] = {name: {} for name in groups}

    def write_index(file: IO[bytes]) -> None:
        storage = {key: place for group in places.values() for key, place in group.items()}
        state = {"state_dict_metadata": entries, "planner_data": None, "storage_data": storage}
        file.write(pickles.dump(_object("metadata", "Metadata", **state, storage_meta=None)))

    marker = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    marker |= {"common_backend": "torch", "common_backend_version": 1}
    return {
        **{name: _data_file(name, group, places[name]) for name, group in groups.items()},
        COMMON: torch_save.content(common),
        INDEX: Content(0, write_index, last=True),
        MARKER: Content.of(json_bytes(marker)),
    }


def _slices(shape: tuple[int, ...], stacked: int) -> Iterator[Box]:
    rest = Box.whole(shape[stacked:])
    for index in itertools.product(*map(range, shape[:stacked])):
        yield Box((*index, *rest.start), (*[1] * stacked, *rest.shape))


def _data_file(name: str, chunks: list[_Chunk], places: dict[Call, Call]) -> Content:
    """Notes in `places` where each chunk went."""

    def write(file: IO[bytes]) -> None:
        for key, box, content in chunks:
            start = file.tell()
            content.write(file)
            corner = {"offset": _size(box.start)} if box else {}
            index = _object("metadata", "MetadataIndex", fqn=key, index=None, **corner)
            place = {"relative_path": name, "offset": start, "length": file.tell() - start}
            places[index] = _object("filesystem", "_StorageInfo", **place)

    return Content(sum(content.size for _, _, content in chunks), write)


def _tensor_entry(tensor: LazyTensor, boxes: list[Box]) -> Call:
    layout = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(_class("metadata", "_MEM_FORMAT_ENCODING"), (0,))
    state = (torch_save.dtype_global(tensor.dtype), layout, False, contiguous, False)
    return _object(
        "metadata",
        "TensorStorageMetadata",
        properties=Call(_class("metadata", "TensorProperties"), state=state, new=True),
        size=_size(tensor.shape),
        chunks=[
            _object(
                "metadata", "ChunkStorageMetadata", offsets=_size(b.start), sizes=_size(b.shape)
            )
            for b in boxes
        ],
    )


def _class(module: str, name: str) -> Global:
    return Global(f"torch.distributed.checkpoint.{module}", name)


def _object(module: str, name: str, /, **state: Any) -> Call:
    return Call(_class(module, name), state=state or None, new=True)


def _size(sizes: tuple[int, ...]) -> Call:
    return Call(Global("torch", "Size"), (sizes,))
