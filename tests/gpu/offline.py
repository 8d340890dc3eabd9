"""Compiles kernels for a GPU that is not there.

The real launchers run on meta tensors, under a driver that only names its target. So what is
compiled is what a launch would compile, down to what Triton assumes about each argument.

    python -m tests.gpu.offline 90 experts --keep DIR

prints one JSON object a kernel. TRITON_INTERPRET must not be set.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardwise.ops.attention import triton as attention
from shardwise.ops.attention.packing import Options, Packing
from shardwise.ops.experts import triton as experts
from shardwise.ops.experts.layer import Projection
from shardwise.ops.experts.routing import route
from shardwise.ops.fused import triton as fused
from shardwise.ops.gmm import triton as gmm
from shardwise.ops.quantized import ENCODINGS, QuantizedWeight
from shardwise.ops.softmax import triton as softmax
from shardwise.ops.triton import cards


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_gmm(dtype=torch.bfloat16, out_dtype=None, k=2048, n=1536):
    lhs, rhs = empty(65536, k, dtype=dtype), empty(128, k, n, dtype=dtype)
    bounds = empty(129, dtype=torch.int64)
    grad = gmm.gmm(lhs, rhs, bounds, None, out_dtype or dtype).to(dtype)
    gmm.gmm(grad, rhs.mT, bounds, None, out_dtype or dtype)
    existing = None if out_dtype is None else rhs.to(out_dtype)
    gmm.tgmm(lhs.T, grad, bounds, existing, out_dtype or dtype)


def quantized(shape, name, dtype=torch.bfloat16, **form):
    encoding = replace(ENCODINGS[name], **form)
    blocks = (*shape[:-1], encoding.blocks(shape[-1]))
    codes = empty(*blocks, encoding.block_bytes, dtype=torch.uint8)
    scales = empty(*blocks, dtype=encoding.scale_dtype)
    return QuantizedWeight(codes, scales, encoding, shape[-1], dtype)


def run_quantized_gmm(name, dtype=torch.bfloat16, k=2048, n=1536, decoded=None, **form):
    weight = quantized((128, n, k), name, decoded or dtype, **form)
    bounds = empty(129, dtype=torch.int64)
    grad = gmm.gmm(empty(65536, k, dtype=dtype), weight.mT, bounds, None, dtype)
    gmm.gmm(grad, weight, bounds, None, dtype)


def run_experts(
    dtype=torch.bfloat16,
    activation="silu",
    rank=0,
    transposed=False,
    widths=(2048, 768),
    encoding=None,
):
    hidden, width = widths

    def projection(outputs, inputs):
        weight = empty(128, outputs, inputs, dtype=dtype)
        weight = weight.mT.contiguous().mT if transposed else weight
        adapter = [weight.new_empty(128, rank, inputs), weight.new_empty(128, outputs, rank)]
        if encoding and transposed:
            weight = quantized(weight.mT.shape, encoding, dtype).mT
        elif encoding:
            weight = quantized(weight.shape, encoding, dtype)
        return Projection(weight, *(adapter if rank else []))

    x, weights = empty(8192, hidden, dtype=dtype), empty(8192, 8, dtype=torch.float32)
    routing = route(empty(8192, 8, dtype=torch.int64), 128)
    layer = (
        x,
        weights,
        projection(2 * width, hidden),
        projection(hidden, width),
        routing,
        activation,
    )
    needs = [True, True] + [not (rank or encoding), bool(rank), bool(rank)] * 2
    experts.backward(*experts.forward(*layer), *layer, needs)


def run_softmax(keys, dtype=torch.bfloat16, mask=None, causal=False, sink=False):
    x = empty(2, 8, 1024, keys, dtype=dtype)
    hides = None if mask is None else empty(2, 1, 1024, keys, dtype=mask).expand(x.shape)
    band = (-1024, keys - 1024 if causal else keys)
    sinks = empty(8, dtype=torch.float32) if sink else None
    out, _ = softmax.forward(x, hides, sinks, 0.125, *band)
    softmax.backward(x, out, 0.125, *band)


def run_attention(size=128, dtype=torch.bfloat16, heads=32, value_size=None, **options):
    tokens, sink = 16384, empty(heads, dtype=torch.float32) if options else None
    shapes = ((heads, size), (8, size), (8, value_size or size))
    q, k, v = (empty(tokens, *shape, dtype=dtype) for shape in shapes)
    settings = Packing((tokens,)), Options(0.1, options.get("window"), options.get("softcap"))
    out, lse = attention.forward(q, k, v, sink, *settings)
    attention.backward(out, q, k, v, out, lse, *settings)


def run_fused(width=4096, dtype=torch.bfloat16, cap=None):
    x, table = empty(4096, width, dtype=dtype), empty(1, 4096, 128, dtype=dtype)
    _, inverse = fused.norm(x, x[0], 1e-6, 0.0)
    fused.norm_backward(x, x, x[0], inverse, 0.0, True)
    fused.rotate(empty(1, 4096, 32, 128, dtype=dtype), table, table, False)
    fused.gate_backward(fused.gate(x, x, "silu"), x, x, "silu")
    outputs, targets = empty(4096, 128256, dtype=dtype), empty(4096, dtype=torch.int64)
    fused.logit_gradient_(outputs, targets, fused.logit_sums(outputs, targets, 1.0, cap), 1.0, cap)


def with_tf32(run):
    torch.set_float32_matmul_precision("high")
    run(torch.float32)
    torch.set_float32_matmul_precision("highest")


WORKLOADS = {
    "gmm": run_gmm,
    "gmm-fp16": partial(run_gmm, torch.float16),
    "gmm-fp32-out": partial(run_gmm, out_dtype=torch.float32),
    "gmm-fp64-out": partial(run_gmm, out_dtype=torch.float64),
    "gmm-tf32": partial(with_tf32, run_gmm),
    "gmm-fp32": partial(run_gmm, torch.float32),
    "gmm-unaligned": partial(run_gmm, k=1001, n=777),
    "gmm-single-column": partial(run_gmm, k=1, n=1),
    "experts": run_experts,
    "experts-fp16": partial(run_experts, torch.float16),
    "experts-gelu": partial(run_experts, activation="gelu"),
    "experts-gelu-tanh": partial(run_experts, activation="gelu_tanh"),
    "experts-relu": partial(run_experts, activation="relu"),
    "experts-transposed": partial(run_experts, transposed=True),
    "experts-lora": partial(run_experts, rank=16),
    "experts-lora-unaligned": partial(run_experts, rank=8),
    "experts-tf32": partial(with_tf32, run_experts),
    "experts-fp32": partial(run_experts, torch.float32),
    "experts-unaligned": partial(run_experts, widths=(1001, 777)),
    "experts-single-column": partial(run_experts, widths=(1, 1)),
    "experts-lora-single-column": partial(run_experts, rank=1, widths=(1, 1)),
    "attention": run_attention,
    "attention-64": partial(run_attention, 64),
    **{
        f"attention-{size}-{name}": partial(run_attention, size, dtype, window=128, softcap=50.0)
        for size in (20, 64, 128, 256, 512)
        for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32))
        if (size, name) != (512, "fp32")
    },
    "attention-latent": partial(run_attention, 192, heads=8, value_size=128),
    "fused": run_fused,
    "fused-widest": partial(run_fused, 16384, torch.float32, cap=30.0),
    "softmax": partial(run_softmax, 1024),
    "softmax-causal": partial(run_softmax, 4096, mask=torch.uint8, causal=True, sink=True),
    "softmax-longest": partial(run_softmax, softmax.LONGEST_IN_REGISTERS, mask=torch.bfloat16),
    "softmax-online": partial(run_softmax, 131072, causal=True, sink=True),
    "softmax-fp32": partial(run_softmax, 16384, torch.float32, torch.float32, causal=True),
    "softmax-unaligned": partial(run_softmax, 4097, mask=torch.uint8, causal=True),
    "softmax-single-key": partial(run_softmax, 1, mask=torch.uint8, causal=True, sink=True),
}
# Aligned and in 16 bits, so on each card's tiles for quantized weights.
QUANTIZED = {
    **{f"gmm-{name}": partial(run_quantized_gmm, name) for name in ENCODINGS},
    **{f"experts-{name}": partial(run_experts, encoding=name) for name in ENCODINGS},
    **{f"experts-lora-{name}": partial(run_experts, rank=16, encoding=name) for name in ENCODINGS},
    "experts-mxfp4-transposed": partial(run_experts, transposed=True, encoding="mxfp4"),
    "gmm-int4-fp16": partial(
        run_quantized_gmm, "int4", torch.float16, block=128, scale_dtype=torch.float16
    ),
    "gmm-fp8-block-32": partial(run_quantized_gmm, "fp8", block=32, scale_dtype=torch.uint8),
    "gmm-fp8-padded": partial(run_quantized_gmm, "fp8", k=2896),
}
WORKLOADS |= QUANTIZED | {
    "gmm-nf4-fp32": partial(run_quantized_gmm, "nf4", torch.float32, decoded=torch.bfloat16),
    "gmm-fp8-tf32": partial(with_tf32, partial(run_quantized_gmm, "fp8")),
    "gmm-int4-unaligned": partial(run_quantized_gmm, "int4", k=1001, n=777),
    "gmm-nf4-thin": partial(run_quantized_gmm, "nf4", k=16, n=16),
    "gmm-mxfp4-single-column": partial(run_quantized_gmm, "mxfp4", k=1, n=1),
    "experts-nf4-tf32": partial(with_tf32, partial(run_experts, rank=16, encoding="nf4")),
    "experts-nf4-odd": partial(run_experts, transposed=True, widths=(1001, 777), encoding="nf4"),
}


@contextlib.contextmanager
def compiling_for(capability):
    """Launches only compile, and add their kernel to the dictionary that this yields."""
    kernels = {}
    launch = triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = launch(function, *args, grid=grid, warmup=True, **options)
        epilogue = options.get("EPILOGUE")
        name = f"{function.__name__}:{epilogue.__name__}" if epilogue else function.__name__
        form = options.get("FORMAT")
        kernels[kernel.hash] = {"kernel": name, "code_bits": form and form.bits}, kernel

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps one cache a device
        get_current_stream=lambda device: 0,
    )
    card = cards.BY_CAPABILITY.get(divmod(capability, 10), cards.OTHER)
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(cards, "describe", lambda device: (card, 132)),
    ):
        yield kernels


def measure(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "stages": kernel.metadata.num_stages,
        "wgmma": ptx.count("wgmma.mma_async"),
        "mma": ptx.count("mma.sync") + ptx.count("tcgen05.mma"),
        "tma_loads": ptx.count("cp.async.bulk.tensor"),
        "async_loads": len(re.findall(r"cp\.async\.cg\.shared\.global", ptx)),
        "word_loads": len(re.findall(r"cp\.async\.ca\.shared\.global.*, 0x4\b", ptx)),
        "matrix_loads": ptx.count("ldmatrix"),
        "lookups": len(re.findall(r"begin inline asm\s+(?:\.loc.*\s+)?shfl\.sync\.idx", ptx)),
        "vector_loads": len(re.findall(r"ld\.global\S*\.v4\.b32", ptx)),
        "vector_stores": len(re.findall(r"st\.global\S*\.v4\.b32", ptx)),
        "narrow_accesses": len(re.findall(r"(?:ld|st)\.global(?:\.nc)?\.b(?:8|16)\b", ptx)),
        "float_atomics": len(re.findall(r"(?:atom|red)\.\S*\.b?f\d\d", ptx)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capability", type=int, help="such as 90, for sm_90")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--keep", type=Path, help="a folder for each kernel's TTGIR and PTX")
    options = parser.parse_args()
    for workload in options.workloads:
        with compiling_for(options.capability) as kernels:
            WORKLOADS[workload]()
        for number, (names, kernel) in enumerate(kernels.values()):
            print(json.dumps({"workload": workload, **names, **measure(kernel)}), flush=True)
            for stage in ("ttgir", "ptx") if options.keep else ():
                options.keep.mkdir(parents=True, exist_ok=True)
                (options.keep / f"{workload}-{number}.{stage}").write_text(kernel.asm[stage])


if __name__ == "__main__":
    main()
