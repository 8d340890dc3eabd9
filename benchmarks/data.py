"""Time and memory of tokenizing JSONL into the cache, by file size.

Each measurement is a fresh process. The peer is the tokenizer alone, on the same records' text,
with no template, masks, packing or writing.
"""

import argparse
import json
import multiprocessing
import random
import resource
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

WORDS = (
    "the of and to in is that it for on with as was at by from this have not are be or an they "
    "which one you had but all were when we there can been has more if will would about up out "
    "model layer token expert weight gradient process memory device result number system because"
)


def write_jsonl(path, megabytes, chat_share):
    """Records of about 1 kB: common words, and one rare word in ten."""
    rng = random.Random(0)

    def word():
        if rng.random() < 0.1:
            return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9)))
        return rng.choice(common)

    def text(count):
        return " ".join(rng.choices(sentences, k=count))

    common = WORDS.split()
    sentences = [" ".join(word() for _ in range(12)).capitalize() + "." for _ in range(20_000)]
    with path.open("w") as file:
        written = 0
        while written < megabytes * 1e6:
            if rng.random() < chat_share:
                roles = ["user", "assistant"] * rng.randint(1, 3)
                row = {"messages": [{"role": r, "content": text(rng.randint(1, 7))} for r in roles]}
            else:
                row = {"text": text(rng.randint(1, 32))}
            written += file.write(json.dumps(row) + "\n")


def word_tokenizer():
    """Several times as fast as a model's BPE, whose cost would hide that of everything else."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from shardwise.data import byte_tokenizer

    vocabulary = {word: index for index, word in enumerate(["?", *WORDS.split()])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    chat = byte_tokenizer()
    backend.add_special_tokens(list(chat.get_added_vocab()))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=chat.chat_template, **chat.special_tokens_map
    )


def measure(path, model, is_peer):
    from shardwise.data import DataOptions, load_tokenizer, prepare

    tokenizer = load_tokenizer(model) if model else word_tokenizer()
    wall, cpu = time.perf_counter(), time.process_time()
    if is_peer:
        tokens = tokenize_only(path, tokenizer.backend_tokenizer)
    else:
        tokens = prepare(path, tokenizer, DataOptions(), cache_dir=path.parent).report.tokens
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    return tokens, time.perf_counter() - wall, time.process_time() - cpu, peak_bytes


def tokenize_only(path, backend):
    tokens = 0
    with path.open() as file:
        while rows := [json.loads(line) for line in islice(file, 500)]:
            texts = [r.get("text") or "\n".join(m["content"] for m in r["messages"]) for r in rows]
            tokens += sum(map(len, backend.encode_batch_fast(texts, add_special_tokens=False)))
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--chat-share", type=float, default=0.1, help="the rest is plain text")
    parser.add_argument("--model", help="whose tokenizer to use, in place of one token a word")
    args = parser.parse_args()
    print("| run | MB | tokens | wall s | CPU s | CPU s per 100 MB | peak memory MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    runs = [(min(args.megabytes), True), *((size, False) for size in args.megabytes)]
    for size, is_peer in runs:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            path = Path(folder) / "data.jsonl"
            write_jsonl(path, size, args.chat_share)
            tokens, wall, cpu, peak = pool.submit(measure, path, args.model, is_peer).result()
        print(
            f"| {'tokenizer alone' if is_peer else 'shardwise'} | {size} | {tokens:,} | {wall:.1f} "
            f"| {cpu:.1f} | {100 * cpu / size:.1f} | {peak / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
