"""Checkpoints that megatron-core cut."""

import itertools
import re

import pytest
import torch

from tests.checkpoint.common import (
    assert_same_bits,
    assert_same_logits,
    differences,
    logits_of,
    members,
    nemo_weights,
    rank_files,
    strictly_loaded,
)
from tests.megatron import megatron_on_cpu

LLAMA = [f"llama/torch/{n}" for n in ("tp1_pp1", "tp1_pp2_vp2", "tp2_pp1", "tp2_pp2", "tp4_pp1")]
MOE = [f"moe/torch/{name}" for name in ("tp1_pp1", "tp1_pp1_ep2", "tp2_pp1_ep2")]
MODELS = [
    [*LLAMA, "llama_padded/torch/tp2_pp1", "llama/torch_dist/tp1_pp1", "llama/torch_dist/tp2_pp2"],
    [*MOE, "moe_grouped/torch/tp2_pp1_ep2", "moe/torch_dist/tp1_pp1", "moe/torch_dist/tp2_pp1_ep2"],
    ["llama_bf16/torch/tp1_pp1", "llama_bf16/torch/tp2_pp1"],
]


@pytest.fixture
def samples(outside_data):
    with megatron_on_cpu():  # Their arguments hold its enums, which torch.load imports.
        yield outside_data / "checkpoints"


def distributed_tensors(root):
    """By torch's own reader."""
    from torch.distributed import checkpoint

    (folder,) = (path.parent for path in root.glob("*/.metadata"))
    entries = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if hasattr(entry, "size")
    }
    checkpoint.load(tensors, checkpoint_id=folder, no_dist=True)
    return {**dict.fromkeys(entries), **tensors}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("target", list(itertools.chain(*MODELS)))
def test_every_layout_becomes_every_other_bit_for_bit(samples, convert, target):
    options = {name: int(size) for name, size in re.findall(r"(\wp)(\d)", target)}
    options["vocab_multiple"] = 24 if "padded" in target else 8
    options["experts"] = "grouped" if "grouped" in target else "sequential"
    for source in next(model for model in MODELS if target in model):
        if "torch_dist" in target:
            result = convert(samples / source, to="megatron-dist", **options)
            assert_same_bits(distributed_tensors(result), distributed_tensors(samples / target))
            continue
        written = rank_files(convert(samples / source, to="megatron", **options))
        expected = rank_files(samples / target)
        assert written.keys() == expected.keys()
        for rank, saved in expected.items():
            assert written[rank].keys() == saved.keys()
            for key in filter(re.compile("model").match, saved):
                assert_same_bits(written[rank][key], saved[key])
            ours, theirs = vars(written[rank]["args"]), vars(saved["args"])
            layout = re.compile(r"parallel_size|virtual_pipeline_stage|vocab|format|backend")
            for key in filter(layout.search, theirs.keys() - {"data_parallel_size"}):
                assert ours[key] == theirs[key], key


@pytest.mark.parametrize(
    ("source", "model_class"),
    [
        ("llama/torch/tp2_pp2", "LlamaForCausalLM"),
        ("llama_padded/torch/tp2_pp1", "LlamaForCausalLM"),
        ("moe/torch_dist/tp2_pp1_ep2", "Qwen3MoeForCausalLM"),
        ("moe_grouped/torch/tp2_pp1_ep2", "Qwen3MoeForCausalLM"),
    ],
)
def test_an_export_gives_the_stored_logits(samples, convert, source, model_class):
    stored = torch.load(samples / re.split("[_/]", source)[0] / "logits/tp1_pp1.pt")
    model = strictly_loaded(convert(samples / source, to="hf"))
    assert type(model).__name__ == model_class
    assert_same_logits(logits_of(model, stored["input_ids"]), stored["logits"])


@pytest.mark.parametrize("activation", ["geglu", "fast-geglu"])
@pytest.mark.parametrize(("source", "target"), [(1, 2), (2, 1)])
def test_nemo_archives_become_each_other(samples, convert, activation, source, target):
    given, expected = (samples / f"nemo/{activation}_tp{tp}_pp1.nemo" for tp in (source, target))
    result = convert(given, tp=target)
    assert members(result).keys() == members(expected).keys()
    for name, state in nemo_weights(expected).items():
        assert_same_bits(nemo_weights(result)[name], state)
    assert not differences(convert(given, to="megatron", tp=4, pp=2), expected)
