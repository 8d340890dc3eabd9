"""megatron-core loads what we write, strictly, and computes what transformers does."""

import json

import pytest
import torch

import shardwise as sw
from tests.checkpoint.common import (
    IDS,
    assert_same_logits,
    edit_rank_files,
    logits_of,
    saved_model,
    strictly_loaded,
)
from tests.checkpoint.conftest import EVEN
from tests.checkpoint.megatron_ranks import run_megatron

MOE = {**EVEN, "num_local_experts": 4}
QWEN_MOE = {**EVEN, "num_experts": 4}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}
CASES = {
    2: [
        ("llama", {**EVEN, "rope_parameters": LLAMA3}, {"tp": 2}),
        ("llama", {**EVEN, "rope_parameters": LINEAR, "hidden_act": "gelu"}, {"tp": 2}),
        ("qwen2", EVEN, {"pp": 2, "vp": 2}),
        ("qwen3", EVEN, {"tp": 2}),
        ("mistral", EVEN, {"tp": 2}),
        ("phi3", {**EVEN, "partial_rotary_factor": 0.6}, {"tp": 2}),
        ("mixtral", MOE, {"ep": 2}),
        ("mixtral", MOE, {"tp": 2, "experts": "grouped"}),
        ("mixtral", MOE, {"tp": 2, "ep": 2, "etp": 1}),
        ("qwen3_moe", QWEN_MOE, {"pp": 2}),
        ("qwen3_moe", QWEN_MOE, {"ep": 2}),
    ],
    4: [
        ("llama", EVEN, {"tp": 4}),
        ("qwen2", EVEN, {"tp": 2, "pp": 2}),
        ("mixtral", MOE, {"tp": 2, "ep": 4, "etp": 1}),
        ("mixtral", MOE, {"tp": 4, "ep": 2, "etp": 2}),
    ],
}


def write_both_formats(source, folder, **options):
    sw.convert_checkpoint(source, folder / "torch", to="megatron", **options)
    sw.convert_checkpoint(source, folder / "dist", to="megatron-dist", **options)


def megatron_only_cases(root):
    """Models whose export changes weights, or needs a class outside the trainable families."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def interleave(saved):
        saved["args"].rotary_interleaved, saved["args"].rotary_percent = True, 1.0

    saved_model(root / "qwen3", "qwen3", **EVEN)
    sw.convert_checkpoint(root / "qwen3", root / "interleaved", to="megatron")
    edit_rank_files(root / "interleaved", interleave)
    yield root / "interleaved"

    shared = {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 20, **QWEN_MOE}
    gpt2 = {"n_embd": 48, "n_head": 6, "n_layer": 2, "n_inner": 20, "activation_function": "gelu"}
    for model_type, sizes in (("qwen2_moe", shared), ("gpt2", gpt2)):
        config = AutoConfig.for_model(model_type, vocab_size=101, initializer_range=0.1, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(root / model_type)
        yield root / model_type


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_megatron_core_loads_both_formats_and_agrees(tmp_path, world):
    expected = {}
    for number, (family, sizes, options) in enumerate(CASES[world]):
        folder = tmp_path / f"case-{number}"
        expected[folder] = logits_of(saved_model(folder / "hf", family, **sizes))
        write_both_formats(folder / "hf", folder, **options)
    for source in megatron_only_cases(tmp_path) if world == 2 else ():
        folder = tmp_path / f"case-{source.name}"
        write_both_formats(source, folder, tp=2)
        (folder / "torch/shardwise.json").unlink()  # The class must follow from the arguments.
        sw.convert_checkpoint(folder / "torch", folder / "hf", to="hf")
        expected[folder] = logits_of(strictly_loaded(folder / "hf"))
    run_megatron(tmp_path, world, IDS)
    for folder, logits in expected.items():
        vocabulary = json.loads((folder / "hf/config.json").read_text())["vocab_size"]
        computed = torch.load(folder / f"logits-{world - 1}.pt")
        assert_same_logits(computed[..., :vocabulary], logits, folder.name)
