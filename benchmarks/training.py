"""A LoRA step on a real mixture-of-experts model, beside transformers with PEFT.

Each contender has a process of its own, so that its peak memory is its own. Our fp32 step takes
turns with each of the others, a step at a time, which needs 21 GB.
"""

import contextlib
import gc
import itertools
import sys
from functools import partial

import torch
from transformers import AutoConfig

from benchmarks import harness
from shardwise.checkpoint import open_model
from shardwise.data import Batch
from shardwise.train.initial import fill_parameters, initial_tensors
from shardwise.train.job.launch import launch
from shardwise.train.options import TrainOptions
from shardwise.train.throughput import peak_memory
from shardwise.train.trainer import Trainer
from shardwise.train.trials.trial import tried_spec

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, RANK = 512, 8
CPU = torch.device("cpu")


class OneRow:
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


def ours(pipe, **options):
    config = AutoConfig.from_pretrained(MODEL)
    options = TrainOptions(lora=RANK, batch=1, steps=99, warmup=0, lr=2e-4, **options)

    def on_one_rank():
        trainer = Trainer(tried_spec(config, options, TOKENS), 0, CPU)
        fill_parameters(trainer.local_shards, initial_tensors(trainer.spec, open_model(MODEL).path))
        data = OneRow(TOKENS, config.vocab_size)
        serve(partial(trainer.train_step, data), pipe)

    launch(on_one_rank, 1, device_type="cpu", timeout=600)


def peft(pipe):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), lora)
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
    def __init__(self, function, threads, huge_pages):
        self.pipe, theirs = harness.SPAWN.Pipe()
        self.process = harness.start(function, theirs, threads=threads, huge_pages=huge_pages)
        theirs.close()  # So that its death ends our wait.

    def step(self):
        self.pipe.send(True)
        self.gigabytes = self.pipe.recv()

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self.pipe.send(False)
        self.process.join()


OTHERS = {
    "Shardwise, bf16": (partial(ours, dtype="bf16"), False),
    "PEFT, fp32, at its best": (peft, True),
    "PEFT, fp32, by default": (peft, False),
}


def compare(options):
    def row(name, contender, seconds, our_seconds):
        return {
            "step": name,
            "seconds": harness.median(seconds),
            "time over ours in fp32": harness.speedup(our_seconds, seconds),
            "peak GB": contender.gigabytes,
        }

    rows, all_ours = [], []
    with Contender(ours, options.threads, huge_pages=False) as first:
        for name, (function, huge_pages) in OTHERS.items():
            with Contender(function, options.threads, huge_pages) as other:
                turns = harness.take_turns({"ours": first.step, name: other.step}, options.rounds)
            print(turns, file=sys.stderr)
            rows.append(row(name, other, turns[name], turns["ours"]))
            all_ours += turns["ours"]
    return [row("Shardwise, fp32", first, all_ours, all_ours), *rows]


def main():
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=5)
    options = parser.parse_args()
    title = f"A LoRA step: {TOKENS} tokens, rank {RANK}, attention and experts"
    harness.report({title: compare(options)}, options)


if __name__ == "__main__":
    main()
