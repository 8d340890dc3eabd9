"""What a run does on a GPU, as far as a CPU can show it."""

import pytest
import torch

from shardwise.data import DataOptions
from shardwise.options import pick
from shardwise.train.job.setup import prepare_run
from shardwise.train.options import TrainOptions
from tests.gpu.device import needs_interpreter, on_triton
from tests.train.common import DENSE, MOE, assert_same_trajectory, pairs

SHORT = {"steps": 2, "batch": 1}


@needs_interpreter
def test_a_lora_run_on_the_triton_kernels_follows_the_cpus(shop, monkeypatch):
    model = shop.model(MOE, num_hidden_layers=1, num_attention_heads=3)
    expected = shop.baseline(model, lora=3, **SHORT)
    loaded = on_triton(monkeypatch)
    assert_same_trajectory(shop.train(model, lora=3, **SHORT), expected, rel=1e-5)
    assert loaded == {"attention", "experts", "fused"}


@needs_interpreter
def test_dpo_on_the_triton_kernels_follows_the_cpus(shop, monkeypatch):
    model = shop.model(DENSE, num_hidden_layers=1, num_attention_heads=3)
    options = {"objective": "dpo", "data": pairs(1), "eps": 1e-4, **SHORT}
    expected = shop.train(model, **options)
    loaded = on_triton(monkeypatch)
    assert_same_trajectory(shop.train(model, **options), expected)
    assert loaded == {"attention", "fused"}


@pytest.fixture
def dtype_on_a_gpu(shop, monkeypatch):
    def dtype(out, has_bf16=True, **options):
        values = shop.values(shop.model(DENSE), out, **SHORT, **options)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
            run = prepare_run(pick(TrainOptions, values), pick(DataOptions, values), None)
        assert run.settings()["dtype"] == run.options.dtype
        return run.options.dtype

    return dtype


def test_a_new_run_takes_bf16_where_the_gpu_has_it(shop, dtype_on_a_gpu):
    out = shop.new_folder()
    assert dtype_on_a_gpu(out) == "bf16"
    assert dtype_on_a_gpu(out, has_bf16=False) == "fp32"
    assert dtype_on_a_gpu(out, device="cpu") == "fp32"
    assert dtype_on_a_gpu(out, dtype="fp32") == "fp32"


@pytest.mark.parametrize("stored", ["fp32", "bf16"])
def test_a_stored_run_keeps_its_dtype_on_any_device(shop, dtype_on_a_gpu, stored):
    out = shop.train(shop.model(DENSE), dtype=stored, stop_at=1, **SHORT)
    assert dtype_on_a_gpu(out) == dtype_on_a_gpu(out, device="cpu") == stored
