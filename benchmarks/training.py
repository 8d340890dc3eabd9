"""A LoRA step on a real mixture-of-experts model, beside transformers with PEFT.

Each contender has a process of its own, so that its peak memory is its own. They take turns.
"""

import gc
import sys
import time
from functools import partial

import torch
from transformers import AutoConfig

from benchmarks import harness
from shardwise.checkpoint import open_model
from shardwise.data import Batch
from shardwise.train.blueprint import Blueprint
from shardwise.train.initial import fill_initial
from shardwise.train.launch import launch
from shardwise.train.options import TrainOptions
from shardwise.train.step import Trainer
from shardwise.train.throughput import peak_memory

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


def measure(step, steps):
    """The median seconds of a step after the first, and the peak resident memory in GB."""
    seconds = []
    for number in range(1, steps + 2):
        start = time.perf_counter()
        step(number)
        seconds.append(time.perf_counter() - start)
    return harness.median(seconds[1:]), peak_memory(CPU) / 1e9


def ours(steps, **options):
    config = AutoConfig.from_pretrained(MODEL)
    options = TrainOptions(lora=RANK, batch=1, steps=99, warmup=0, lr=2e-4, **options)

    def on_one_rank():
        trainer = Trainer(Blueprint.of(config, options, TOKENS), 0, CPU)
        fill_initial(open_model(MODEL).path, trainer, trainer.holdings)
        data = OneRow(TOKENS, config.vocab_size)
        return measure(lambda number: trainer.train_step(data, number), steps)

    return launch(on_one_rank, 1, device_type="cpu", timeout=600)


def peft(steps):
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

    return measure(step, steps)


def compare(contenders, options):
    """Rows of each contender's median time, also as a multiple of the first's."""
    results = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, (function, huge_pages) in contenders.items():
            results[name].append(
                harness.in_new_process(
                    function, options.steps, threads=options.threads, huge_pages=huge_pages
                )
            )
            print(name, results[name][-1], file=sys.stderr)
    seconds = {name: [time for time, _ in runs] for name, runs in results.items()}
    return [
        {
            "step": name,
            "seconds": harness.median(seconds[name]),
            "times the first": harness.speedup(next(iter(seconds.values())), seconds[name]),
            "peak GB": max(memory for _, memory in runs),
        }
        for name, runs in results.items()
    ]


LORA = {
    "Shardwise, fp32": (ours, False),
    "Shardwise, bf16": (partial(ours, dtype="bf16"), False),
    "PEFT, fp32, at its best": (peft, True),
    "PEFT, fp32, by default": (peft, False),
}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each turn")
    parser.set_defaults(rounds=2)
    options = parser.parse_args()
    title = f"A LoRA step: {TOKENS} tokens, rank {RANK}, attention and experts"
    harness.report({title: compare(LORA, options)}, options)


if __name__ == "__main__":
    main()
