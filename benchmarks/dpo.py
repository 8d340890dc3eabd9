"""A DPO step on SmolLM2-135M-Instruct, beside TRL's, in fp32.

TRL's step is its trainer's own loss on its own batch, with the reference precomputed, no gradient
checkpointing and fused AdamW. Both take the same four pairs in one micro-batch.
"""

import random
import tempfile
from functools import partial

import torch

from benchmarks import harness
from benchmarks.training import CPU, Contender, race, serve
from shardwise.data import DataOptions
from shardwise.data.read.sources import Named
from shardwise.train.job.processes.launch import launch
from shardwise.train.job.setup import prepare_run
from shardwise.train.options import TrainOptions
from shardwise.train.start.initial import fill_parameters
from shardwise.train.trainer import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS, SEQ_LEN = 4, 512
# The least and the most words of a prompt or an answer.
WORKS = {"equal lengths": (60, 60), "uneven lengths": (10, 110)}


def rows_of(words):
    rng = random.Random(0)

    def turn(role):
        chosen = rng.choices(["one", "two", "red", "blue", "fish"], k=rng.randint(*words))
        return [{"role": role, "content": " ".join(chosen)}]

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{part: turn(role) for part, role in roles.items()} for _ in range(PAIRS)]


def ours(words, pipe):
    def on_one_rank():
        trainer = Trainer(run.spec, 0, CPU)
        fill_parameters(trainer.local_shards, run.initial)
        trainer.references[run.dataset] = trainer.logprobs(run.dataset, list(range(PAIRS)))
        serve(partial(trainer.train_step, run.dataset), pipe)

    with tempfile.TemporaryDirectory() as out:
        given = {"model": MODEL, "data": ("pairs",), "out": out, "device": "cpu"}
        options = TrainOptions(**given, objective="dpo", batch=PAIRS, steps=99)
        in_memory = {"data": [Named(rows_of(words), "pairs")]}
        run = prepare_run(options, DataOptions(seq_len=SEQ_LEN), None, in_memory)
        launch(on_one_rank, 1, device_type="cpu", timeout=600)


def peer(words, pipe):
    import datasets
    import trl

    def step(_):
        trainer.compute_loss(trainer.model, batch).backward()
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    with tempfile.TemporaryDirectory() as out:
        config = trl.DPOConfig(
            out,
            model_init_kwargs={"dtype": torch.float32},
            max_length=SEQ_LEN,
            precompute_ref_log_probs=True,
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
            report_to=[],
        )
        table = datasets.Dataset.from_list(rows_of(words))
        trainer = trl.DPOTrainer(MODEL, args=config, train_dataset=table)
        batch = trainer.data_collator(list(trainer.train_dataset))
        optimizer = torch.optim.AdamW(trainer.model.train().parameters(), lr=1e-6, fused=True)
        serve(step, pipe)


def compare(name, options):
    with (
        Contender(ours, WORKS[name], options.threads, harness.DEFAULT) as first,
        Contender(peer, WORKS[name], options.threads, harness.BEST) as other,
    ):
        return {"pairs": name, **race(first, other, options.rounds)}


def main():
    parser = harness.parser(__doc__)
    parser.set_defaults(rounds=5)
    options = parser.parse_args()
    harness.report({"A DPO step": [compare(name, options) for name in WORKS]}, options)


if __name__ == "__main__":
    main()
