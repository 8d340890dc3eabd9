"""Whole training steps on a GPU, beside a transformers loop in pure bf16 with fused AdamW.

Both start from the same random weights, and their first loss and gradient norm must agree. A row is
one document, which lets the peer use flash attention. Each runs at its best micro-batch.
"""

import gc
import math
import time
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import harness
from benchmarks.gpu_report import DEVICE, report
from shardwise.data import Batch, Dataset
from shardwise.train.job.processes.launch import launch
from shardwise.train.options import TrainOptions
from shardwise.train.trainer import Trainer
from shardwise.train.trials.trial import tried_spec


def config(kind, vocabulary, hidden, width, layers, heads, kv_heads, **others):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": width}
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes, **counts, **others)


GRANITE = config(
    *("granitemoe", 49155, 1024, 512, 24, 16, 8),
    num_local_experts=32,
    num_experts_per_tok=8,
    tie_word_embeddings=True,
    attention_multiplier=1 / 64,
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    logits_scaling=6.0,
)
# The model, and LoRA's rank.
CASES = {
    "granite": ("Granite 3.1 1B-A400M", GRANITE, 0),
    "granite-lora": ("the same, LoRA 16", GRANITE, 16),
    "llama": (
        "Llama 3.2 1B",
        config("llama", 128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True),
        0,
    ),
    "qwen": (
        "Qwen3-30B-A3B, 3 layers",
        config("qwen3_moe", 151936, 2048, 6144, 3, 32, 4, head_dim=128, norm_topk_prob=True),
        0,
    ),
}
TINY = {"tiny": ("tiny", config("mixtral", 64, 32, 32, 1, 2, 1, num_local_experts=2), 0)}
LR = 1e-5


class Rows(Dataset):
    """A data set of random tokens, one document a row."""

    def __init__(self, rows, length, vocabulary):
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(vocabulary, (rows, length), generator=generator)

    def __len__(self):
        return len(self.ids)

    def batch(self, rows):
        ids = self.ids[list(rows)]
        return Batch(ids, ids, torch.arange(ids.shape[1]).expand_as(ids), ids >= 0)


def random_model(config):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def ours(config, rank, data, micro_batch):
    """A function from a step's number to its loss and gradient norm."""
    batch = {"batch": len(data), "micro_batch": micro_batch}
    options = TrainOptions(
        dtype="bf16", lora=rank, steps=99, warmup=0, lr=LR, router_loss=0.0, **batch
    )
    spec = tried_spec(config, options, data.ids.shape[1])
    trainer, weights = (
        Trainer(spec, 0, torch.empty(0, device=DEVICE).device),
        random_model(config).state_dict(),
    )
    for shard in trainer.local_shards:
        if shard.name in weights:
            shard.local.copy_(weights[shard.name])
        else:
            shard.local.normal_(std=0.02 * shard.name.endswith("_a"))

    def step(number):
        record = trainer.train_step(data, number)
        return record["loss"], record["grad_norm"]

    return step


def transformers(config, rank, data, micro_batch):
    model = random_model(config)
    if rank:
        from peft import LoraConfig, get_peft_model

        targets = {
            "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
        }
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, **targets)
        model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=0, fused=True)
    parts = data.ids.to(DEVICE).split(micro_batch)

    def step(_):
        total = 0
        for ids in parts:
            loss = model(ids, labels=ids, use_cache=False).loss / len(parts)
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item(), norm.item()

    return step


def measure(make, rounds):
    """The first step's figures, the median seconds of later ones, and the peak GB."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step, seconds = make(), []
    first = step(1)
    for number in range(2, 3 + rounds):
        start = time.perf_counter()
        step(number)
        torch.get_device_module(DEVICE).synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 1e9 if DEVICE == "cuda" else 0.0
    return first, harness.median(seconds[1:]), peak


def rows_of(case, options):
    name, config, rank = case
    data = Rows(options.batch, options.seq_len, config.vocab_size)
    for micro_batch in options.micro_batch:
        row = {"model": name, "tokens a micro-batch": micro_batch * options.seq_len}
        firsts, rates = [], []
        for side in (ours, transformers):
            try:
                first, seconds, peak = measure(
                    partial(side, config, rank, data, micro_batch), options.rounds
                )
                firsts.append(first)
            except torch.OutOfMemoryError:
                seconds = peak = math.nan
            rates.append(data.ids.numel() / seconds)
            row |= {f"{side.__name__}, tokens/s": rates[-1], f"{side.__name__}, GB": peak}
        if len(firsts) == 2:
            assert_agree(*firsts, same_factors=not rank)
        yield row | {"ratio": rates[0] / rates[1]}


def assert_agree(mine, theirs, same_factors):
    message = f"our loss and gradient norm are {mine}, and transformers' are {theirs}"
    assert math.isclose(mine[0], theirs[0], rel_tol=2e-3), message
    assert not same_factors or math.isclose(mine[1], theirs[1], rel_tol=2e-2), message


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[2, 8])
    options = parser.parse_args()
    cases = [CASES[name] for name in options.cases]
    if options.tiny:
        cases, options.seq_len, options.batch, options.micro_batch = TINY.values(), 8, 2, [1]
    elif DEVICE != "cuda":
        parser.error("there is no CUDA device. Pass --tiny to rehearse on the CPU.")
    title = f"steps of {options.batch} rows of {options.seq_len} tokens"
    rows = (row for case in cases for row in rows_of(case, options))
    launch(lambda: report({title: rows}, options), 1, device_type=DEVICE, timeout=600)


if __name__ == "__main__":
    main()
