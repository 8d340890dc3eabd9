"""Wrappers that would take shards for copies are refused before any weight changes."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from tests.models import tiny_model
from tests.pool import run

IDS = torch.arange(3, 11)[None]


def with_ddp(model, _folder):
    DistributedDataParallel(torch.nn.Sequential(model))


def with_fsdp(model, _folder):
    from torch.distributed.fsdp import fully_shard

    model(IDS)
    fully_shard(model.model.layers[0])
    with torch.no_grad():
        model(IDS)


def with_replicate(model, _folder):
    from torch.distributed._composable import replicate

    replicate(model)(IDS)


def with_trainer(model, folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(folder, max_steps=1, learning_rate=0.0, use_cpu=True)
    Trainer(model, arguments, train_dataset=[{"input_ids": IDS[0], "labels": IDS[0]}] * 4).train()


def wrapped(wrap, folder):
    model = sw.parallelize(tiny_model("llama"), sw.Mesh(tp=2))
    before = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
    with pytest.raises(sw.UsageError, match="parallelize has split this one"):
        wrap(model, folder)
    assert all(torch.equal(now, then) for now, then in before)


@pytest.mark.parametrize("wrap", [with_ddp, with_fsdp, with_replicate, with_trainer])
def test_a_wrapper_over_the_same_ranks_is_refused(wrap, tmp_path):
    run(2, wrapped, wrap, str(tmp_path))


def across_copies():
    rank, whole = dist.get_rank(), tiny_model("llama")
    mesh = sw.Mesh(ranks=[rank // 2 * 2, rank // 2 * 2 + 1], tp=2)
    copies = [dist.new_group([index, index + 2]) for index in range(2)][rank % 2]
    model = DistributedDataParallel(sw.parallelize(tiny_model("llama"), mesh), process_group=copies)
    torch.testing.assert_close(model(IDS).logits.full(), whole(IDS).logits)


def test_ddp_between_true_copies_is_let_be():
    run(4, across_copies)
