"""Counts that decide a step's speed on a GPU, and need none: see `gpu_path.py`.

Models have their real widths, in bf16. A layer's figure is what one more layer adds to a
micro-batch's forward and backward pass. The norm and the optimizer are left out.
"""

import functools
import re
from collections import Counter

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks import harness
from benchmarks.gpu_path import bytes_of, recording
from shardwise.parallel.token_dispatch import assumed_routing
from shardwise.plan.routing import AssumedRouting
from shardwise.tensor.comm.transport import record_collectives
from shardwise.train.options import TrainOptions
from shardwise.train.spec import TrainSpec
from shardwise.train.stages import head, loss
from shardwise.train.trainer import Trainer
from shardwise.train.trials.rows import RandomRows
from shardwise.train.trials.trial import tried_spec
from tests.plan.large_models import LARGE_MODELS

TOKENS, DOCUMENTS, EP = 4096, 12, 8
# On meta tensors torch's SDPA comes apart, and shows by its softmax.
_SDPA = re.compile("_(safe_)?softmax")
_WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
_MODELS = {"llama": LARGE_MODELS["Llama-3-405B"] | _WIDTHS, "qwen": LARGE_MODELS["Qwen3-30B-A3B"]}


class _PackedRows(RandomRows):
    """Full of documents of unequal lengths, and of new ones in each row."""

    def _documents_of(self, row):
        cuts = np.random.default_rng(row).choice(self.seq_len - 1, DOCUMENTS - 1, replace=False)
        return [(ids, ids) for ids in np.split(np.zeros(self.seq_len, np.int64), np.sort(cuts) + 1)]


def _config(model, layers):
    return AutoConfig.for_model(**_MODELS[model] | {"num_hidden_layers": layers})


@functools.cache
def _findings(model):
    return tried_spec(_config(model, 2), TrainOptions(), TOKENS).findings


@functools.cache
def step(model, layers, micro_batches=1, tokens=TOKENS):
    """The first rank's events and collectives in a step that is not the run's first."""
    ep = EP if model == "qwen" else 1
    rows = ep * micro_batches
    options = TrainOptions(dtype="bf16", device="cuda", ep=ep, batch=rows, micro_batch=1)
    spec = TrainSpec.of(_config(model, layers), _findings(model), options, tokens)
    trainer = Trainer(spec, 0, torch.device("meta"))
    data = _PackedRows(2 * rows, tokens, spec.sizes.vocabulary, packed=True)
    assumed = assumed_routing.set(AssumedRouting(spec.sizes, spec.dims, 1.0))
    for first in (0, rows):
        trainer.stages[0].zero_grad()
        with recording() as events, record_collectives() as collectives:
            trainer.accumulate_gradients(data, list(range(first, first + rows)))
    assumed_routing.reset(assumed)
    return events, collectives


def _of_a_layer(count, model, **options):
    """The worse of one micro-batch a step and two: the first does other work than the rest."""
    return max(
        (count(*step(model, 3, n, **options)) - count(*step(model, 2, n, **options))) / n
        for n in (1, 2)
    )


def _moved(events):
    return [x for event in events if event.kind in ("kernel", "matmul") for x in event.tensors]


def _within(event, *modules):
    return any(module.__file__ in event.files for module in modules)


def attention_calls():
    def count(events, _):
        return sum(e.name == "attention" or bool(_SDPA.fullmatch(e.name)) for e in events)

    return _of_a_layer(count, "llama")


def kernels():
    def count(events, _):
        return sum(event.kind in ("kernel", "matmul") for event in events)

    return _of_a_layer(count, "llama")


def loss_gigabytes():
    events = [event for event in step("llama", 2)[0] if _within(event, head, loss)]
    return sum(map(bytes_of, _moved(events))) / 1e9


def bytes_a_weight():
    """With few tokens, only weights and their gradients are as large as the smallest matrix."""
    layer = TrainSpec.of(_config("llama", 1), _findings("llama"), TrainOptions(), TOKENS).shapes
    sizes = [shape.numel() for name, shape in layer.items() if "layers" in name and shape[1:]]

    def count(events, _):
        return sum(bytes_of(x) for x in _moved(events) if x.numel() >= min(sizes))

    return _of_a_layer(count, "llama", tokens=64) / sum(sizes)


def expert_rows():
    """Under balanced routing a rank's experts get as many slots as its own tokens have."""
    events = [e for e in step("qwen", 2)[0] if any("ops/experts/" in file for file in e.files)]
    made = [x for event in events if event.kind == "allocation" for x in event.tensors]
    most = max(len(x) for x in made if x.ndim == 2 and x.is_floating_point())
    return most / (TOKENS * _MODELS["qwen"]["num_experts_per_tok"])


def all_to_alls():
    return _of_a_layer(lambda _, log: Counter(each.kind for each in log)["all_to_all"], "qwen")


def host_waits():
    """From its uploads to the end of its backward pass."""
    waits = [Counter(e.kind for e in step("llama", 2, n)[0])["wait"] for n in (1, 2)]
    return waits[1] - waits[0]


# What is counted, how, and the most that it may be.
COUNTS = [
    (f"attention calls a layer, {DOCUMENTS} documents a row", attention_calls, 1),
    ("kernels a Llama layer, forward and backward", kernels, 100),
    (f"GB moved outside matmuls by Llama-8B's loss on {TOKENS:,} tokens", loss_gigabytes, 25),
    ("bytes a weight a micro-batch, outside matmuls, with no dp", bytes_a_weight, 12),
    (f"expert rows allocated over rows used, Qwen3-30B at ep={EP}", expert_rows, 1.1),
    ("all-to-alls a MoE layer", all_to_alls, 5),
    ("host waits in a dense micro-batch, blocking uploads included", host_waits, 0),
]


def main():
    options = harness.parser(__doc__).parse_args()
    rows = [{"counted": what, "found": count(), "at most": most} for what, count, most in COUNTS]
    harness.report({"Counts": rows}, options, f"meta tensors, torch {torch.__version__}")


if __name__ == "__main__":
    main()
