"""Packed attention and the chunked loss: their values, and what they keep out of memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise.data import Batch
from shardwise.ops import dense
from shardwise.train.options import TrainOptions
from shardwise.train.spec import FastPaths
from shardwise.train.stages import loss
from shardwise.train.stages.assembly import build_stage
from shardwise.train.stages.micro_batch import MicroBatch
from shardwise.train.trials.trial import tried_spec
from tests.gpu.device import needs_interpreter, on_triton
from tests.models import tiny_model
from tests.train.common import documents_of, mean_loss

CPU = torch.device("cpu")


def stage_of(model, seq_len, **options):
    spec = tried_spec(model.config, TrainOptions(batch=1, router_loss=0, **options), seq_len)
    assert spec.paths == FastPaths()
    stage = build_stage(spec, 0, CPU)
    stage.load_state_dict(model.state_dict())
    return stage


def row_of(lengths, padding=0):
    positions = torch.cat([torch.arange(n) for n in (*lengths, padding)])[None]
    real = torch.arange(positions.numel())[None] < sum(lengths)
    ids = torch.randint(3, 101, positions.shape, generator=torch.Generator().manual_seed(0))
    return Batch(ids, ids.masked_fill((positions == 0) | ~real, -100), positions, real)


def summed_loss(stage, batch):
    stage.begin_step([MicroBatch(batch, CPU)], 1.0)
    return stage(torch.zeros(1))


def assert_equals_transformers(stage, model, batch):
    loss = summed_loss(stage, batch) / (batch.labels >= 0).sum()
    expected = mean_loss(model, documents_of(batch))
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    ours, theirs = ({n: p.grad for n, p in each.named_parameters()} for each in (stage, model))
    torch.testing.assert_close(ours, theirs)


def test_changing_one_document_leaves_the_others_logits_unchanged():
    stage, batch, logits = stage_of(tiny_model("mixtral"), 24), row_of([7, 6, 8], padding=3), []
    head = stage.lm_head.weight
    stage.model.norm.register_forward_hook(lambda _, __, out: logits.append(out[0] @ head.T))
    summed_loss(stage, batch)
    batch.input_ids[0, 7:13] = 5
    summed_loss(stage, batch)
    moved = (logits[0] - logits[1]).abs().amax(dim=1) > 1e-6
    assert moved.nonzero().flatten().tolist() == list(range(7, 13))


def test_where_torchs_matmul_is_slow_no_layer_uses_it(monkeypatch):
    monkeypatch.setattr(dense, "is_faster", lambda *_: True)
    model, batch = tiny_model("mixtral", experts_implementation="eager"), row_of([7, 6, 8])
    stage = stage_of(model, 21, recompute=True)
    with torch.profiler.profile() as profile:
        (summed_loss(stage, batch) / 18).backward()
    ops = {event.key for event in profile.key_averages()}
    assert ops & {"aten::mm", "aten::addmm", "aten::addmm_", "_Linear"} == {"_Linear"}
    mean_loss(model, documents_of(batch)).backward()
    ours, theirs = ({n: p.grad for n, p in each.named_parameters()} for each in (stage, model))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("window", [None, 1, 4, 100])
def test_packed_documents_under_a_window_equal_transformers(window):
    model, batch = tiny_model("mistral", sliding_window=window), row_of([14, 257, 3], padding=40)
    assert_equals_transformers(stage_of(model, 314), model, batch)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_loss_in_chunks_equals_transformers(monkeypatch, family):
    model, batch = tiny_model(family, experts_implementation="eager"), row_of([7, 6, 8], padding=3)
    monkeypatch.setattr(loss, "_CPU_BYTES", 5 * 4 * model.config.vocab_size)
    assert_equals_transformers(stage_of(model, 24), model, batch)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.largest = max([self.largest, *(t.untyped_storage().nbytes() for t in tensors)])
        return result


def memory_of_a_step(model, seq_len, **options):
    """The bytes saved for backward, and those of the largest tensor."""
    stage, saved = stage_of(model, seq_len, **options), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with Allocations() as allocations:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = summed_loss(stage, row_of([seq_len // 2, seq_len // 4, seq_len // 4]))
        loss.backward()
    return sum(saved.values()), allocations.largest


@pytest.mark.parametrize("window", [None, 100])
def test_memory_is_linear_in_the_row_length(monkeypatch, window):
    monkeypatch.setattr(loss, "_CPU_BYTES", 1 << 16)
    model = tiny_model("mistral", sliding_window=window, num_hidden_layers=1)
    short, long = (memory_of_a_step(model, seq_len) for seq_len in (1024, 16384))
    assert long[0] <= 16 * short[0] and long[1] <= 16 * short[1]
    assert long[1] < 16384**2 / 16


def test_no_more_logits_are_held_than_a_chunks_bytes(monkeypatch):
    monkeypatch.setattr(loss, "_CPU_BYTES", 1 << 20)
    _, largest = memory_of_a_step(tiny_model("llama", vocab_size=4001), 512)
    assert largest <= 1 << 20


def test_recomputation_saves_a_fraction():
    model = tiny_model("mixtral", num_hidden_layers=4)
    assert memory_of_a_step(model, 256, recompute=True)[0] < memory_of_a_step(model, 256)[0] / 5


@needs_interpreter
def test_a_step_on_the_triton_kernels_equals_transformers(monkeypatch):
    """The first layer is dense and the second has experts, so every kernel of a GPU runs."""
    model = tiny_model("qwen3_moe", experts_implementation="eager", num_attention_heads=3)
    stage, loaded = stage_of(model, 24), on_triton(monkeypatch)
    assert_equals_transformers(stage, model, row_of([7, 6, 8], padding=3))
    assert loaded == {"attention", "experts", "fused"}
