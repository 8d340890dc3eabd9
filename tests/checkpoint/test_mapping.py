"""Stored names by transformers' own mappings, and the lazy tensors that carry them out."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from shardwise import UsageError
from shardwise.checkpoint import open_model
from shardwise.checkpoint.engine.computed import InMemory, Permuted, Viewed
from shardwise.checkpoint.hf import mapping
from shardwise.layout import Box
from shardwise.model.configs import build_model
from shardwise.model.reference import random_model
from tests.model.zoo import default_config, small_spec


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_any_box_of_a_permuted_and_reshaped_tensor_is_torchs(shape, data):
    values = torch.arange(math.prod(shape)).view(shape)
    order = data.draw(st.permutations(range(len(shape))))
    sizes = data.draw(st.permutations(shape))
    other = [math.prod(sizes[:2]), *sizes[2:]]
    start = [data.draw(st.integers(0, size - 1)) for size in other]
    lengths = [data.draw(st.integers(1, size - at)) for size, at in zip(other, start, strict=True)]
    box = Box(tuple(start), tuple(lengths))
    lazy = Viewed(Permuted(InMemory(values), order), other)
    assert torch.equal(lazy.load(box), values.permute(order).reshape(other)[box.slices])


class Counted(InMemory):
    elements = 0

    def fill(self, box, out):
        Counted.elements += box.numel
        super().fill(box, out)


def test_reading_one_expert_reads_no_other(tmp_path):
    model = random_model(small_spec(default_config("deepseek_v3")).config)
    model.save_pretrained(tmp_path)
    stored = {name: Counted(x) for name, x in load_file(tmp_path / "model.safetensors").items()}
    name = next(name for name in model.state_dict() if name.endswith("experts.gate_up_proj"))
    assert name not in stored
    lazy = mapping.to_memory(build_model(model.config), stored, "test")[name]
    one = lazy.load(Box((2, 0, 0), (1, *lazy.shape[1:])))
    assert torch.equal(one[0], model.state_dict()[name][2]) and Counted.elements == one.numel()


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("model_type", ["nemotron_h", "minimax_m2"])
def test_a_model_goes_back_to_the_names_that_it_came_with(tmp_path, model_type, original_format):
    model = random_model(small_spec(default_config(model_type)).config)
    model.save_pretrained(tmp_path, save_original_format=original_format)
    theirs, opened = load_file(tmp_path / "model.safetensors"), open_model(tmp_path)
    spelling = mapping.spelling_of(theirs)
    stored, _ = mapping.to_stored(build_model(model.config), opened.tensors, spelling)
    for lazy, expected in ((opened.tensors, model.state_dict()), (stored, theirs)):
        ours = {name: each.load(each.box) for name, each in lazy.items()}
        torch.testing.assert_close(ours, dict(expected), rtol=0, atol=0)


def test_tied_tensors_that_are_stored_with_other_values_are_refused():
    model = random_model(small_spec(default_config("gemma2")).config)
    stored = {name: InMemory(x) for name, x in model.state_dict().items()}
    assert "lm_head.weight" not in mapping.to_memory(build_model(model.config), stored, "test")
    stored["lm_head.weight"] = InMemory(model.lm_head.weight + 1)
    with pytest.raises(UsageError, match="tie_word_embeddings"):
        mapping.to_memory(build_model(model.config), stored, "test")
