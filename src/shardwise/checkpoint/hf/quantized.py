"""A quantized release's tensors as the weights that they stand for, under those weights' names."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from shardwise.checkpoint.engine.assemble import some_of
from shardwise.checkpoint.engine.computed import Bitcast, Computed, Repeated, Viewed, Zeros
from shardwise.checkpoint.engine.lazy import LazyTensor, cat
from shardwise.checkpoint.engine.quantized import Decoded
from shardwise.checkpoint.errors import parsing
from shardwise.checkpoint.hf.quantization import Quantization
from shardwise.checkpoint.model import Tensors
from shardwise.errors import UsageError
from shardwise.layout import Box
from shardwise.model.survey import is_transposed_linear
from shardwise.ops.quantized.encodings import EXPONENT, SCALE_DTYPES, Encoding

# For quantizing activations and the KV cache, which training does not do.
_OF_INFERENCE = re.compile(r"(\w+_proj_)?(input|output|activation|q|k|v|kv)_(scale|zero_point)")
_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_FLOATS = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
_MOST_STATE_BYTES = 1 << 12
Stored = dict[str, LazyTensor]
Weights = Iterator[tuple[str, LazyTensor]]


def decoded(stored: Tensors, quantization: Quantization, model: nn.Module, label: str) -> Stored:
    """`model` is transformers' own, on the meta device."""
    own = {name.rpartition(".")[2] for name in model.state_dict()}
    endings = {name: name.rpartition(".")[2] for name in stored}
    unused = {ending for ending in {*endings.values()} - own if _OF_INFERENCE.fullmatch(ending)}
    rest = {name: x for name, x in stored.items() if endings[name] not in unused}
    # bitsandbytes stores these as it does any other linear layer.
    transposed = [f"{path}.weight" for path, x in model.named_modules() if is_transposed_linear(x)]
    encoding, weights = quantization.encoding.name, {}
    with parsing(label, f"{encoding} checkpoint"):
        for name, weight in _READERS[encoding](rest, quantization):
            is_turned = encoding == "nf4" and any(x.endswith(name) for x in transposed)
            weights[name] = weight.mT if is_turned else weight
    # Taken as they are, codes would pass for weights.
    if left := [name for name, x in rest.items() if _is_of_codes(name, x)]:
        raise UsageError(
            f"{label} is quantized, but holds {some_of(left)} in a form that is not that of "
            f"{encoding}, or without its scales. Take the model's 16-bit release."
        )
    return rest | weights


def _is_of_codes(name: str, tensor: LazyTensor) -> bool:
    is_narrow = tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool
    is_mask = name.endswith("bias")  # Old GPT-2s keep their causal masks as bytes.
    return (is_narrow and not is_mask) or bool(re.search(r"\.weight[._]\w+$|_scale_inv$", name))


def _ending(stored: Stored, ending: str) -> list[str]:
    return [name.removesuffix(ending) for name in stored if name.endswith(ending)]


def _mxfp4(stored: Stored, quantization: Quantization) -> Weights:
    """transformers holds these experts as [E, in, out]."""
    encoding = quantization.encoding
    for name in _ending(stored, "_blocks"):
        codes, scales = stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales")
        _expect(f"{name}_scales", scales, scales.shape, torch.uint8)
        _expect(f"{name}_blocks", codes, (*scales.shape, encoding.block_bytes), torch.uint8)
        yield name, Decoded(encoding, codes, scales, scales.shape[-1] * encoding.block).mT


def _fp8(stored: Stored, quantization: Quantization) -> Weights:
    for name in [name for name, x in stored.items() if x.dtype == torch.float8_e4m3fn]:
        if key := next(filter(stored.get, (f"{name}_scale_inv", f"{name}_scale")), None):
            stored.pop(f"{name}_zero_point", None)  # Some versions write a symmetric one's zeros.
            codes, scales = stored.pop(name), stored.pop(key)
            yield name, _on_grid(key, quantization, codes, scales, codes.shape[-1])


def _int4(stored: Stored, quantization: Quantization) -> Weights:
    """Eight codes to an int32, the first in its lowest bits, are two to a byte in our order."""
    for name in _ending(stored, "_packed"):
        codes, scales, sizes = (stored.pop(f"{name}_{x}") for x in ("packed", "scale", "shape"))
        _expect(f"{name}_shape", sizes, (len(codes.shape),), sizes.dtype)
        *rows, columns = sizes.load(sizes.box, torch.int64).tolist()
        _expect(f"{name}_packed", codes, (*rows, math.ceil(columns / 8)), torch.int32)
        stored.pop(f"{name}_zero_point", None)
        yield name, _on_grid(f"{name}_scale", quantization, codes, scales, columns)


