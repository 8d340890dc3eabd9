"""Reading what we write with other people's code."""

import json

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.models import tiny_model

IDS = torch.tensor([[5, 9, 3, 7, 1, 8, 2, 6, 4, 9, 0, 3]])


def saved_model(folder, family, **overrides):
    model = tiny_model(family, **overrides).eval()
    model.save_pretrained(folder)
    return model


def safetensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        if not isinstance(tensor, torch.Tensor):
            assert actual[name] == tensor, name
            continue
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        left, right = (t.contiguous().view(-1).view(torch.uint8) for t in (actual[name], tensor))
        assert torch.equal(left, right), name


def strictly_loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits_of(model, ids=IDS):
    model.set_experts_implementation("eager")  # The default needs widths that are multiples of 4.
    with torch.no_grad():
        return model(ids).logits


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
