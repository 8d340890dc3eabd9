"""Reading what we write with other people's code."""

import io
import json
import tarfile

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shardwise.checkpoint import sources
from shardwise.checkpoint.compare import compare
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


def assert_same_logits(actual, expected, case=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4, msg=lambda m: f"{case} {m}")


def rank_files(root):
    """A Megatron checkpoint by torch's own loader: each rank's saved dictionary, by its folder."""
    files = sorted(root.glob("*/mp_rank_*/model_optim_rng.pt"))
    return {file.parent.name: torch.load(file, weights_only=False) for file in files}


def edit_rank_files(root, edit, pattern="*"):
    for file in root.glob(f"*/mp_rank_{pattern}/model_optim_rng.pt"):
        saved = torch.load(file, weights_only=False)
        edit(saved)
        torch.save(saved, file)


def members(archive):
    with tarfile.open(archive) as tar:
        return {m.name.removeprefix("./"): tar.extractfile(m).read() for m in tar if m.isfile()}


def nemo_weights(archive):
    return {
        name: torch.load(io.BytesIO(data), weights_only=True)
        for name, data in members(archive).items()
        if name.endswith(".ckpt")
    }


def pack(path, files, mode="w"):
    """A tar archive of bytes, and of dictionaries as torch saves them."""
    with tarfile.open(path, mode) as tar:
        for name, data in files.items():
            if isinstance(data, dict):
                torch.save(data, buffer := io.BytesIO())
                data = buffer.getvalue()
            info = tarfile.TarInfo(name if name.startswith("/") else f"./{name}")
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def differences(a, b):
    return compare(sources.read(a), sources.read(b)).differences