def _on_grid(
    name: str, quantization: Quantization, codes: LazyTensor, grid: LazyTensor, columns: int
) -> Decoded:
    """With a scale for each block of each row, from one a tile, a row or a matrix."""
    *groups, rows, _ = codes.shape
    if math.prod(grid.shape) == math.prod(groups):
        grid = Viewed.of(grid, (*groups, 1, 1))
    for height, width in (*sorted(quantization.scale_blocks), (1, columns), (rows, columns)):
        if grid.shape == (*groups, math.ceil(rows / height), math.ceil(columns / width)):
            break
    else:
        raise ValueError(f"{name} has shape {list(grid.shape)}, which does not fit its weight")
    if grid.dtype == torch.float8_e8m0fnu:
        grid = Bitcast(grid, EXPONENT)
    _expect(name, grid, grid.shape, *SCALE_DTYPES)
    block = width if width < columns else quantization.encoding.block
    if block * quantization.encoding.bits % 8:
        raise ValueError(f"{name} is for groups of {block}, which share bytes")
    # compressed-tensors, whose name for it this is, multiplies in the scales' dtype.
    is_narrow = name.endswith("_scale") and grid.dtype != EXPONENT
    precision = grid.dtype if is_narrow else torch.float32
    encoding = replace(
        quantization.encoding, block=block, scale_dtype=grid.dtype, precision=precision
    )
    blocks = (*groups, rows, encoding.blocks(columns))
    repeats = (*[1] * len(groups), height, 1 if width < columns else blocks[-1])
    scales = Repeated(grid, repeats, blocks)
    return Decoded(
        encoding, _in_blocks(Bitcast(codes, torch.uint8), encoding, blocks), scales, columns
    )


def _nf4(stored: Stored, quantization: Quantization) -> Weights:
    """The blocks run through the flattened matrix, and a byte's high half comes first."""
    for name in _ending(stored, _NF4_STATE):
        text, absmax = stored.pop(name + _NF4_STATE), stored.pop(f"{name}.absmax")
        state = json.loads(bytes(text.load(Box((0,), (min(*text.shape, _MOST_STATE_BYTES),)))))
        shape, size = tuple(state["shape"]), math.prod(state["shape"])
        encoding = replace(
            quantization.encoding, block=state["blocksize"], precision=_FLOATS[state["dtype"]]
        )
        del stored[f"{name}.quant_map"]
        if "nested_offset" in state:
            absmax = _nested(
                name, absmax, stored, state["nested_blocksize"], state["nested_offset"]
            )
        _expect(f"{name}.absmax", absmax, (encoding.blocks(size),), torch.float32)
        packed = Bitcast(stored.pop(name), torch.uint8)
        _expect(name, Viewed.of(packed, (packed.box.numel,)), (math.ceil(size / 2),), torch.uint8)
        *rows, columns = shape if shape[-1] % encoding.block == 0 else (1, size)
        blocks = (*rows, encoding.blocks(columns))
        codes = _in_blocks(Viewed.of(packed, (*rows, math.ceil(columns / 2))), encoding, blocks)
        weight = Decoded(encoding, _halves_swapped(codes), Viewed.of(absmax, blocks), columns)
        yield name, Viewed.of(weight, shape)


def _nested(name: str, codes: LazyTensor, stored: Stored, block: int, offset: float) -> LazyTensor:
    """Scales that are quantized themselves, to a byte each."""
    table, scales = (stored.pop(f"{name}.nested_{x}") for x in ("quant_map", "absmax"))
    _expect(f"{name}.absmax", codes, (codes.box.numel,), torch.uint8)
    _expect(f"{name}.nested_quant_map", table, (256,), torch.float32)
    _expect(f"{name}.nested_absmax", scales, (math.ceil(codes.box.numel / block),), torch.float32)
    each = Repeated(scales, [block], codes.shape)

    def values(box: Box) -> Tensor:
        return table.load(table.box)[codes.load(box, torch.int64)] * each.load(box) + offset

    return Computed(codes.shape, torch.float32, values)


def _halves_swapped(codes: LazyTensor) -> LazyTensor:
    def swapped(box: Box) -> Tensor:
        return (found := codes.load(box)) << 4 | found >> 4

    return Computed(codes.shape, codes.dtype, swapped)


def _in_blocks(rows: LazyTensor, encoding: Encoding, blocks: tuple[int, ...]) -> LazyTensor:
    """Rows of bytes, padded or trimmed to whole blocks."""
    length = blocks[-1] * encoding.block_bytes
    if (missing := length - rows.shape[-1]) > 0:
        rows = cat([rows, Zeros((*blocks[:-1], missing), rows.dtype)], len(blocks) - 1)
    return Viewed(rows.narrow(len(blocks) - 1, 0, length), (*blocks, encoding.block_bytes))


def _expect(name: str, tensor: LazyTensor, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype} {tensor.shape}, not {dtypes[0]} {shape}")


_READERS = {"mxfp4": _mxfp4, "fp8": _fp8, "int4": _int4, "nf4": _nf4}
