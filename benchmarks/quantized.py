"""Quantized weights: the grouped matmul, LoRA steps, and a model of gpt-oss-20b's shape.

That model's random weights take 14 GB on disk and 17 GB of memory.
"""

import json
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import GptOssConfig, GptOssForCausalLM

import shardwise as sw
from benchmarks import harness, training
from benchmarks.gmm import assert_agree
from benchmarks.training import GRANITE, SMOL, TOKENS, Contender, Work
from shardwise.data import byte_tokenizer
from shardwise.ops.quantized import ENCODINGS
from shardwise.ops.quantized.encodings import decode

GROUPS, OUTPUTS, INPUTS = 32, 1024, 1024  # Granite's gate and up
PARTS = ("gmm", "steps", "gpt-oss")


def decoders(weight, plain):
    """Each gives the whole weight as a tensor. The peer takes whichever is fastest."""

    def by_ops(codes, scales):
        return decode(weight.encoding, codes, scales).to(weight.dtype)

    torch.compiler.reset()
    compiled = torch.compile(by_ops)
    found = {"eager": weight.dequantize, "compiled": lambda: compiled(weight.codes, weight.scales)}
    if weight.encoding.name == "nf4":
        from bitsandbytes import functional as bnb

        packed = bnb.quantize_4bit(plain.flatten(0, 1), quant_type="nf4")
        found["bitsandbytes"] = lambda: bnb.dequantize_4bit(*packed).view(plain.shape)
    return found


def gmm_row(name, dtype, rows, rounds):
    """The product and the input's gradient. The peer decodes for each, so as to keep no copy."""
    torch.manual_seed(0)
    plain, sizes = torch.randn(GROUPS, OUTPUTS, INPUTS).to(dtype), torch.full((GROUPS,), rows)
    weight, ends = sw.quantize(plain, name), sizes.cumsum(0).int()
    x, grad = (torch.randn(GROUPS * rows, n).to(dtype) for n in (INPUTS, OUTPUTS))

    def ours(weight):
        return sw.gmm(x, weight, sizes, transpose_rhs=True), sw.gmm(grad, weight, sizes)

    def peer(decoded):
        return F.grouped_mm(x, decoded().mT, offs=ends), F.grouped_mm(grad, decoded(), offs=ends)

    peers = {key: lambda each=each: peer(each) for key, each in decoders(weight, plain).items()}
    assert_agree(contenders := {"ours": lambda: ours(weight), **peers})
    seconds = harness.take_turns({**contenders, "plain": lambda: ours(plain)}, rounds)
    best = min(peers, key=lambda key: harness.median(seconds[key]))
    return {
        "encoding": name,
        "dtype": str(dtype).removeprefix("torch."),
        "rows a group": rows,
        "ours, ms": 1e3 * harness.median(seconds["ours"]),
        "peer's decoder": best,
        "vs decode, grouped_mm": harness.speedup(seconds["ours"], seconds[best]),
        "vs ours on plain weights": harness.speedup(seconds["ours"], seconds["plain"]),
    }


def gmm_rows(rounds):
    dtypes = filter(harness.torch_is_tuned, (torch.bfloat16, torch.float32))
    return [gmm_row(x, dtype, m, rounds) for dtype in dtypes for m in (16, 128) for x in ENCODINGS]


def step_rows(options):
    peer_dtype = "bf16" if harness.torch_is_tuned(torch.bfloat16) else "fp32"
    for model in (GRANITE, SMOL):
        work = Work(model, "bf16", lora=8, quantize="nf4")
        others = {
            "ours, not quantized": (training.ours, work._replace(quantize=None), harness.DEFAULT),
            "bitsandbytes, PEFT": (training.peer, work._replace(dtype=peer_dtype), harness.BEST),
        }
        with Contender(training.ours, work, options.threads, harness.DEFAULT) as first:
            for name, (function, its_work, allocator) in others.items():
                with Contender(function, its_work, options.threads, allocator) as other:
                    figures = training.race(first, other, options.rounds)
                yield {"model": model.partition("/")[2], "beside": name, **figures}


def write_gpt_oss(folder):
    """In the released form: MXFP4 experts, and the rest in bf16."""
    config = GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in GptOssForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    files = {}
    for number, (name, shape) in enumerate(shapes.items()):
        if name.endswith("_proj"):
            blocks = (shape[0], shape[2], shape[1] // 32)
            tensors = {
                f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8),
                f"{name}_scales": torch.randint(118, 121, blocks, dtype=torch.uint8),
            }
        else:
            tensors = {name: torch.empty(shape, dtype=torch.bfloat16).normal_("norm" in name, 0.02)}
        save_file(tensors, folder / (file := f"model-{number}.safetensors"))
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def gpt_oss_row(model, out, options):
    letters = torch.randint(33, 127, (16, TOKENS - 1), generator=torch.Generator().manual_seed(0))
    data = [{"text": bytes(row.tolist()).decode()} for row in letters]
    settings = {"dtype": "bf16", "seq_len": TOKENS, "batch": 1, "steps": 4, "device": "cpu"}
    later = sw.train(model=model, data=data, out=out, **settings, **options).metrics[1:]
    return {
        "options": " ".join(f"{key}={value}" for key, value in options.items()),
        "tokens/s": harness.median([step["tokens_per_s"] for step in later]),
        "peak MB": later[-1]["peak_memory_bytes"] / 1e6,
    }


def gpt_oss_rows(options):
    runs = [{"lora": 8, "lora_targets": x, "recompute": True} for x in ("all", "attention")]
    process = {"threads": options.threads, "allocator": harness.DEFAULT}
    with tempfile.TemporaryDirectory(prefix="shardwise-") as name:
        (model := Path(name, "model")).mkdir()
        harness.in_new_process(write_gpt_oss, model, **process)
        for number, run in enumerate(runs):
            out = Path(name, str(number))
            yield harness.in_new_process(gpt_oss_row, model, out, run, **process)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    options, tables = parser.parse_args(), {}
    if "gmm" in options.only:
        rows = harness.in_new_process(gmm_rows, options.rounds, threads=options.threads)
        tables[f"gmm and its input's gradient, on {GROUPS} of [{OUTPUTS}, {INPUTS}]"] = rows
    if "steps" in options.only:
        tables[f"A LoRA step of {TOKENS} tokens, on NF4 in bf16"] = list(step_rows(options))
    if "gpt-oss" in options.only:
        tables[f"gpt-oss-20b's shape, in steps of {TOKENS} tokens"] = list(gpt_oss_rows(options))
    harness.report(tables, options)


if __name__ == "__main__":
    main()
