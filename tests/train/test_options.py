"""Options, config files, and what is refused before any process starts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise import UsageError, convert_checkpoint
from shardwise.model.structure import Sizes
from shardwise.train.config_file import merged_options
from shardwise.train.degrees import arrange
from shardwise.train.job import entry
from shardwise.train.job.inputs.source import load_settings
from shardwise.train.optimizers.schedule import learning_rate
from shardwise.train.options import TrainOptions
from tests.models import tiny_config
from tests.train.common import DENSE, MOE, column

SIZES = Sizes(5, 48, 101, 6, 3, experts=8, top_k=2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "lr: 1e-4\nseq-len: 64\nsteps: 1e3\ndata: a.jsonl\nrecompute: true\nout: x\n"),
        (
            "a.toml",
            'lr = "1e-4"\nseq_len = 64\nsteps = 1000\ndata = ["a.jsonl"]\nrecompute = true\n'
            'out = "x"',
        ),
    ],
)
def test_a_config_file_gives_what_flags_would(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    options, data_options = merged_options(tmp_path / name, {"batch": 3})
    expected = {
        "lr": 1e-4,
        "steps": 1000,
        "data": ("a.jsonl",),
        "recompute": True,
        "out": Path("x"),
    }
    assert (options, data_options.seq_len) == (TrainOptions(**expected, batch=3), 64)
    assert merged_options(tmp_path / name, {"epochs": 2.0, "lr": 1.0})[0].lr == 1.0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("micro_bacth: 2", "Did you mean 'micro_batch'"),
        ("steps: 2.5", "steps is 2.5, but must be a whole number"),
        ("lora: true", "lora is True, but must be a whole number"),
        ("dtype: fp8", "one of fp32, bf16"),
        ("batch: 0", "--batch 0 must be"),
        ("lr: nan", "finite"),
        ("steps: 1\nepochs: 1", "Give one"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        merged_options(tmp_path / "a.yaml", {})


@pytest.mark.parametrize(
    ("given", "world_size", "dp", "etp"),
    [
        ({"ep": 2}, None, 2, 1),
        ({"ep": 2, "tp": 4}, None, 1, 2),
        ({"ep": 4, "tp": 2}, None, 2, 1),
        ({"ep": 3, "tp": 2}, None, 3, 2),
        ({"tp": 2, "pp": 2}, 12, 3, 2),
    ],
)
def test_the_degrees_that_are_left_out(given, world_size, dp, etp):
    dims = arrange(TrainOptions(**given), SIZES, 64, world_size)
    assert (dims.dp, dims.etp) == (dp, etp)


def test_a_world_size_that_does_not_fit_is_refused():
    with pytest.raises(UsageError, match="torchrun started 3 processes"):
        arrange(TrainOptions(tp=2), SIZES, 64, 3)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("cosine", [0.5, 1, 0.8, 0.4, 0.2]), ("linear", [0.5, 1, 11 / 15, 7 / 15, 0.2])],
)
def test_the_learning_rate_warms_up_and_decays(schedule, expected):
    options = TrainOptions(lr=1.0, steps=5, warmup=2, schedule=schedule, min_lr_ratio=0.2)
    assert [learning_rate(options, step) for step in range(1, 6)] == pytest.approx(expected)


def test_length_in_epochs(shop):
    out = shop.train(shop.model(DENSE), steps=None, epochs=2.0, pack=False, batch=50, seq_len=128)
    assert column(out, "step") == [1, 2]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (DENSE, {"data": ("absent.jsonl",)}, "absent.jsonl does not exist"),
        (DENSE, {"ep": 2}, "has none"),
        (DENSE, {"lora_alpha": 4}, "Add --lora"),
        (DENSE, {"pp": 4}, "3 layers"),
        (DENSE, {"pp": 2, "vp": 2}, "--pp 2 x --vp 2 is more than the model's 3 layers"),
        (DENSE, {"vp": 2}, "Add --pp"),
        (DENSE, {"dp": 3, "replicas": 2}, "--replicas 2 must divide dp"),
        (MOE, {"dp": 4, "replicas": 2, "ep": 4}, "multiple of 4.* --dp is 2 times that"),
        (DENSE, {"pp": 2, "stage_layers": ("1,1",)}, "add up to"),
        (DENSE, {"lora": 2, "lora_targets": ("qproj",)}, "Did you mean 'q_proj'"),
        (DENSE, {"tp": 64, "device": "cuda"}, "needs 64 GPUs"),
        (MOE, {"ep": 2, "dp": 3}, "must divide"),
        (MOE, {"ep": 6}, "5 experts"),
    ],
)
def test_refusals_start_no_process_and_leave_no_folder(shop, monkeypatch, family, options, message):
    monkeypatch.setattr(entry, "launch", lambda *_, **__: pytest.fail("a process started"))
    out = shop.new_folder()
    with pytest.raises(UsageError, match=message):
        shop.train(shop.model(family), out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "lama"}, "does not know. Did you mean 'llama'"),
        ({"model_type": "t5"}, "no causal language model of type 't5'"),
        ({"model_type": "bert", "num_hidden_layers": 2}, "not causal.*is_decoder"),
        ({"model_type": "gpt2", "n_layer": 2, "n_positions": 32}, "Use --seq-len 32 or less"),
        ({"model_type": "llama", "vocab_size": 100, "num_hidden_layers": 1}, "vocab_size is 100"),
        ({"model_type": "llama", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_a_model_that_cannot_train_is_refused(shop, tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=message):
        shop.train(str(tmp_path))


def test_a_folder_whose_weights_are_missing_a_shard_is_not_taken_for_a_config_alone(shop, tmp_path):
    (tmp_path / "config.json").write_bytes(Path(shop.model(DENSE), "config.json").read_bytes())
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "b.safetensors"}}')
    with pytest.raises(UsageError, match=r"b\.safetensors"):
        shop.train(str(tmp_path))


def test_the_command_exits_2_with_one_line():
    arguments = ["train", "--model", "m", "--data", "absent.jsonl", "--out", "o"]
    done = subprocess.run(
        [sys.executable, "-m", "shardwise", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "absent.jsonl" in done.stderr


def test_a_config_json_beside_another_format_is_not_taken_for_its_settings(shop, tmp_path):
    convert_checkpoint(shop.model("llama"), tmp_path / "megatron", to="megatron")
    tiny_config("llama", rms_norm_eps=0.5).to_json_file(tmp_path / "megatron/config.json")
    assert load_settings(str(tmp_path / "megatron"))["rms_norm_eps"] == 1e-6
