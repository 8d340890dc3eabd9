"""A training step on real models, beside a transformers loop with fused AdamW, and PEFT.

Each contender has a process of its own, so that its allocator and its peak memory are its own.
Shardwise keeps the default allocator. It takes turns with each peer, a step at a time, which for
Granite needs 21 GB.
"""

import contextlib
import gc
import itertools
import sys
from functools import partial
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks import harness
from shardwise.checkpoint import open_model
from shardwise.data import Batch, Dataset
from shardwise.train.job.processes.launch import launch
from shardwise.train.options import TrainOptions
from shardwise.train.quantized import parts
from shardwise.train.start.initial import fill_parameters, initial_tensors
from shardwise.train.throughput import peak_memory
from shardwise.train.trainer import Trainer
from shardwise.train.trials.trial import tried_spec

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOKENS = 512
CPU = torch.device("cpu")


class Work(NamedTuple):
    model: str
    dtype: str
    lora: int = 0
    quantize: str | None = None


WORKS = {
    "smol-fp32": Work(SMOL, "fp32"),
    "smol-bf16": Work(SMOL, "bf16"),
    "granite-lora-fp32": Work(GRANITE, "fp32", lora=8),
    "granite-lora-bf16": Work(GRANITE, "bf16", lora=8),
}


class OneRow(Dataset):
    """A data set of one row of random tokens, all of one document."""

    def __init__(self, tokens, vocabulary):
        ids = torch.randint(vocabulary, (1, tokens), generator=torch.Generator().manual_seed(0))
        self.row = Batch(ids, ids, torch.arange(tokens)[None], torch.ones(1, tokens, dtype=bool))

    def __len__(self):
        return 1

    def batch(self, rows):
        return self.row


def serve(step, pipe):
    """Takes a step whenever asked, and answers with the peak resident memory in GB."""
    for number in itertools.count(1):
        if not pipe.recv():
            return
        step(number)
        pipe.send(peak_memory(CPU) / 1e9)


def ours(work, pipe):
    config = AutoConfig.from_pretrained(work.model)
    options = TrainOptions(**work._asdict(), batch=1, steps=99, warmup=0, lr=2e-4)

    def on_one_rank():
        trainer = Trainer(tried_spec(config, options, TOKENS), 0, CPU)
        weights = initial_tensors(trainer.spec, open_model(work.model).path)
        weights |= parts(trainer.spec.quantized, weights, are_stored=False)
        fill_parameters(trainer.local_shards, weights)
        serve(partial(trainer.train_step, OneRow(TOKENS, config.vocab_size)), pipe)

    launch(on_one_rank, 1, device_type="cpu", timeout=600)


def with_peft(model, rank):
    from peft import LoraConfig, get_peft_model

    targets = {"target_modules": "all-linear"}
    if hasattr(model.config, "num_local_experts"):
        targets = {
            "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        }
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, **targets)
    return get_peft_model(model, lora)


def peer(work, pipe):
    """In bf16 it keeps no fp32 weights or moments, where Shardwise keeps both."""
    dtype, options = DTYPES[work.dtype], {}
    if work.quantize:
        settings = {"bnb_4bit_quant_type": work.quantize, "bnb_4bit_compute_dtype": dtype}
        config = BitsAndBytesConfig(load_in_4bit=True, **settings)
        options = {"quantization_config": config, "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype, **options)
    # Out of training mode, bitsandbytes repacks its weights for a kernel that has no gradient.
    model = with_peft(model.train(bool(work.quantize)), work.lora) if work.lora else model
    gc.collect()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, fused=True)
    ids = OneRow(TOKENS, model.config.vocab_size).row.input_ids

    def step(_):
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    serve(step, pipe)


class Contender(contextlib.AbstractContextManager):
    def __init__(self, function, work, threads, allocator):
        self.pipe, theirs = harness.SPAWN.Pipe()
        self.process = harness.start(function, work, theirs, threads=threads, allocator=allocator)
        theirs.close()  # So that its death ends our wait.

    def step(self):
        self.pipe.send(True)
        self.gigabytes = self.pipe.recv()

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self.pipe.send(False)
        self.process.join()


def race(first, other, rounds):
    turns = harness.take_turns({"ours": first.step, "peer": other.step}, rounds)
    print(turns, file=sys.stderr)
    return {
        "our seconds": harness.median(turns["ours"]),
        "its seconds": harness.median(turns["peer"]),
        "ratio": harness.speedup(turns["ours"], turns["peer"]),
        "our GB": first.gigabytes,
        "its GB": other.gigabytes,
    }


def compare(name, options):
    work = WORKS[name]
    # Where torch has no tuned bf16, its step takes minutes, and its user would train in fp32.
    is_tuned = harness.torch_is_tuned(DTYPES[work.dtype])
    peer_work = work if is_tuned or options.untuned else work._replace(dtype="fp32")
    with Contender(ours, work, options.threads, harness.DEFAULT) as first:
        for allocator in options.allocators:
            with Contender(peer, peer_work, options.threads, allocator) as other:
                figures = race(first, other, options.rounds)
            yield {"step": name, "peer": f"{peer_work.dtype}, {allocator}", **figures}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=WORKS, nargs="+", default=list(WORKS))
    parser.add_argument(
        "--allocators", choices=harness.ALLOCATORS, nargs="+", default=[harness.BEST]
    )
    parser.add_argument("--untuned", action="store_true", help="time a peer's bf16 however slow")
    parser.set_defaults(rounds=5)
    options = parser.parse_args()
    rows = [row for name in options.only for row in compare(name, options)]
    harness.report({f"A step of {TOKENS} tokens": rows}, options)


if __name__ == "__main__":
    main()
