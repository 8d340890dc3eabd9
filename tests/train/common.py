"""Tiny models on disk, a small data set, and runs of them."""

import functools
import itertools
import json
import random
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.checkpoint import open_training
from shardwise.data import DataOptions, byte_tokenizer, prepare, rows_for_step
from shardwise.data.read.sources import Named
from shardwise.options import flag
from shardwise.train.job import entry
from shardwise.train.job.metrics import read_metrics
from tests.models import tiny_model
from tests.nccl import Call, faults_under_nccl, of_all_ranks, recording

DEFAULTS = {"steps": 10, "batch": 6, "seq_len": 46, "lr": 2e-3, "weight_decay": 0.1, "seed": 3}
DENSE, MOE = "qwen2", "granitemoe"  # Both tie their embeddings.


def write_samples(path, count, seed):
    """Chats and plain texts of very different lengths, so that rows carry unequal loss."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(["ab", "cde", "f", "ghij", "k"], k=rng.randint(1, most)))

    with path.open("w") as file:
        for _ in range(count):
            turns = [("user", words(5)), ("assistant", words(4))]
            chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
            file.write(json.dumps(chat if rng.random() < 0.6 else {"text": words(11)}) + "\n")
    return str(path)


def pairs(count, seed=0):
    """Preference pairs whose three parts all differ in length."""
    rng = random.Random(seed)

    def turn(role):
        words = rng.choices(["ab", "cde", "f", "ghij", "k"], k=rng.randint(1, 4))
        return [{"role": role, "content": " ".join(words)}]

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [{part: turn(role) for part, role in roles.items()} for _ in range(count)]


def _as_on_a_cluster(function):
    """No communicator is new once there are weights, and only the world has one for objects."""
    module, before_weights = sys.modules["shardwise.train.trainer"], []

    def communicators():
        return {event.communicator for event in log if isinstance(event, Call)}

    def build_stage(*args, real=module.build_stage):
        before_weights.append(communicators())
        return real(*args)

    with (
        recording() as log,
        mock.patch.object(module, "build_stage", build_stage),
        mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather,
    ):
        result = function()
    if before_weights:  # The export builds no stage.
        assert not (late := communicators() - before_weights[0]), late
    assert all(call.kwargs["group"] is dist.group.WORLD for call in gather.call_args_list)
    return result, of_all_ranks(log)


def held_to_nccls_rules(launch):
    def checked(function, ranks, **options):
        if ranks == 1:
            return launch(function, ranks, **options)
        result, logs = launch(functools.partial(_as_on_a_cluster, function), ranks, **options)
        assert all(logs), "nothing was recorded"
        assert faults_under_nccl(logs) == []
        return result

    return checked


class Workshop:
    def __init__(self, root):
        self.root = root
        self.data = write_samples(root / "train.jsonl", 45, seed=0)
        self.held_out = write_samples(root / "held_out.jsonl", 16, seed=1)
        self._models, self._baselines, self._numbers = {}, {}, itertools.count()

    def model(self, family, **overrides):
        key = json.dumps([family, overrides])
        if key not in self._models:
            folder = self.new_folder()
            sizes = {"vocab_size": 263, "num_hidden_layers": 3, **overrides}
            tiny_model(family, **sizes).save_pretrained(folder)
            byte_tokenizer().save_pretrained(folder)
            self._models[key] = str(folder)
        return self._models[key]

    def new_folder(self):
        return self.root / f"folder-{next(self._numbers)}"

    def values(self, model, out, **options):
        return {**DEFAULTS, "model": model, "data": (self.data,), "out": out, **options}

    def run(self, model, out=None, **options):
        with mock.patch.object(entry, "launch", held_to_nccls_rules(entry.launch)):
            return sw.train(**self.values(model, out or self.new_folder(), **options))

    def train(self, model, out=None, **options):
        out = out or self.new_folder()
        self.run(model, out, **options)
        return out

    def baseline(self, model, **options):
        """The folder of the same run on one process."""
        key = json.dumps([model, options], sort_keys=True, default=id)
        if key not in self._baselines:
            self._baselines[key] = self.train(model, **options)
        return self._baselines[key]

    def flags(self, model, out, **options):
        values = self.values(model, out, **options) | {"data": self.data}
        return [word for name, value in values.items() for word in (flag(name), str(value))]

    def dataset(self, data, **options):
        given = Named(data, "data") if isinstance(data, list) else data
        return prepare(given, byte_tokenizer(), DataOptions(seq_len=DEFAULTS["seq_len"], **options))

    def documents(self, step):
        """The (ids, labels) of each document in a step's batch."""
        dataset = self.dataset(self.data)
        rows = rows_for_step(
            len(dataset), seed=DEFAULTS["seed"], step=step, batch=DEFAULTS["batch"]
        )
        return documents_of(dataset.batch(rows))


def documents_of(batch):
    """One list a row."""
    rows = []
    for ids, labels, positions, real in zip(*batch, strict=True):
        starts = (positions[real] == 0).nonzero().flatten()[1:].tolist()
        pieces = (tensor[real].tensor_split(starts) for tensor in (ids, labels))
        rows.append(list(zip(*pieces, strict=True)))
    return rows


def mean_loss(model, rows):
    """By transformers alone: each document in a call of its own."""
    total, tokens = 0, 0
    for ids, labels in itertools.chain.from_iterable(rows):
        logits = model(ids[None]).logits[0, :-1].float()
        total = total + torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
        tokens += int((labels[1:] != -100).sum())
    return total / tokens


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def stored(out, prefix=""):
    """The newest checkpoint's tensors whose names begin so, without that beginning."""
    checkpoint = open_training(out)
    tensors = {name: checkpoint.tensor(name) for name in checkpoint.shapes}
    return {
        n.removeprefix(prefix): x.load(x.box) for n, x in tensors.items() if n.startswith(prefix)
    }


def metrics(out):
    return read_metrics(out / "metrics.jsonl")


def column(out, name):
    return [record.get(name) for record in metrics(out)]


def assert_same_trajectory(out, expected, rel=1e-4):
    for name in ("step", "tokens", "lr"):
        assert column(out, name) == column(expected, name), name
    for name in ("loss", "aux_loss", "grad_norm", "eval_loss"):
        ours, theirs = ([r[name] for r in metrics(run) if name in r] for run in (out, expected))
        assert ours == pytest.approx(theirs, rel=rel, abs=0), name


def name_of(value):
    if isinstance(value, dict):
        return "-".join(key if n is True else f"{key}{n}" for key, n in value.items())
    return None


def assert_same_weights(out, expected, atol=1e-5):
    ours, theirs = (load_file(folder / "model" / "model.safetensors") for folder in (out, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)
